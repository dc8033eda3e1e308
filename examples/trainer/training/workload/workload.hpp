// The set-up that all verbs share. Nothing before `start` takes much time or memory.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "training/engine/engine.hpp"
#include "training/model/model_source.hpp"
#include "training/options/options.hpp"

namespace command {

class Job {
 public:
  /// Opens the model, chooses the batch and, unless it follows another rank, opens the backend.
  explicit Job(Options given, const megatrain::Checkpoint* checkpoint = nullptr);
  Job(const Job&) = delete;  // Its engines refer to it.
  Job& operator=(const Job&) = delete;

  /// This rank's own. All ranks call it. Null when `plan` assumes a GPU that is not there.
  std::unique_ptr<Device> open_device();

  /// Plans for batches like these, of up to so many sequences.
  void expect(const megatrain::BatchMakeup& makeup, Index sequences) {
    makeup_ = makeup;
    sequences_ = sequences;
  }

  /// Plans for the memory that is free now.
  [[nodiscard]] megatrain::Forecast forecast() const;
  /// Throws `OutOfMemory` unless the run fits. Returns what it needs in --disk.
  Index require_fit() const;
  /// Throws `DeviceError` if --backend auto has fallen back on the CPU, and either this machine has a GPU or
  /// so many steps (for `eval`, batches) are predicted to take over an hour. A stored run that was on the CPU
  /// may stay there.
  void require_suitable_backend(Index steps) const;

  /// Takes this plan in place of the planner's, or the planner's again. Throws if it does not fit.
  void use_plan(std::optional<megatrain::Plan> plan);

  /// Plans anew and allocates. It sets no weights.
  [[nodiscard]] std::unique_ptr<Engine> allocate() const;
  /// Allocates, and loads or draws the weights.
  [[nodiscard]] std::unique_ptr<Engine> start() const;

  /// Whether any weight is updated.
  [[nodiscard]] bool trains() const { return options.verb != Verb::eval && options.steps != 0; }
  [[nodiscard]] Index seq_len() const { return options.seq_len.value_or(0); }
  [[nodiscard]] Index batch_size() const { return options.batch_size.value_or(0); }
  /// The most in a step: the batch size, unless that counts pairs.
  [[nodiscard]] Index sequences() const { return sequences_; }
  /// Of this rank.
  [[nodiscard]] int threads() const { return threads_; }
  /// --disk, or while that does not exist the nearest folder above it.
  [[nodiscard]] std::filesystem::path disk_folder() const;
  [[nodiscard]] EngineOptions engine_options() const;
  /// With these in place of the optimizer that the options name.
  [[nodiscard]] EngineOptions engine_options(std::vector<Optimizer> optimizers) const;
  [[nodiscard]] megatrain::Machine machine() const;
  /// With the rates that plans are made by.
  [[nodiscard]] megatrain::Machine measured_machine() const;
  /// Without the tokenizer, and a little too high.
  [[nodiscard]] Index checkpoint_bytes() const;

  Options options;
  ModelSource model;
  std::unique_ptr<Device> device;        ///< Null when `plan` assumes a GPU that is not there.
  std::string why_not_gpu;               ///< Why a GPU that was wanted is not in use.
  std::function<void(double)> progress;  ///< Gets the share of a step that is done.

 private:
  void drop_excessive_budgets();

  int threads_;
  Index sequences_ = 0;
  megatrain::Budgets budgets_;
  std::optional<megatrain::Plan> plan_;
  megatrain::BatchMakeup makeup_;
};

/// "bf16" or "fp32".
megatrain::DType dtype_named(const std::string& name);

}  // namespace command
