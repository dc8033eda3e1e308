#include <doctest/doctest.h>

#include <cmath>
#include <cstdint>
#include <limits>

#include "megatrain/memory/split_float.hpp"

namespace megatrain::test {
namespace {

float split_and_join(float value) {
  return detail::join_halves(detail::upper_half(value), detail::lower_half(value));
}
float as_weight(float value) { return detail::join_halves(detail::upper_half(value), 0); }

TEST_CASE("every number survives splitting, and its upper half is the nearest bf16") {
  int changed = 0;
  int misrounded = 0;
  for (std::uint32_t upper = 0; upper <= 0xFFFFU; ++upper) {
    for (const std::uint32_t lower : {0U, 1U, 0x1234U, 0x7FFFU, 0x8000U, 0x8001U, 0xFFFFU}) {
      const std::uint32_t bits = upper << 16U | lower;
      const auto value = detail::bit_cast<float>(bits);
      if (std::isnan(value)) continue;
      changed += detail::bit_cast<std::uint32_t>(split_and_join(value)) == bits ? 0 : 1;
      misrounded += lower == 0x8000U || detail::upper_half(value) == bf16(value).bits ? 0 : 1;
    }
  }
  CHECK(changed == 0);
  CHECK(misrounded == 0);
}

TEST_CASE("ties go away from zero, and infinities stay") {
  CHECK(as_weight(1 + 0x1p-8F) == 1 + 0x1p-7F);
  CHECK(as_weight(-1 - 0x1p-8F) == -1 - 0x1p-7F);
  CHECK(as_weight(-std::numeric_limits<float>::infinity()) == -std::numeric_limits<float>::infinity());
}

TEST_CASE("a NaN stays one, as a master and as a weight") {
  for (const std::uint32_t nan :
       {0x7F800001U, 0x7FC00000U, 0x7FFF8000U, 0x7FFFFFFFU, 0xFF800001U, 0xFFFFFFFFU}) {
    CAPTURE(nan);
    CHECK(std::isnan(split_and_join(detail::bit_cast<float>(nan))));
    CHECK(std::isnan(as_weight(detail::bit_cast<float>(nan))));
  }
}

}  // namespace
}  // namespace megatrain::test
