// The images of a micro-batch as the layers of a tower see them: on the device, with a row for each patch.
#pragma once

#include <cstdint>

#include "megatrain/core/bf16.hpp"
#include "megatrain/core/error.hpp"
#include "megatrain/core/view.hpp"

namespace megatrain {

/// The columns of `PassImages::places`. Rows and columns count patches.
struct PatchPlace {
  static constexpr Index time = 0;  ///< It is always 0, since there is no video.
  static constexpr Index row = 1;
  static constexpr Index column = 2;
  static constexpr Index image_rows = 3;
  static constexpr Index image_columns = 4;
  static constexpr Index size = 5;
};

/// Row i of `pixels` and of `places` belongs to row i of the pass's input. `PatchGrid` shows their order.
/// The last rows may be black images that only round the number of patches up, and whose gradient is zero.
template <Scalar T>
struct PassImages {
  /// Each patch's pixels go row by row, with a byte for red, for green and for blue.
  Matrix<const std::uint8_t> pixels{};
  Matrix<const Token> places{};  ///< See `PatchPlace`.
  /// The tower's results lie one below the other. Use `feature` to get one.
  Matrix<T> features{};
  Index tokens = 0;  ///< The patches give so many tokens.

  /// One of the tower's results, which has a row for each token, as wide as the text's hidden states. Some
  /// layer must set it in the forward pass. In the backward pass it has its gradient instead, which that
  /// layer may overwrite.
  [[nodiscard]] Matrix<T> feature(Index number) const {
    detail::require(number >= 0 && (number + 1) * tokens <= features.rows, "the tower has no feature ",
                    number);
    return features.slice_rows(number * tokens, tokens);
  }
};

}  // namespace megatrain
