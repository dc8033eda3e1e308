// A run's data together with the loss that is taken on it. Each --objective implements it in a file of its
// own.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "data/token_notes.hpp"
#include "engine/engine.hpp"
#include "megatrain/io/data/dataset_options.hpp"

namespace command {

/// Numbers for the metrics, by name.
using Figures = std::vector<std::pair<std::string, double>>;

struct Scores {
  double loss = 0;
  Index targets = 0;
  Figures others{};
};

class Data {
 public:
  virtual ~Data() = default;

  [[nodiscard]] virtual const megatrain::DatasetSummary& summary() const = 0;
  [[nodiscard]] virtual std::uint64_t fingerprint() const = 0;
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

  /// Fills in what the first `steps` need of `reference`, or with 0 an evaluation. It calls `start`, which
  /// gives the model as it was before step 1, only if something is missing.
  virtual void complete_reference(Index /*steps*/, const std::function<Engine&()>& /*start*/) {}

  /// What the objective must know of the starting model. NaN where that is not known yet.
  std::vector<double> reference;
  bool byte_level = false;  ///< Whether all its files are text, read as bytes.
  TokenNotes notes;
  /// Notes that the run stores, and that a resume finds in `Options::resumed`. Each name begins with
  /// "remembered ", which keeps it out of the comparison of two runs.
  std::map<std::string, std::string> remembered;
};

std::unique_ptr<Data> open_for_sft(const std::vector<std::filesystem::path>& files,
                                   const megatrain::DatasetOptions& options);
std::unique_ptr<Data> open_for_dpo(const std::vector<std::filesystem::path>& files,
                                   const megatrain::DatasetOptions& options, double beta);

}  // namespace command
