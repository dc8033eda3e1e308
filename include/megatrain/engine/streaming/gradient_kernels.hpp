// The kernels that take a gradient off its fp32 sum, and that add up the global norm.
//
// The norm is summed in two stages, each in a fixed order: first each block of a gradient, and then the
// blocks. No atomics are used, so every run gives the same bits.
#pragma once

#include <cstddef>

#include "megatrain/core/pack.hpp"

namespace megatrain::detail {

/// One team adds up the squares of so many elements.
inline constexpr Index norm_block = 8192;

/// Writes the sum of the squares of each block of a gradient. If `Drains`, the same sweep also adds the
/// earlier waves, rounds the result once into `out`, and clears the sum for the next tile.
template <bool Drains>
struct SweepGradient {
  DeviceView<float> sum;
  float* block_squares;
  const float* earlier_waves = nullptr;  // This is null in the first wave. It may be the same as `out`.
  std::byte* out = nullptr;
  bool out_is_fp32 = false;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index block) const {
    const Index begin = block * norm_block;
    const Index end = lesser(begin + norm_block, sum.size);
    Pack<> squares{};
    for (Index at = begin + team.rank() * pack_size; at < end; at += team.size() * pack_size) {
      Pack<> values = read_pack<pack_size>(&sum[at], end - at);
      if constexpr (Drains) drain(at, end - at, values);
      for (int i = 0; i < pack_size; ++i) squares[i] += values[i] * values[i];
    }
    const float of_block = team.sum(total(squares));
    if (team.rank() == 0) block_squares[block] = of_block;
  }

  /// `values` is the pack of the sum that starts at element `at`, from where the block has `left` elements.
  MEGATRAIN_HOST_DEVICE void drain(Index at, Index left, Pack<>& values) const {
    const Pack<> earlier =
        earlier_waves != nullptr ? read_pack<pack_size>(earlier_waves + at, left) : Pack<>{};
    for (int i = 0; i < pack_size; ++i) values[i] += earlier[i];
    write_pack(&sum[at], left, Pack<>{});
    if (out_is_fp32) {
      write_pack(reinterpret_cast<float*>(out) + at, left, values);
    } else {
      write_pack(reinterpret_cast<bf16*>(out) + at, left, convert<bf16>(values));
    }
  }
};

/// Adds one gradient's squares to the step's running total, and notes what the total then is. It runs as one
/// team. A total that is not finite stays so, which stops this group's update and those of all later groups.
struct AddSquares {
  DeviceView<const float> block_squares;
  double* running_total;
  double* total_after_group;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index /*row*/) const {
    double sum = 0;
    for (Index i = team.rank(); i < block_squares.size; i += team.size()) sum += block_squares[i];
    sum = team.sum(sum);
    if (team.rank() != 0) return;
    *running_total += sum;
    *total_after_group = *running_total;
  }
};

}  // namespace megatrain::detail
