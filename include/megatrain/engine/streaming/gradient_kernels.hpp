// The kernels that finish a gradient and add up its norm.
#pragma once

#include <cstddef>

#include "megatrain/core/pack.hpp"

namespace megatrain::detail {

/// Gradients whose squares one team adds up.
inline constexpr Index norm_block = 8192;

/// Sums each block's squares. If it `Drains`, the same sweep adds earlier waves first, rounds once into
/// `out`, and clears the sum for the next tile.
template <bool Drains>
struct SweepGradient {
  DeviceView<float> sum;
  float* squares;
  const float* earlier = nullptr;  // None in the first wave. It may be `out`.
  std::byte* out = nullptr;
  bool out_is_fp32 = false;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index block) const {
    const Index begin = block * norm_block;
    const Index end = lesser(begin + norm_block, sum.size);
    Pack<> lanes{};
    for (Index at = begin + team.rank() * pack_size; at < end; at += team.size() * pack_size) {
      Pack<> values = read_pack<pack_size>(&sum[at], end - at);
      if constexpr (Drains) drain(at, end - at, values);
      for (int i = 0; i < pack_size; ++i) lanes[i] += values[i] * values[i];
    }
    const float all = team.sum(total(lanes));
    if (team.rank() == 0) squares[block] = all;
  }

  MEGATRAIN_HOST_DEVICE void drain(Index at, Index left, Pack<>& values) const {
    const Pack<> more = earlier != nullptr ? read_pack<pack_size>(earlier + at, left) : Pack<>{};
    for (int i = 0; i < pack_size; ++i) values[i] += more[i];
    write_pack(&sum[at], left, Pack<>{});
    if (out_is_fp32) {
      write_pack(reinterpret_cast<float*>(out) + at, left, values);
    } else {
      write_pack(reinterpret_cast<bf16*>(out) + at, left, convert<bf16>(values));
    }
  }
};

/// Once the total is not finite it stays so, which stops this tile's update and all after it.
struct AddSquares {
  DeviceView<const float> parts;
  double* total;
  double* snapshot;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index /*row*/) const {
    double sum = 0;
    for (Index i = team.rank(); i < parts.size; i += team.size()) sum += parts[i];
    sum = team.sum(sum);
    if (team.rank() == 0) *snapshot = *total += sum;
  }
};

}  // namespace megatrain::detail
