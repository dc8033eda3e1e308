// Numbers on the host: seeded inputs, and the distance between results.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "megatrain/core/bf16.hpp"
#include "megatrain/core/random.hpp"

namespace megatrain::test {

/// Normally distributed.
inline std::vector<float> random_values(Index size, std::uint64_t seed, float deviation = 1, float mean = 0) {
  std::vector<float> values;
  values.reserve(static_cast<std::size_t>(size));
  for (Index i = 0; i < size; ++i) values.push_back(mean + deviation * Random(seed).normal_pair(i).first);
  return values;
}

inline std::vector<Token> random_tokens(Index size, Index vocabulary, std::uint64_t seed) {
  std::vector<Token> tokens;
  tokens.reserve(static_cast<std::size_t>(size));
  for (Index i = 0; i < size; ++i) tokens.push_back(static_cast<Token>(Random(seed).below(i, vocabulary)));
  return tokens;
}

/// |actual - expected| / |expected| in the Euclidean norm. It passes no bound if the sizes differ, if a value
/// is not finite, or if `expected` alone is zero.
template <class A, class B>
double relative_error(const std::vector<A>& actual, const std::vector<B>& expected) {
  if (actual.size() != expected.size()) return std::numeric_limits<double>::infinity();
  double difference = 0;
  double size = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const auto want = static_cast<double>(expected[i]);
    const double off = static_cast<double>(actual[i]) - want;
    difference += off * off;
    size += want * want;
  }
  return difference == 0 ? 0 : std::sqrt(difference / size);
}

/// The error in norm that one kernel may have: a few roundings in fp32, or one to bf16's 8 bits.
template <Scalar T>
inline constexpr double rounding_error = dtype_of<T> == DType::fp32 ? 2e-6 : 0x1p-8;

}  // namespace megatrain::test
