// The floating-point operations that a model needs for each token, by which its speed is judged. Work that a
// plan repeats to save memory does not count.
#pragma once

#include <vector>

#include "megatrain/engine/step/model_calls.hpp"
#include "megatrain/engine/step/profile.hpp"

namespace megatrain::detail {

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

/// `profile` has the forward pass of one sequence of `seq_len` tokens. The backward pass follows from it:
/// - A matrix multiplication costs as much again for its input's gradient, and again if its weight is
///   trained.
/// - Attention costs twice as much again.
/// - The tiles below `lowest_trained_tile` have no backward pass.
inline double flops_per_token(const ModelOutline& model, const Profile& profile, Index seq_len,
                              Index lowest_trained_tile) {
  const Index tiles = count(model.layouts);
  double flops = 0;
  for (Index tile = 0; tile < tiles; ++tile) {
    Work forward = profile.cost(tile, 0).forward;
    forward += profile.cost(tile, 0).second_stage_forward;
    const double gemm_flops = forward.gemm_flops + forward.fp8_flops -
                              teacher_flops(view_of(model.layouts)[tile]) * static_cast<double>(seq_len);
    if (tile < lowest_trained_tile) {
      flops += gemm_flops + forward.attention_forward_flops;
      continue;
    }
    const bool multiplies_by_table = model.tied && tile + 1 == tiles;
    const double trained = trained_fraction(view_of(model.layouts)[multiplies_by_table ? 0 : tile]);
    flops += (2 + trained) * gemm_flops + 3 * forward.attention_forward_flops;
  }
  return flops / static_cast<double>(seq_len);
}

}  // namespace megatrain::detail
