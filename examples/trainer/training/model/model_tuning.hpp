// Decides which tensors a run trains, as --lora, --lora-targets, --freeze and --unfreeze say.
#pragma once

#include <string>
#include <vector>

#include "megatrain/memory/tensor_source.hpp"
#include "megatrain/memory/tuning.hpp"
#include "training/model/model_request.hpp"

namespace megatrain {
class Architecture;
class Checkpoint;
}  // namespace megatrain

namespace command {

/// Adds the user's choices to the `tuning` that an adapter has brought. Where they differ, the user wins.
megatrain::Tuning with_typed_tuning(megatrain::Tuning tuning, const ModelRequest& request,
                                    const megatrain::Architecture& architecture);

/// Returns whether a glob or a target that was `typed` may mean more than `architecture` has. `tuning` is
/// what `with_typed_tuning` made of them.
bool reaches_beyond(const megatrain::Architecture& architecture, const megatrain::Tuning& tuning,
                    const TuningOptions& typed);

/// Throws if --unfreeze names tensors that are trained in any case. Without --freeze and adapters, only the
/// tower is frozen.
void require_frozen_tensors_to_unfreeze(const megatrain::Architecture& architecture,
                                        const megatrain::Tuning& tuning, const TuningOptions& typed);

/// Returns the name by which --lora-targets means this projection's weight.
std::string lora_target_of(const megatrain::Param& weight);

/// Returns whether one of the globs matches the whole name.
bool matches_any(const Words& globs, const std::string& name);

/// Returns whether training would change the model. It may not although some tensors are trainable, because
/// an adapter's matrix A gets no gradient while its matrix B is frozen at zero.
bool trains_anything(const std::vector<megatrain::Layout>& layouts, const megatrain::TensorSource& weights);

/// Derives the tuning of a checkpoint that has no origin.json from its tensors. Version 0.1 left that file
/// out if nothing was frozen, although such a run may have had adapters.
megatrain::Tuning tuning_without_origin(const megatrain::Checkpoint& checkpoint,
                                        const megatrain::Architecture& architecture);

}  // namespace command
