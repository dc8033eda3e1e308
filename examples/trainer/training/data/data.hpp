// A run's data together with the loss that is taken on it. Each --objective implements it in a file of its
// own.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/io/data/dataset_options.hpp"
#include "training/data/tally.hpp"
#include "training/engine/engine.hpp"
#include "training/tokens/token_notes.hpp"

namespace command {

struct Scores {
  double loss = 0;
  Index targets = 0;
  Figures others{};
};

class Data {
 public:
  virtual ~Data() = default;

  /// Changes with any token or mask. The first call reads all the data.
  [[nodiscard]] std::uint64_t fingerprint() const {
    if (!fingerprint_) fingerprint_ = has_old_fingerprint ? sampled_fingerprint() : whole_fingerprint();
    return *fingerprint_;
  }

  /// The passes over the data that the first `steps` make.
  [[nodiscard]] double epochs(Index steps) const {
    const Index rows = summary().rows;
    const Index size = options().batch_size;
    const Index steps_per_epoch = (rows + size - 1) / size;
    const Index whole = options().whole_epochs ? steps / steps_per_epoch : 0;
    const double rows_beyond =
        static_cast<double>(steps - whole * steps_per_epoch) * static_cast<double>(size);
    return static_cast<double>(whole) + rows_beyond / static_cast<double>(rows);
  }

  [[nodiscard]] virtual const megatrain::DatasetOptions& options() const = 0;
  [[nodiscard]] virtual const megatrain::DatasetSummary& summary() const = 0;
  /// Whole lines, for the user.
  [[nodiscard]] virtual std::string describe(std::string_view label) const = 0;
  /// The most sequences in a batch of the first `steps`, or with 0 of an evaluation.
  [[nodiscard]] virtual Index most_sequences(Index steps) const = 0;
  [[nodiscard]] virtual megatrain::BatchMakeup makeup() const = 0;
  [[nodiscard]] virtual std::vector<megatrain::Token> first_tokens() const = 0;

  /// Builds a step's batch, and returns what takes the step on it and sets the objective's own figures.
  using Step = std::function<megatrain::StepResult(Engine&, double learning_rate, Figures&)>;
  [[nodiscard]] virtual Step step(Index number) const = 0;
  /// Over all of it, unless a signal has asked the run to stop.
  virtual Scores evaluate(Engine& engine) const = 0;
  /// What `megatrain eval` reports of it. It needs no `reference`, but uses one that is complete.
  virtual Tally tally(Engine& engine) const = 0;

  /// Fills in what the first `steps` need of `reference`, or with 0 an evaluation. It calls `start`, which
  /// gives the model as it was before step 1 and may throw, before each batch that it has to score.
  virtual void complete_reference(Index /*steps*/, const std::function<Engine&()>& /*start*/) {}

  /// What the objective must know of the starting model. NaN where that is not known yet.
  std::vector<double> reference;
  bool byte_level = false;  ///< Whether all its files are text, read as bytes.
  /// Whether `fingerprint` is that of version 0.1, which the runs of that version have stored.
  bool has_old_fingerprint = false;
  TokenNotes notes;
  /// Notes that the run stores, and that a resume finds in `Options::resumed`. Each name begins with
  /// "remembered ", which keeps it out of the comparison of two runs.
  std::map<std::string, std::string> remembered;

 private:
  [[nodiscard]] virtual std::uint64_t whole_fingerprint() const = 0;
  [[nodiscard]] virtual std::uint64_t sampled_fingerprint() const = 0;

  mutable std::optional<std::uint64_t> fingerprint_;
};

std::unique_ptr<Data> open_for_sft(const std::vector<std::filesystem::path>& files,
                                   const megatrain::DatasetOptions& options);
std::unique_ptr<Data> open_for_dpo(const std::vector<std::filesystem::path>& files,
                                   const megatrain::DatasetOptions& options, double beta);

}  // namespace command
