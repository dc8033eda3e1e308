// The images of one micro-batch on the device, and how the tower's features pass between them and the text.
#pragma once

#include <cstddef>
#include <cstdint>

#include "megatrain/core/attention.hpp"
#include "megatrain/core/pass_images.hpp"
#include "megatrain/ops/select_rows.hpp"

namespace megatrain::detail {

/// `ImageFeed` makes these views. They are all empty if the micro-batch has no images.
struct StagedImages {
  Sequences patches{};  // They are one row, in which each image is a sample.
  Matrix<const std::uint8_t> pixels{};
  Matrix<const Token> places{};
  /// For each token that the tower makes, its row in the micro-batch. Those of the filler have -1.
  DeviceView<const Token> text_rows{};
  DeviceView<std::byte> features{};
  Index feature_count = 0;
  Index feature_width = 0;

  [[nodiscard]] bool empty() const { return text_rows.empty(); }

  /// What a layer of the tower is given.
  template <Scalar T>
  [[nodiscard]] PassImages<T> for_pass() const {
    return {.pixels = pixels,
            .places = places,
            .features = {features.as<T>().data, feature_count * text_rows.size, feature_width},
            .tokens = text_rows.size};
  }
};

/// Queues the entry of one feature into the micro-batch's hidden states: see `TowerShape::features`.
template <class Stream, Scalar T>
void insert_feature(Stream& stream, Matrix<T> hidden, const StagedImages& images, Index number) {
  if (images.empty()) return;
  const Matrix<T> feature = images.for_pass<T>().feature(number);
  if (number == 0) {
    scatter_rows(stream, hidden, feature, images.text_rows);
  } else {
    add_to_rows(stream, hidden, feature, images.text_rows);
  }
}

/// The backward pass of `insert_feature`. The feature's gradient takes the feature's place.
template <class Stream, Scalar T>
void take_feature_grad(Stream& stream, Matrix<T> hidden_grad, const StagedImages& images, Index number) {
  if (!images.empty())
    gather_rows(stream, images.for_pass<T>().feature(number), hidden_grad, images.text_rows);
}

}  // namespace megatrain::detail
