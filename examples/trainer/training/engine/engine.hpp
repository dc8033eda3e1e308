// The engine: the library's trainer, for any backend, scalar type and number of ranks.
#pragma once

#include <optional>
#include <utility>

#include "training/engine/calls.hpp"
#include "training/engine/device.hpp"
#include "training/engine/engine_options.hpp"

namespace command {

/// Owns the trainer of a device, and so the run's large allocations. If the options have a frozen model, it
/// owns that model's trainer too. A device has one engine at a time.
///
///     Engine engine(*device, options);
///     engine.run(calls::FillWeights{.weights = {.values = model.weights()}});
///     const megatrain::StepResult result = engine.run(calls::Step{.batch = batch, .learning_rate = 1e-5});
///
/// If the frozen model is a teacher, `calls::Step` and `calls::Evaluate` first give their batch to it, and
/// their loss is the divergence from it.
class Engine {
 public:
  /// Allocates, but sets no weights. The device must outlive the engine. A model that is alone is planned
  /// here. For two, `both` must be their `forecast`.
  Engine(Device& device, EngineOptions options, std::optional<megatrain::Forecast> both = std::nullopt)
      : device_(&device) {
    if (both) options.trainer = megatrain::trained_model_options(options.trainer, *both);
    megatrain::Forecast of_trained_model = device.run(calls::CreateTrainer{&options});
    forecast_ = both ? std::move(*both) : std::move(of_trained_model);
  }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): the call only destroys an object, and has no result to cast.
  ~Engine() { device_->run(calls::DestroyTrainer{}); }

  /// Runs one of the calls of calls.hpp on all ranks, and returns when it is done.
  template <class Call>
  typename Call::Result run(Call call) {
    return device_->run(std::move(call));
  }

  /// Does the same with the frozen model, which takes batches of the same shape. It works in the trained
  /// model's memory, so no call of that one may be under way.
  template <class Call>
  typename Call::Result run_frozen(Call call) {
    return device_->run(std::move(call), ModelRole::frozen);
  }

  [[nodiscard]] bool has_frozen_model() const { return forecast_.frozen_model != nullptr; }

  /// Returns the plan that was allocated, with its predicted costs. They include the frozen model's.
  [[nodiscard]] const megatrain::Forecast& forecast() const { return forecast_; }

 private:
  Device* device_;
  megatrain::Forecast forecast_;
};

}  // namespace command
