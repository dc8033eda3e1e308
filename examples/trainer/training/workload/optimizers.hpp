// All that a run needs to know of each optimizer. A new optimizer is a name in options/choices.hpp, an entry
// in optimizers.cpp, and an alternative of `Optimizer` in engine/engine_options.hpp.
#pragma once

#include <string>
#include <vector>

#include "training/engine/engine_options.hpp"
#include "training/model/model_source.hpp"
#include "training/options/options.hpp"

namespace command {

struct OptimizerTraits {
  /// Returns the library's optimizers. If there are two, the second one trains the blocks' matrices.
  std::vector<Optimizer> (*build)(const OptimizerOptions&);
  /// Says why the optimizer does not go with these settings and choices of the planner, or returns "".
  std::string (*objection)(const OptimizerOptions&, const megatrain::PlanChoices&);
  /// Turns AdamW's default learning rate into this optimizer's.
  double (*usual_learning_rate)(double of_adamw);
  /// Returns the bytes that the trained weights and their state take in a checkpoint.
  Index (*stored_bytes)(const ModelShape&, DType);

  /// Describes the optimizer's own settings, in words that follow its name in a report.
  std::string (*describe_settings)(const OptimizerOptions&);
  const char* precision;  ///< Says in a report what it stores under --dtype bf16.
  bool keeps_master;      ///< Whether it has an fp32 value behind each bf16 weight.
};

const OptimizerTraits& traits_of(OptimizerKind kind);

}  // namespace command
