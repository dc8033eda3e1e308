// A run's folder may be given in place of a model or a checkpoint. It then stands for its newest weights.
#pragma once

#include <optional>

#include "training/model/model_request.hpp"
#include "training/options/options.hpp"

namespace command {

/// If the options name a run whose newest weights are an export, this returns model options that name the
/// export. An exported adapter becomes --adapter, and its base becomes --model. Returns nothing for any other
/// folder, which includes a run whose newest weights are a checkpoint.
std::optional<ModelOptions> newest_weights_of_run(const Options& options, ModelUse use);

}  // namespace command
