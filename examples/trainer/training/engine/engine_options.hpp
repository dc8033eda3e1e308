// The description of one of the library's trainers, and what can be predicted from it without a device.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "megatrain/engine/trainer.hpp"
#include "megatrain/models/language_model.hpp"
#include "megatrain/optim/adafactor.hpp"
#include "megatrain/optim/adamw.hpp"
#include "megatrain/optim/frozen.hpp"
#include "megatrain/optim/muon.hpp"

namespace command {

/// Any optimizer that a run can use. The choice is made at run time, so it costs no further trainer type.
using Optimizer = std::variant<megatrain::Frozen, megatrain::AdamW, megatrain::AdamWBf16,
                               megatrain::Adafactor, megatrain::Muon>;

/// A second model that is never updated, and takes turns with the trained one.
struct FrozenModel {
  megatrain::LanguageModel model;
  megatrain::FrozenRole role{};
};

/// All that is needed to construct a `megatrain::Trainer` on a backend.
struct EngineOptions {
  megatrain::LanguageModel model;
  megatrain::DType dtype = megatrain::DType::bf16;
  /// If there are several, the model's `tuning.rule` says which one updates each tensor.
  std::vector<Optimizer> optimizers{};
  megatrain::TrainerOptions trainer{};
  std::optional<FrozenModel> frozen{};  ///< It shares the budgets in `trainer`.
};

/// Plans the training for `machine`, as `megatrain::plan_training` does. It allocates nothing.
megatrain::Forecast forecast(const EngineOptions& options, const megatrain::Machine& machine);

/// Returns the predicted tokens a second, or nothing if no plan fits `machine`.
std::optional<double> predicted_speed(const EngineOptions& options, const megatrain::Machine& machine);

}  // namespace command
