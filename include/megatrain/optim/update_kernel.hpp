// Applies an element-wise optimizer to stored weights. This one piece of code is behind the updates on the
// host and on the device alike.
#pragma once

#include <cstddef>
#include <cstdint>

#include "megatrain/core/pack.hpp"
#include "megatrain/memory/stochastic_rounding.hpp"
#include "megatrain/optim/state_format.hpp"
#include "megatrain/optim/update.hpp"

namespace megatrain::detail {

/// The arrays of one span, each from the span's first element. Types are chosen at run time, so that the
/// kernel is compiled once for all of them.
struct UpdateArrays {
  Index size;
  std::byte* weights;
  std::int16_t*
      remainders;  // The masters' lower halves. They are null unless bf16 weights have an fp32 master.
  std::byte* moments;
  Index moment_stride;        // The elements from one moment's array to the next.
  const std::byte* gradient;  // Null stands for zeros.
  bool gradient_is_fp32;
  float gradient_scale;
  bool master_is_bf16;  // If so, the moments are bf16 too, and all are rounded stochastically.
  Random random;
  Index first;  // The first element's place in its whole group, which picks its random number.
};

/// Finds a span of `update` in `tile` and `gradient`, which are the update's own or a staged copy of them.
inline UpdateArrays arrays_of(const TileStorage& tile, View<const std::byte> gradient, const Update& update,
                              const UpdateSpan& span) {
  return {
      .size = span.size,
      .weights = &tile.weights[span.offset * size_of(tile.type)],
      .remainders = tile.remainders.empty() ? nullptr : &tile.remainders[span.offset],
      .moments = tile.moments.empty() ? nullptr : &tile.moments[span.offset * size_of(tile.master_type())],
      .moment_stride = tile.moment_stride(),
      .gradient =
          has_gradient(span) ? &gradient[span.gradient_offset * size_of(update.gradient_type)] : nullptr,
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

/// Updates a span in packs of N elements. Each loop has a fixed length and no branch, so it vectorises. The
/// code for stochastic rounding is compiled only if `MayRound`.
template <class Rule, int Moments, int N, bool MayRound>
struct UpdateKernel {
  static_assert(!MayRound || Moments <= 3, "one random number rounds a weight and up to three moments");

  Rule rule;
  UpdateArrays arrays;
  const double* guard = nullptr;  // If it points to a number that is not finite, nothing is written.

  MEGATRAIN_HOST_DEVICE void operator()(Index pack) const {
    if (guard != nullptr && !is_finite(*guard)) return;
    update(pack * N, arrays.size - pack * N);
  }

  /// Updates the N elements from `at`, or the `left` that the span still has if those are fewer.
  [[gnu::always_inline, gnu::flatten]] MEGATRAIN_HOST_DEVICE void update(Index at, Index left) const {
    // 1. Read everything as fp32.
    Pack<float, N> weights = read_master(at, left);
    const Pack<float, N> gradients = read_gradient(at, left);
    Pack<float, N> moments[slots];
    if constexpr (Moments == 0) {
      moments[0] = {};
    } else {
      for (int k = 0; k < Moments; ++k) moments[k] = read_moment(k, at, left);
    }

    // 2. Apply the rule to each element. The compiler can keep local copies in registers.
    const Rule local = rule;
    const float scale = arrays.gradient_scale;
    for (int i = 0; i < N; ++i) {
      float state[slots];
      for (int k = 0; k < slots; ++k) state[k] = moments[k][i];
      local(weights[i], gradients[i] * scale, state);
      for (int k = 0; k < slots; ++k) moments[k][i] = flush_subnormal(state[k]);
    }

    // 3. Write the results back, in the format in which they are stored.
    if constexpr (MayRound) {
      if (arrays.master_is_bf16) {
        write_rounded(at, left, weights, moments);
        return;
      }
    }
    if constexpr (Moments > 0) {
      for (int k = 0; k < Moments; ++k) write_pack(moment<float>(k) + at, left, moments[k]);
    }
    write_master(at, left, weights);
  }

 private:
  static constexpr int slots = Moments > 0 ? Moments : 1;  // An array cannot have a length of 0.

  template <class T>
  [[nodiscard]] MEGATRAIN_HOST_DEVICE T* moment(int k) const {
    return reinterpret_cast<T*>(arrays.moments) + k * arrays.moment_stride;
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Pack<float, N> read_moment(int k, Index at, Index left) const {
    if constexpr (MayRound) {
      if (arrays.master_is_bf16) return convert<float>(read_pack<N>(moment<bf16>(k) + at, left));
    }
    return read_pack<N>(moment<float>(k) + at, left);
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Pack<float, N> read_master(Index at, Index left) const {
    if constexpr (MayRound) {
      if (arrays.master_is_bf16)
        return convert<float>(read_pack<N>(reinterpret_cast<const bf16*>(arrays.weights) + at, left));
    }
    if (arrays.remainders == nullptr)
      return read_pack<N>(reinterpret_cast<const float*>(arrays.weights) + at, left);
    return read_halves<N>(reinterpret_cast<const std::uint16_t*>(arrays.weights) + at, arrays.remainders + at,
                          left);
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Pack<float, N> read_gradient(Index at, Index left) const {
    if (arrays.gradient == nullptr) return {};
    if (arrays.gradient_is_fp32)
      return read_pack<N>(reinterpret_cast<const float*>(arrays.gradient) + at, left);
    return convert<float>(read_pack<N>(reinterpret_cast<const bf16*>(arrays.gradient) + at, left));
  }

  MEGATRAIN_HOST_DEVICE void write_master(Index at, Index left, const Pack<float, N>& weights) const {
    if (arrays.remainders == nullptr) {
      write_pack(reinterpret_cast<float*>(arrays.weights) + at, left, weights);
    } else {
      write_halves(reinterpret_cast<std::uint16_t*>(arrays.weights) + at, arrays.remainders + at, left,
                   weights);
    }
  }

  /// An element has 64 random bits. Its weight takes the lowest 16 of them, and each moment the next 16.
  MEGATRAIN_HOST_DEVICE void write_rounded(Index at, Index left, const Pack<float, N>& weights,
                                           const Pack<float, N> (&moments)[slots]) const {
    Pack<std::uint64_t, N> noise;
    for (int i = 0; i < N; ++i) noise[i] = arrays.random.bits(arrays.first + at + i);
    Pack<bf16, N> rounded;
    for (int i = 0; i < N; ++i) rounded[i] = round_stochastically(weights[i], noise[i]);
    write_pack(reinterpret_cast<bf16*>(arrays.weights) + at, left, rounded);
    for (int k = 0; k != Moments; ++k) {
      for (int i = 0; i < N; ++i)
        rounded[i] = round_stochastically(moments[k][i], noise[i] >> (16 * (k + 1)));
      write_pack(moment<bf16>(k) + at, left, rounded);
    }
  }
};

/// The kernel that applies `optimizer` to one span, in packs of N elements.
template <int N, ElementOptimizer O>
auto update_kernel(const O& optimizer, const Update& update, bool decay, const UpdateArrays& arrays,
                   const double* guard = nullptr) {
  constexpr bool may_round = rounding_of<O> == Rounding::stochastic;
  const UpdateContext context{.learning_rate = update.learning_rate, .step = update.step, .decay = decay};
  return UpdateKernel<RuleOf<O>, O::moments, N, may_round>{optimizer.rule(context), arrays, guard};
}

}  // namespace megatrain::detail
