// The engine: the library's trainer, for any backend, scalar type and number of ranks.
#pragma once

#include <utility>

#include "training/engine/calls.hpp"
#include "training/engine/device.hpp"
#include "training/engine/engine_options.hpp"

namespace command {

/// Owns the trainer of a device, and so the run's large allocations. A device has one engine at a time.
///
///     Engine engine(*device, options);
///     engine.run(calls::FillWeights{.weights = {.values = model.weights()}});
///     const megatrain::StepResult result = engine.run(calls::Step{.batch = batch, .learning_rate = 1e-5});
class Engine {
 public:
  /// Plans and allocates, but sets no weights. The device must outlive the engine.
  Engine(Device& device, const EngineOptions& options)
      : device_(&device), forecast_(device.run(calls::CreateTrainer{&options})) {}
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): the call only destroys an object, and has no result to cast.
  ~Engine() { device_->run(calls::DestroyTrainer{}); }

  /// Runs one of the calls of calls.hpp on all ranks, and returns when it is done.
  template <class Call>
  typename Call::Result run(Call call) {
    return device_->run(std::move(call));
  }

  /// Returns the plan that was allocated, with its predicted costs.
  [[nodiscard]] const megatrain::Forecast& forecast() const { return forecast_; }

 private:
  Device* device_;
  megatrain::Forecast forecast_;
};

}  // namespace command
