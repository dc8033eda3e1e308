// How the training library reports to its caller. The library never prints: it calls a `Listener`.
#pragma once

#include <filesystem>
#include <string>
#include <utility>

#include "megatrain/core/progress.hpp"
#include "megatrain/core/types.hpp"
#include "megatrain/engine/generation/prompts.hpp"
#include "training/support/stopwatch.hpp"

namespace command {

using megatrain::Index;

/// A loop over batches, such as an evaluation, is about to begin its next batch.
struct BatchProgress {
  std::string task;    ///< What the loop does, as in "evaluating".
  Index done = 0;      ///< The batches that are finished.
  Index batches = 0;   ///< All batches of the loop.
  double seconds = 0;  ///< The time since the loop began.
};

/// A task that goes through the weights, such as loading them, has come this far.
struct WeightsProgress {
  std::string task;    ///< What the task does, as in "loading the weights".
  Index done = 0;      ///< The bytes that are finished.
  Index bytes = 0;     ///< All bytes of the task.
  double seconds = 0;  ///< The time since the task began.
};

/// A checkpoint is complete on the disk.
struct CheckpointSaved {
  std::filesystem::path folder;
  Index bytes = 0;
  double seconds = 0;  ///< The time that writing it took.
};

/// A model or an adapter is complete on the disk.
struct ExportWritten {
  std::filesystem::path folder;
  Index bytes = 0;
  std::string type;    ///< The type of its weights, as in "bf16".
  double seconds = 0;  ///< The time that writing it took.
};

/// Receives the library's events, on the thread that called the library. Each member does nothing unless it
/// is overridden, so a plain `Listener` is a silent one. Failures are not events: they are thrown.
///
///     struct Warnings : Listener {
///       void on_warning(const std::string& message) override { all.push_back(message); }
///       std::vector<std::string> all;
///     };
class Listener {
 public:
  Listener() = default;
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  virtual ~Listener() = default;

  /// The work goes on, but the user should know of this.
  virtual void on_warning(const std::string& /*message*/) {}
  /// A remark that needs no action, such as that a file's tokens were found in the cache.
  virtual void on_notice(const std::string& /*message*/) {}

  /// The library begins a slow task, as in "loading the weights". An empty `task` says that it has ended.
  virtual void on_task(const std::string& /*task*/) {}
  /// The present task has finished more bytes. This may come thousands of times a second.
  virtual void on_weights_progress(const WeightsProgress& /*progress*/) {}
  /// The loop's end is reported by `on_task`, with an empty task.
  virtual void on_batch(const BatchProgress& /*progress*/) {}
  /// The engine has done this share of its current pass over a batch, from 0 to 1.
  virtual void on_pass_progress(double /*share*/) {}
  /// The engine has made another pass in generating, which began so many `seconds` ago. The end is reported
  /// by `on_task`, with an empty task.
  virtual void on_generation_progress(const megatrain::GenerationProgress& /*progress*/, double /*seconds*/) {
  }

  /// The run also trains the rows of these `tokens`, because the model has never learnt them.
  virtual void on_token_rows_trained(const std::string& /*tokens*/) {}
  virtual void on_checkpoint_saved(const CheckpointSaved& /*checkpoint*/) {}
  virtual void on_export_written(const ExportWritten& /*written*/) {}
};

/// Reports a slow task for as long as this object lives.
class ScopedTask {
 public:
  ScopedTask(Listener& listener, std::string task) : listener_(&listener), task_(std::move(task)) {
    listener.on_task(task_);
  }
  ScopedTask(const ScopedTask&) = delete;
  ScopedTask& operator=(const ScopedTask&) = delete;
  ~ScopedTask() { listener_->on_task(""); }

  /// Returns the function by which the library reports the task's bytes. This object must outlive it.
  [[nodiscard]] megatrain::ByteProgress progress() const {
    return [this](Index done, Index bytes) {
      listener_->on_weights_progress(
          {.task = task_, .done = done, .bytes = bytes, .seconds = clock_.seconds()});
    };
  }

 private:
  Listener* listener_;
  std::string task_;
  Stopwatch clock_;
};

}  // namespace command
