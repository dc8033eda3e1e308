// A dataset together with the loss that is taken on it. Each objective implements this in a file of its own,
// and has an entry in objectives.cpp. The rest of the program steps and evaluates without knowing which one
// it has.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "megatrain/io/data/dataset_options.hpp"
#include "training/data/tally.hpp"
#include "training/engine/engine.hpp"
#include "training/events/batch_loop.hpp"
#include "training/support/files.hpp"
#include "training/support/notes.hpp"
#include "training/tokens/image_loader.hpp"

namespace command {

struct PromptSource;

/// Under this name, a run's identity notes the code of its rewards.
inline constexpr const char* rewards_note = "--reward";

/// What a `Data` is opened from.
struct DataSource {
  Paths files{};                  ///< Token files, or texts whose bytes are the tokens.
  std::string image_processor{};  ///< Its settings as JSON, if the data has pictures.
  megatrain::DatasetOptions options{};
  /// Whether the fingerprint is computed as in version 0.1, from samples of the files. The runs that began in
  /// that version have stored such a fingerprint.
  bool has_old_fingerprint = false;
  /// An objective that generates has these in place of `files`, and of `DatasetOptions::exclude`.
  std::shared_ptr<const PromptSource> prompts{};
  std::shared_ptr<const PromptSource> excluded_prompts{};
};

/// Where a run stands when it has its weights, and is about to go on.
struct RunStart {
  Index steps_taken = 0;
  Index steps = 0;      ///< The length of the whole run.
  std::string state{};  ///< What `Data::state_after` has returned for the checkpoint, if there is one.
  const StopRequest* stop = nullptr;  ///< It outlives the run.
};

/// Building a batch or evaluating was cut short, because a stop was requested. Nothing has changed.
struct WorkAbandoned : megatrain::Error {
  WorkAbandoned() : Error("the work was stopped") {}
};

/// The result of an evaluation within a run.
struct Scores {
  double loss = 0;
  Index targets = 0;
  Figures others{};  ///< The objective's own figures.
};

/// The files stay mapped for as long as this object lives. A batch is a function of the step's number, and
/// of the weights if the model generates it. So a resumed run needs no state of the data, unless several
/// steps share one such batch.
class Data {
 public:
  /// Takes the step on a batch that is already built, and sets the objective's own figures.
  using Step = std::function<megatrain::StepResult(Engine&, double learning_rate, Figures&)>;
  /// Returns an engine with the weights that the run began with. It may throw.
  using StartingModel = std::function<Engine&()>;

  Data(const Data&) = delete;
  Data& operator=(const Data&) = delete;
  virtual ~Data() = default;

  // What the data is.

  [[nodiscard]] virtual const megatrain::DatasetOptions& options() const = 0;
  [[nodiscard]] virtual const megatrain::DatasetSummary& summary() const = 0;
  /// Returns a few lines for the user, without their ends.
  [[nodiscard]] virtual std::vector<std::string> describe() const = 0;
  /// Whether all files are texts whose bytes are the tokens.
  [[nodiscard]] bool byte_level() const { return byte_level_; }
  [[nodiscard]] bool has_images() const { return summary().images.pictures > 0; }
  /// Returns a hash that changes with any token, mask or image. The first call reads all the data.
  [[nodiscard]] std::uint64_t fingerprint() const;
  /// Returns how many passes over the data the first `steps` steps make.
  [[nodiscard]] double epochs(Index steps) const;
  /// Returns how many steps in a row learn from one batch.
  [[nodiscard]] virtual Index steps_per_batch() const { return 1; }
  /// Returns what belongs to the run's identity, and is neither an option nor in the fingerprint.
  [[nodiscard]] virtual Notes notes_on_run() const { return {}; }
  /// Returns what decides the result of `evaluate`, apart from the weights, the tokens and the objective's
  /// name.
  [[nodiscard]] virtual Notes notes_on_evaluation() const { return {}; }
  /// Returns the tokens of the first batch of an evaluation.
  [[nodiscard]] virtual std::vector<megatrain::Token> first_tokens() const = 0;

  // What the planner must know.

  /// Returns the most sequences in any batch of the first `steps` steps, or of an evaluation if `steps` is 0.
  [[nodiscard]] virtual Index most_sequences(Index steps) const = 0;
  [[nodiscard]] virtual megatrain::BatchMakeup makeup() const = 0;
  /// Returns the work of generating one batch, if the objective generates.
  [[nodiscard]] virtual std::optional<megatrain::GenerationOptions> generation() const {
    return std::nullopt;
  }

  // The course of a run.

  /// The run calls this before its first step or evaluation, and again if it then loads a checkpoint.
  virtual void begin(const RunStart& /*start*/) {}
  /// Returns what a checkpoint of that step must hold, so that the next step is the same after a resume. It
  /// is mostly empty.
  [[nodiscard]] virtual std::string state_after(Index /*step*/) const { return ""; }
  /// Returns the lines for completions.jsonl that have come since the last call.
  [[nodiscard]] virtual std::string take_completions() { return ""; }

  // Work on an engine. A function that takes a `BatchLoop` leaves out the remaining batches once a stop is
  // requested.

  /// Builds the batch of step `number`, counted from 1. This may run the engine, for example to generate, but
  /// changes no weight. Building the batch and taking the step are two calls, so that a caller can tell a
  /// failure of the data, after which the run can be saved, from a failure within the step. The
  /// result can be called once, since it gives the batch's pixels away.
  [[nodiscard]] virtual Step step(Index number, Engine& engine) = 0;
  /// Returns the objective's loss over all the data.
  virtual Scores evaluate(Engine& engine, const BatchLoop& loop) const = 0;
  /// Returns the sums that `megatrain eval` reports. They need no reference, but use one that is complete.
  /// An objective that the verb does not offer throws.
  virtual Tally tally(Engine& engine, const BatchLoop& loop) const;

  // The reference: what an objective such as DPO must know of the model as it was before step 1.

  /// Returns the reference's values, with NaN where one is not known yet. Most objectives have none.
  [[nodiscard]] virtual std::vector<double> reference() const { return {}; }
  /// Takes values that `reference` has returned in an earlier process, for the same data.
  virtual void restore_reference(const std::vector<double>& /*values*/) {}
  /// Computes the values that the first `steps` steps need, or that an evaluation needs if `steps` is 0. It
  /// calls `starting_model` before each batch that it has to score, and never if all those values are known.
  virtual void complete_reference(Index /*steps*/, const StartingModel& /*starting_model*/,
                                  const BatchLoop& /*loop*/) {}

 protected:
  explicit Data(const DataSource& source);

  /// What it holds changes no result, so constant functions may use it.
  [[nodiscard]] ImageLoader& image_loader() const { return image_loader_; }

 private:
  [[nodiscard]] virtual std::uint64_t whole_fingerprint() const = 0;
  /// Only the objectives of version 0.1 need another than the whole one.
  [[nodiscard]] virtual std::uint64_t sampled_fingerprint() const { return whole_fingerprint(); }

  bool byte_level_;
  bool has_old_fingerprint_;
  mutable std::optional<std::uint64_t> fingerprint_;
  mutable ImageLoader image_loader_;
};

}  // namespace command
