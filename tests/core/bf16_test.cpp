#include <doctest/doctest.h>

#include <cmath>
#include <cstdint>
#include <limits>

#include "megatrain/core/bf16.hpp"

namespace megatrain::test {
namespace {

std::uint16_t rounded_bits(std::uint32_t bits) { return bf16(detail::bit_cast<float>(bits)).bits; }

TEST_CASE("bf16 rounds to nearest, ties to even") {
  int wrong = 0;
  for (std::uint32_t upper = 0; upper <= 0xFFFFU; ++upper) {
    if ((upper & 0x7F80U) == 0x7F80U) continue;
    const std::uint32_t exact = upper << 16U;
    const bool right = rounded_bits(exact) == upper && rounded_bits(exact + 0x7FFFU) == upper &&
                       rounded_bits(exact + 0x8000U) == upper + upper % 2 &&
                       rounded_bits(exact + 0x8001U) == upper + 1;
    wrong += right ? 0 : 1;
  }
  CHECK(wrong == 0);
  CHECK(static_cast<float>(bf16(3.14159F)) == 3.140625F);
}

TEST_CASE("bf16 keeps infinities, and every NaN a NaN") {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  CHECK(static_cast<float>(bf16(-infinity)) == -infinity);
  CHECK(static_cast<float>(bf16(std::numeric_limits<float>::max())) == infinity);
  for (const std::uint32_t nan : {0x7F800001U, 0x7FC00000U, 0x7FFFFFFFU, 0xFF800001U, 0xFFFFFFFFU}) {
    CHECK(std::isnan(static_cast<float>(bf16(detail::bit_cast<float>(nan)))));
  }
}

}  // namespace
}  // namespace megatrain::test
