// Implements engine.hpp for any backend.
#pragma once

#include <concepts>
#include <memory>
#include <utility>
#include <variant>
#include <vector>

#include "engine.hpp"
#include "megatrain/megatrain.hpp"

namespace command {

/// Returns `f(model, optimizer)`, with the types that the options call for.
template <class F>
auto with_model_and_optimizer(const EngineOptions& options, F f) {
  return std::visit(
      [&](const auto& config) {
        return options.optimizer ? f(megatrain::make_model(config), *options.optimizer)
                                 : f(megatrain::make_model(config), megatrain::Frozen{});
      },
      options.model);
}

template <class Backend, class Model, class Optimizer, class T>
class TrainerEngine final : public Engine {
 public:
  TrainerEngine(Backend& backend, Model model, Optimizer optimizer, const megatrain::TrainerOptions& options)
      : trainer_(backend, std::move(model), optimizer, options) {}

  megatrain::StepResult step(const megatrain::Batch& batch, double learning_rate) override {
    if constexpr (std::same_as<Optimizer,
                               megatrain::Frozen>) {  // Keeps the backward pass from being compiled.
      throw megatrain::InvalidArgument("frozen weights cannot be trained");
    } else {
      return trainer_.step(batch, learning_rate);
    }
  }
  megatrain::Evaluation evaluate(const megatrain::Batch& batch) override { return trainer_.evaluate(batch); }
  std::vector<float> predict(const std::vector<megatrain::Token>& tokens) override {
    return trainer_.predict(tokens);
  }
  megatrain::ParameterStore& parameters() override { return trainer_.parameters(); }
  [[nodiscard]] const megatrain::Forecast& forecast() const override { return trainer_.forecast(); }
  std::vector<megatrain::TimelineSpan> take_timeline() override { return trainer_.take_timeline(); }

 private:
  megatrain::Trainer<Backend, Model, Optimizer, T> trainer_;
};

template <megatrain::Backend Backend>
class BackendDevice final : public Device {
 public:
  template <class BackendOptions>
  explicit BackendDevice(const BackendOptions& options) : backend_(options) {}

  [[nodiscard]] megatrain::Machine machine() const override { return megatrain::describe(backend_); }
  [[nodiscard]] megatrain::Index used_bytes() const override { return backend_.memory().used; }

  std::unique_ptr<Engine> make_engine(const EngineOptions& options) override {
    return with_model_and_optimizer(options, [&](auto model, auto optimizer) {
      return options.dtype == megatrain::DType::fp32
                 ? this->template make<float>(std::move(model), optimizer, options.trainer)
                 : this->template make<megatrain::bf16>(std::move(model), optimizer, options.trainer);
    });
  }

 private:
  template <class T, class Model, class Optimizer>
  std::unique_ptr<Engine> make(Model model, Optimizer optimizer, const megatrain::TrainerOptions& options) {
    return std::make_unique<TrainerEngine<Backend, Model, Optimizer, T>>(backend_, std::move(model),
                                                                         optimizer, options);
  }

  Backend backend_;
};

}  // namespace command
