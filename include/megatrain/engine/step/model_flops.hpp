// The floating-point operations that a model needs for each token, by which its speed is judged. Work that a
// plan repeats to save memory does not count.
#pragma once

#include <algorithm>
#include <vector>

#include "megatrain/engine/step/model_calls.hpp"
#include "megatrain/engine/step/plan.hpp"
#include "megatrain/engine/step/profile.hpp"
#include "megatrain/engine/streaming/groups.hpp"

namespace megatrain::detail {

/// The dry run of a tower has the most and the largest images that the limits allow. An average batch has
/// these fractions of that.
struct TowerLoad {
  double tokens = 1;
  double image_size = 1;  // The work of attention for each patch grows with it.

  TowerLoad(const TrainerOptions& options, const BatchMakeup& makeup) {
    const ImageLimits limits = options.images.within(options.seq_len);
    const double most_share =
        static_cast<double>(limits.tokens_per_sequence) / static_cast<double>(options.seq_len);
    const auto largest_image = static_cast<double>(limits.tokens_per_image);
    tokens = std::min(makeup.image_share.value_or(most_share) / most_share, 1.0);
    image_size = std::min(makeup.image_tokens.value_or(largest_image) / largest_image, 1.0);
  }

  /// The work of one call with images of the average size, but still with the most tokens.
  [[nodiscard]] Work with_average_images(Work work) const {
    work.attention_forward_flops *= image_size;
    work.attention_backward_flops *= image_size;
    return work;
  }
};

/// The fraction of the elements of a tile's matrices that get a gradient. Adapters count as trained matrices.
inline double trained_fraction(const Layout& layout) {
  double all = 0;
  double trained = 0;
  for (const Param& param : layout.params()) {
    if (param.shape.size() <= 1 || param.is_teachers) continue;
    all += static_cast<double>(param.size());
    if (!param.group.frozen) trained += static_cast<double>(param.size());
  }
  return all > 0 ? trained / all : 1;
}

/// What a token costs in the matrices of a teacher that a tile has. That is no work of the model's own.
inline double teacher_flops(const Layout& layout) {
  double flops = 0;
  for (const Param& param : layout.params()) {
    if (param.is_teachers && param.shape.size() > 1) flops += 2 * static_cast<double>(param.size());
  }
  return flops;
}

/// `profile` has the forward pass of one sequence. The backward pass follows from it, for the tiles that have
/// one:
/// - A matrix multiplication costs as much again for its input's gradient, and again if its weight is
///   trained.
/// - Attention costs twice as much again.
inline double flops_per_token(const ModelOutline& model, const Profile& profile,
                              const TrainerOptions& options, const BackwardTiles& backward) {
  const Index tiles = count(model.layouts);
  const auto seq_len = static_cast<double>(options.seq_len);
  const TowerLoad tower_load(options, options.makeup);
  double flops = 0;
  for (Index tile = 0; tile < tiles; ++tile) {
    Work forward = profile.cost(tile, 0).forward;
    forward += profile.cost(tile, 0).second_stage_forward;
    const bool is_in_tower = model.tower.contains(tile);
    if (is_in_tower) forward = tower_load.with_average_images(forward);
    const double share = is_in_tower ? tower_load.tokens : 1;
    const double gemm_flops =
        forward.gemm_flops + forward.fp8_flops - teacher_flops(view_of(model.layouts)[tile]) * seq_len;
    if (!backward.contains(tile)) {
      flops += share * (gemm_flops + forward.attention_forward_flops);
      continue;
    }
    const bool multiplies_by_table = model.tied && tile + 1 == tiles;
    const double trained = trained_fraction(view_of(model.layouts)[multiplies_by_table ? 0 : tile]);
    flops += share * ((2 + trained) * gemm_flops + 3 * forward.attention_forward_flops);
  }
  return flops / seq_len;
}

}  // namespace megatrain::detail
