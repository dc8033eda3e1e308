#include "training/workload/images.hpp"

#include <algorithm>
#include <memory>
#include <utility>

#include "training/model/model_identity.hpp"

namespace command {
namespace {

/// A limit of 0 means a whole sequence.
Index wider_limit(Index one, Index other) { return one == 0 || other == 0 ? 0 : std::max(one, other); }

std::shared_ptr<const ModelSource> with_tower(const std::shared_ptr<const ModelSource>& model,
                                              Listener& listener) {
  if (model->has_tower()) return model;
  auto whole = std::make_shared<const ModelSource>(model->with_tower(listener));
  if (model->request().use != ModelUse::planning && !model->is_of_checkpoint())
    check_adapter_base(*whole, listener);
  return whole;
}

/// The teacher sees the student's pixels, and must make the same tokens of them.
void require_same_images(const ModelSource& student, const ModelSource& teacher) {
  const ImageInput given = student.image_input();
  if (!teacher.takes_images()) {
    throw UsageError(text("the data has images, which the teacher ", teacher.name(),
                          " does not take; choose a teacher of the student's family"));
  }
  const ImageInput wanted = teacher.image_input();
  if (wanted.grid.token_size() == given.grid.token_size()) return;
  throw UsageError(
      text("the teacher ", teacher.name(), " makes a token of a square of ", wanted.grid.token_size(),
           " pixels, and ", student.name(), " of ", given.grid.token_size(),
           ", so the two cannot be compared on images; choose a teacher of the student's family"));
}

}  // namespace

Workload with_images(Workload workload, const megatrain::ImageLimits& limits, Listener& listener) {
  if (workload.has_teacher()) require_same_images(*workload.model, *workload.frozen_model);
  const bool is_own_reference = workload.frozen_model == workload.model;
  workload.model = with_tower(workload.model, listener);
  if (workload.frozen_model)
    workload.frozen_model = is_own_reference ? workload.model : with_tower(workload.frozen_model, listener);

  const megatrain::ImageLimits before = workload.images.value_or(limits);
  workload.images = {
      .tokens_per_sequence = wider_limit(before.tokens_per_sequence, limits.tokens_per_sequence),
      .tokens_per_image = wider_limit(before.tokens_per_image, limits.tokens_per_image)};
  return workload;
}

Workload with_assumed_images(Workload workload, Index tokens, Listener& listener) {
  BatchSpec& batch = workload.batch;
  if (tokens >= batch.seq_len) {
    throw UsageError(text("--image-tokens ", tokens, " leaves no room for text in a sequence of ",
                          batch.seq_len, "; raise --seq-len"));
  }
  const double share = static_cast<double>(tokens) / static_cast<double>(batch.seq_len);
  batch.makeup.image_share = share;
  batch.makeup.image_tokens = static_cast<double>(tokens);
  batch.makeup.target_share = std::min(batch.makeup.target_share, 1 - share);
  const megatrain::ImageLimits limits{.tokens_per_sequence = tokens, .tokens_per_image = tokens};
  if (workload.generation) {
    workload.generation->images = limits;
    workload.generation->image_tokens = std::min(tokens, workload.generation->prompt_tokens);
  }
  return with_images(std::move(workload), limits, listener);
}

void require_images_for_tower(const Workload& workload) {
  const ModelSource& model = *workload.model;
  if (!workload.trains || model.shape().trainable_in_tower == 0) return;
  const bool is_typed = model.origin().adapter.empty() || !model.request().tuning.unfreeze.empty();
  throw UsageError(text("the run trains the tower, but its training data has no images to learn from; ",
                        is_typed ? "leave the tower out of --unfreeze and --lora-targets"
                                 : "add --freeze tower, which keeps that part of the adapter as it is"));
}

}  // namespace command
