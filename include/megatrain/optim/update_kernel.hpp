// Applies an element-wise rule to stored weights: the one piece of code behind host and device updates.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "megatrain/core/pack.hpp"
#include "megatrain/memory/stochastic_rounding.hpp"
#include "megatrain/optim/optimizer.hpp"
#include "megatrain/optim/update.hpp"

namespace megatrain::detail {

/// The arrays of one span.
struct UpdateArrays {
  Index size;
  std::byte* weights;
  std::int16_t* remainders;  // None in fp32, and none with stochastic rounding.
  std::byte* moments;
  Index moment_stride;        // Elements.
  const std::byte* gradient;  // None means zero.
  bool gradient_is_fp32;
  float gradient_scale;
  bool master_is_bf16;
  Random random;
  Index first;  // The first element's place in its tile, which picks its random number.
};

inline UpdateArrays arrays_of(const TileStorage& tile, View<const std::byte> gradient, const Update& update,
                              const UpdateSpan& span) {
  const bool has_gradient = span.gradient_offset != UpdateSpan::zero_gradient;
  return {
      .size = span.size,
      .weights = &tile.weights[span.offset * size_of(tile.type)],
      .remainders = tile.remainders.empty() ? nullptr : &tile.remainders[span.offset],
      .moments = tile.moments.empty() ? nullptr : &tile.moments[span.offset * size_of(tile.master_type())],
      .moment_stride = tile.moment_stride(),
      .gradient = has_gradient ? &gradient[span.gradient_offset * size_of(update.gradient_type)] : nullptr,
      .gradient_is_fp32 = update.gradient_type == DType::fp32,
      .gradient_scale = update.gradient_scale,
      .master_is_bf16 = tile.master_type() == DType::bf16,
      .random = update.random,
      .first = update.first + span.offset};
}

/// The moments of a row that no batch touches decay until they are subnormal, and would stay there, where
/// processors are many times slower. Below 1.2e-38 they can move no weight, so they are stored as zero.
MEGATRAIN_HOST_DEVICE inline float flush_subnormal(float x) {
  const auto bits = bit_cast<std::uint32_t>(x);
  return bit_cast<float>((bits & 0x7F800000U) == 0 ? 0U : bits);
}

/// Updates block number i, of N elements. Each loop has a fixed length and no branch, so it vectorises.
template <class Rule, int Moments, int N, bool MayRound>
struct UpdateKernel {
  static_assert(!MayRound || Moments <= 3, "one random number rounds a weight and up to three moments");

  Rule rule;
  UpdateArrays a;
  const double* guard = nullptr;  // If it points to a number that is not finite, nothing is written.

  MEGATRAIN_HOST_DEVICE void operator()(Index block) const {
    if (guard != nullptr && !is_finite(*guard)) return;
    update(block * N, a.size - block * N);
  }

  /// The N elements from `at`, or the `left` that there are.
  [[gnu::always_inline, gnu::flatten]] MEGATRAIN_HOST_DEVICE void update(Index at, Index left) const {
    Pack<float, N> weights = read_master(at, left);
    const Pack<float, N> gradients = read_gradient(at, left);
    Pack<float, N> moments[slots];
    if constexpr (Moments == 0) {
      moments[0] = {};
    } else {
      for (int k = 0; k < Moments; ++k) moments[k] = read_moment(k, at, left);
    }
    const Rule local = rule;
    const float scale = a.gradient_scale;
    for (int i = 0; i < N; ++i) {
      float state[slots];
      for (int k = 0; k < slots; ++k) state[k] = moments[k][i];
      local(weights[i], gradients[i] * scale, state);
      for (int k = 0; k < slots; ++k) moments[k][i] = flush_subnormal(state[k]);
    }
    if constexpr (MayRound) {
      if (a.master_is_bf16) return write_rounded(at, left, weights, moments);
    }
    if constexpr (Moments > 0) {
      for (int k = 0; k < Moments; ++k) write_pack(moment<float>(k) + at, left, moments[k]);
    }
    write_master(at, left, weights);
  }

 private:
  static constexpr int slots = Moments > 0 ? Moments : 1;

  template <class T>
  [[nodiscard]] MEGATRAIN_HOST_DEVICE T* moment(int k) const {
    return reinterpret_cast<T*>(a.moments) + k * a.moment_stride;
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Pack<float, N> read_moment(int k, Index at, Index left) const {
    if constexpr (MayRound) {
      if (a.master_is_bf16) return convert<float>(read_pack<N>(moment<bf16>(k) + at, left));
    }
    return read_pack<N>(moment<float>(k) + at, left);
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Pack<float, N> read_master(Index at, Index left) const {
    if constexpr (MayRound) {
      if (a.master_is_bf16)
        return convert<float>(read_pack<N>(reinterpret_cast<const bf16*>(a.weights) + at, left));
    }
    if (a.remainders == nullptr) return read_pack<N>(reinterpret_cast<const float*>(a.weights) + at, left);
    return read_halves<N>(reinterpret_cast<const std::uint16_t*>(a.weights) + at, a.remainders + at, left);
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Pack<float, N> read_gradient(Index at, Index left) const {
    if (a.gradient == nullptr) return {};
    if (a.gradient_is_fp32) return read_pack<N>(reinterpret_cast<const float*>(a.gradient) + at, left);
    return convert<float>(read_pack<N>(reinterpret_cast<const bf16*>(a.gradient) + at, left));
  }

  MEGATRAIN_HOST_DEVICE void write_master(Index at, Index left, const Pack<float, N>& weights) const {
    if (a.remainders == nullptr) return write_pack(reinterpret_cast<float*>(a.weights) + at, left, weights);
    write_halves(reinterpret_cast<std::uint16_t*>(a.weights) + at, a.remainders + at, left, weights);
  }

  MEGATRAIN_HOST_DEVICE void write_rounded(Index at, Index left, const Pack<float, N>& weights,
                                           const Pack<float, N> (&moments)[slots]) const {
    Pack<std::uint64_t, N> noise;
    for (int i = 0; i < N; ++i) noise[i] = a.random.bits(a.first + at + i);
    Pack<bf16, N> rounded;
    for (int i = 0; i < N; ++i) rounded[i] = round_stochastically(weights[i], noise[i]);
    write_pack(reinterpret_cast<bf16*>(a.weights) + at, left, rounded);
    for (int k = 0; k != Moments; ++k) {
      for (int i = 0; i < N; ++i)
        rounded[i] = round_stochastically(moments[k][i], noise[i] >> (16 * (k + 1)));
      write_pack(moment<bf16>(k) + at, left, rounded);
    }
  }
};

template <int N, ElementOptimizer O>
auto update_kernel(const O& optimizer, const Update& update, bool decay, const UpdateArrays& arrays,
                   const double* guard = nullptr) {
  const auto rule =
      optimizer.rule({.learning_rate = update.learning_rate, .step = update.step, .decay = decay});
  return UpdateKernel<std::remove_const_t<decltype(rule)>, O::moments, N,
                      rounding_of<O> == Rounding::stochastic>{rule, arrays, guard};
}

}  // namespace megatrain::detail
