// Turns the bytes of patches into the inputs of their projection:  value = (byte - 127.5) / 127.5
#pragma once

#include <cstdint>

#include "megatrain/core/image.hpp"
#include "megatrain/core/pack.hpp"

namespace megatrain {

/// The order in which a projection takes the values of a patch.
struct PixelOrder {
  /// If set, all pixels' red comes first, then green and blue, as in a convolution's weight. Otherwise the
  /// three colours of each pixel lie together, as in the bytes.
  bool colour_by_colour = false;
  /// A model that also takes video sees an image as so many equal frames. Each colour is repeated for them.
  Index frames = 1;
};

namespace detail {

template <class T>
struct PixelValues {
  Matrix<T> values;
  Matrix<const std::uint8_t> bytes;
  PixelOrder order;

  MEGATRAIN_HOST_DEVICE void operator()(Index patch, Index col) const {
    constexpr Index colours = Image::colours;
    const Index pixels = bytes.cols / colours;
    Pack<> pack{};
    for (int i = 0; i < pack_size && col + i < values.cols; ++i) {
      const Index at = col + i;
      const Index byte = order.colour_by_colour ? at % pixels * colours + at / (order.frames * pixels) : at;
      pack[i] = (static_cast<float>(bytes(patch, byte)) - 127.5F) / 127.5F;
    }
    store(values, patch, col, pack);
  }
};

}  // namespace detail

/// `values` has a column for each byte and frame. Several frames need `colour_by_colour`.
template <class Stream, class T>
void pixel_values(Stream& stream, Matrix<T> values, Matrix<const std::uint8_t> bytes, PixelOrder order) {
  for_each_pack(stream, values.rows, values.cols, detail::PixelValues<T>{values, bytes, order});
}

}  // namespace megatrain
