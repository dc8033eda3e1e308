// Which tensors a run trains, as --lora, --lora-targets, --freeze and --unfreeze say.
#pragma once

#include <string>
#include <vector>

#include "megatrain/memory/tensor_source.hpp"
#include "megatrain/memory/tuning.hpp"
#include "training/options/options.hpp"

namespace megatrain {
class Architecture;
class Checkpoint;
}  // namespace megatrain

namespace command {

/// The options' choices, on top of the `tuning` that an adapter has brought. What was typed wins.
megatrain::Tuning typed_tuning(const Options& options, const megatrain::Architecture& architecture,
                               megatrain::Tuning tuning);

/// Whether one of the globs matches the whole name.
bool matches_any(const std::vector<std::string>& globs, const std::string& name);

/// Whether training would change the model. The A of an adapter gets no gradient while its B is frozen at
/// zero.
bool trains_anything(const std::vector<megatrain::Layout>& layouts, const megatrain::TensorSource& weights);

/// The tuning of a checkpoint that has no origin.json. Version 0.1 left that file out if nothing was frozen,
/// although such a run may have had adapters.
megatrain::Tuning tuning_without_origin(const megatrain::Checkpoint& checkpoint,
                                        const megatrain::Architecture& architecture);

}  // namespace command
