// The vocabulary that host code and device code share.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
/// Marks a function that kernels call. All that it calls must carry the mark too.
#define MEGATRAIN_HOST_DEVICE __host__ __device__
#else
#define MEGATRAIN_HOST_DEVICE
#endif

// The first goes before a kernel's loop over an array that must stay in registers. The second goes before a
// loop that seldom runs, whose copies would only cost compile time.
#ifdef __CUDA_ARCH__
#define MEGATRAIN_DETAIL_UNROLL _Pragma("unroll")
#define MEGATRAIN_DETAIL_NO_UNROLL _Pragma("unroll 1")
#else
#define MEGATRAIN_DETAIL_UNROLL
#define MEGATRAIN_DETAIL_NO_UNROLL
#endif

namespace megatrain {

/// Every size, offset and index. 32 bits do not suffice: Qwen's logits pass 2^31 elements at 14,123 tokens.
using Index = std::int64_t;

/// A token id, or a position within a sequence.
using Token = std::int32_t;

inline constexpr Index KiB = Index{1} << 10;
inline constexpr Index MiB = Index{1} << 20;
inline constexpr Index GiB = Index{1} << 30;

namespace detail {

MEGATRAIN_HOST_DEVICE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
MEGATRAIN_HOST_DEVICE constexpr Index round_up(Index a, Index multiple) {
  return ceil_div(a, multiple) * multiple;
}

// std::min, std::max and std::bit_cast are host functions.
template <class T>
MEGATRAIN_HOST_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
MEGATRAIN_HOST_DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
template <class To, class From>
MEGATRAIN_HOST_DEVICE constexpr To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <class Container>
constexpr Index count(const Container& container) {
  return static_cast<Index>(container.size());
}

}  // namespace detail
}  // namespace megatrain
