// Gives a workload's models their towers, once its data or its prompts are known to have images.
#pragma once

#include "training/events/listener.hpp"
#include "training/workload/workload.hpp"

namespace command {

/// Returns the workload with room for images within `limits`, and for those that it had room for before. Its
/// models are new objects that have their towers. Throws `UsageError` if one of them cannot take the images.
Workload with_images(Workload workload, const megatrain::ImageLimits& limits, Listener& listener);

/// Returns the workload for a plan without data, in which each sequence has one image of so many `tokens`.
Workload with_assumed_images(Workload workload, Index tokens, Listener& listener);

/// Call this if the training data has no images. It throws if the workload trains any tensor of the tower,
/// which would get no gradient, and would only decay.
void require_images_for_tower(const Workload& workload);

}  // namespace command
