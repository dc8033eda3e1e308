#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <limits>

#include "megatrain/core/math.hpp"
#include "megatrain/core/simd.hpp"

namespace megatrain::test {
namespace {

/// Among the numbers whose bits are `first`, `first + stride` and so on below `end`.
int worst_root_ulps(Simd simd, std::uint32_t first, std::uint32_t end, std::uint32_t stride) {
  int worst = 0;
  detail::with_simd(simd, [&] {
    for (std::uint32_t bits = first; bits < end; bits += stride) {
      const auto x = detail::bit_cast<float>(bits);
      worst = std::max(worst,
                       std::abs(detail::bit_cast<int>(square_root(x)) - detail::bit_cast<int>(std::sqrt(x))));
    }
  });
  return worst;
}

TEST_CASE("square_root is within one unit in the last place, with any vector instructions") {
  for (const Simd simd : {Simd::portable, Simd::avx2, Simd::avx512}) {
    if (simd > best_simd()) continue;
    CAPTURE(simd);
    CHECK(worst_root_ulps(simd, 0x3F800000U, 0x40800000U, 1) <= 1);  // All from 1 to 4: every mantissa.
    CHECK(worst_root_ulps(simd, 0, 0x7F800000U, 4099) <= 1);
    CHECK(worst_root_ulps(simd, 0, 1000, 1) <= 1);
    CHECK(worst_root_ulps(simd, 0x7F7FF000U, 0x7F800000U, 1) <= 1);
  }
  CHECK(square_root(0) == 0);
}

TEST_CASE("is_finite tells numbers from infinities and NaN") {
  using Limits = std::numeric_limits<double>;
  CHECK(detail::is_finite(Limits::lowest()));
  CHECK(detail::is_finite(0));
  CHECK_FALSE(detail::is_finite(-Limits::infinity()));
  CHECK_FALSE(detail::is_finite(Limits::quiet_NaN()));
}

}  // namespace
}  // namespace megatrain::test
