#include <doctest/doctest.h>

#include <cmath>
#include <set>

#include "megatrain/core/random.hpp"

namespace megatrain::test {
namespace {

TEST_CASE("random bits are SplitMix64's, so a seed means the same everywhere") {
  CHECK(Random(0).bits(0) == 0xE220A8397B1DCDAFULL);
  CHECK(Random(0).bits(1) == 0x6E789E6AA1B965F4ULL);
}

TEST_CASE("seeds, forks and indices beyond 32 bits all give other numbers") {
  const Random random(1);
  const std::set bits{random.bits(0),           random.bits(Index{1} << 32), Random(2).bits(0),
                      random.fork(0).bits(0),   random.fork(1).bits(0),      random.fork("ab").bits(0),
                      random.fork("ba").bits(0)};
  CHECK(bits.size() == 7);
}

TEST_CASE("uniform and normal numbers have their moments") {
  constexpr double n = 200000;
  double uniform = 0;
  double mean = 0;
  double second = 0;
  double fourth = 0;
  double product = 0;
  for (Index i = 0; i < static_cast<Index>(n); ++i) {
    const auto [a, b] = Random(5).normal_pair(i);
    uniform += Random(6).uniform(i) / n;
    mean += a / n;
    second += b * b / n;
    fourth += a * a * a * a / n;
    product += a * b / n;
  }
  const auto four_standard_errors = [&](double variance) { return 4 * std::sqrt(variance / n); };
  CHECK(std::abs(uniform - 0.5) < four_standard_errors(1.0 / 12));
  CHECK(std::abs(mean) < four_standard_errors(1));
  CHECK(std::abs(second - 1) < four_standard_errors(2));
  CHECK(std::abs(fourth - 3) < four_standard_errors(96));
  CHECK(std::abs(product) < four_standard_errors(1));
}

}  // namespace
}  // namespace megatrain::test
