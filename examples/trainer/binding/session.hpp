// All that the Python package can ask of the training code, in plain types. Options come as the words of a
// command line, without its verb, so that the package and the command share one parser and its messages.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "binding/host.hpp"
#include "training/data/packed_samples.hpp"
#include "training/support/text.hpp"

namespace command {

/// Readies this process, once, before any other call. It joins the ranks that mpirun or srun has started, if
/// any. `python_launcher` is what `set_python_launcher` takes.
void open_session(const Words& python_launcher);
/// Leaves the ranks. All of them must call it.
void close_session();

int own_rank();
int number_of_ranks();
/// All ranks call it, each with a message, and get those of all.
std::vector<std::string> gather_from_ranks(const std::string& message);

/// Returns the names of the options that take no value.
Words flag_names();
/// Returns the names of the options that take several values.
Words list_names();

// Among several ranks, rank 0 makes the calls below and then `release_followers`, whether or not they have
// failed. Each other rank calls `Follower::follow` meanwhile.

/// Does what `megatrain train` does, and returns the run's folder.
std::string train_for_host(const Words& options, Host& host);
/// Returns what `megatrain plan --json` prints.
std::string plan_for_host(const Words& options, Host& host);

/// Does what `megatrain generate` does, and returns what that prints on standard output.
std::string generate_for_host(const Words& options, Host& host);

/// What the package must know of a `HostTrainer`, to tokenize its records and to name its files.
struct TrainerFacts {
  std::string name{};              ///< The last name in the model's path, or its preset.
  std::string tokenizer_folder{};  ///< It is empty if the bytes of a text are its tokens.
  Words prepare_arguments{};       ///< The options for megatrain-prepare.
  Index vocabulary = 0;
  Index seq_len = 0;
  Index batch_size = 0;
  bool cuts_samples = false;  ///< Whether the user has chosen the length, and so allows it to cut samples.
  bool has_adapters = false;
  bool exports = true;  ///< Is false under --export none.
  double learning_rate = 0;
};

/// A `SampleTrainer` that reports to a host. `notes` are those of a token file, as JSON (docs/formats.md),
/// with "byte_level" for texts whose bytes are their tokens.
class HostTrainer {
 public:
  /// `host` must outlive the trainer.
  HostTrainer(const Words& options, Host& host);
  HostTrainer(const HostTrainer&) = delete;
  HostTrainer& operator=(const HostTrainer&) = delete;
  ~HostTrainer();

  [[nodiscard]] TrainerFacts facts() const;

  /// Returns the step's metrics, as a line of metrics.jsonl.
  std::string step(const std::vector<TokenSample>& samples, const std::string& notes, double learning_rate,
                   const SampleObjective& objective);
  std::vector<float> log_probabilities(const std::vector<TokenSample>& samples, const std::string& notes);
  /// Takes and returns JSON. The request has `prompts`, each with `tokens`, a `place` and the `image_tokens`
  /// of each of its `images`. It also has their `notes`, and `options` by name. The result lists the
  /// completions, each with the number of its `prompt`.
  std::string generate(const std::string& request, PromptImages images);
  /// Writes the whole model, or without `merges` its adapter. It replaces no files but those of an earlier
  /// export, and those only if it `overwrites`.
  void export_to(const std::string& folder, bool merges, bool overwrites);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

void release_followers(Host& host);

/// The side of a run, a plan or a trainer that a rank other than 0 has. It keeps its device from one call to
/// the next.
class Follower {
 public:
  /// `verb` is what rank 0 does: "train", "plan" or "generate". `host` must outlive this object.
  Follower(Words options, std::string verb, Host& host);
  Follower(const Follower&) = delete;
  Follower& operator=(const Follower&) = delete;
  ~Follower();

  /// Carries out the orders of rank 0, until that calls `release_followers`. A failure ends all ranks.
  void follow();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace command
