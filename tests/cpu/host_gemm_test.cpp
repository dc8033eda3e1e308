#include <doctest/doctest.h>

#include <array>
#include <memory>

#include "megatrain/cpu/gemm.hpp"

namespace megatrain::test {
namespace {

TEST_CASE(
    "the product of tiles without OpenBLAS is exact on small integers, whether or not blocks divide it") {
  constexpr Index edge = detail::GemmTiles::edge;
  const auto tiles = std::make_unique<detail::GemmTiles>();
  using Sides = std::array<Index, 3>;
  for (const auto& [rows, cols, depth] :
       {Sides{1, 1, 1}, Sides{5, 33, 7}, Sides{127, 97, 3}, Sides{edge, edge, edge}}) {
    for (Index i = 0; i < edge * edge; ++i) {
      tiles->a[i] = static_cast<float>(i % 13 - 6);
      tiles->b[i] = static_cast<float>(i % 11 - 5);
      tiles->sum[i] = static_cast<float>(i % 7);
    }
    detail::multiply_blocks(*tiles, rows, cols, depth);
    Index wrong = 0;
    for (Index i = 0; i < rows; ++i) {
      for (Index j = 0; j < cols; ++j) {
        auto expected = static_cast<float>((i * edge + j) % 7);
        for (Index k = 0; k < depth; ++k) expected += tiles->a[i * edge + k] * tiles->b[k * edge + j];
        wrong += tiles->sum[i * edge + j] == expected ? 0 : 1;
      }
    }
    CHECK(wrong == 0);
  }
}

}  // namespace
}  // namespace megatrain::test
