// The first layer of a tower.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "megatrain/layers/layer.hpp"
#include "megatrain/layers/vision/bare_linear.hpp"
#include "megatrain/ops/vision/patch_positions.hpp"
#include "megatrain/ops/vision/pixels.hpp"

namespace megatrain {

/// Turns the pixels of each patch into its hidden state. It ignores its input, and sets no gradient for it:
///
///     y = projection((pixels - 127.5) / 127.5) + the position table's vector for the patch's place
///
/// For patches of 16 x 16 pixels, a width of 768, and a table of 32 x 32 places:
///
///     PatchEmbedding{.projection = Linear{16 * 16 * 3, {{"proj", 768}}}, .positions = {.side = 32}}
struct PatchEmbedding {
  PixelOrder order{};
  AnyLinear projection{};
  PositionGrid positions{};
  std::string position_table = "position_embedding.weight";
  Init position_init = Init::normal(0.02F);

  [[nodiscard]] std::vector<Param> params() const {
    detail::require(order.frames == 1 || (order.frames > 1 && order.colour_by_colour),
                    "a patch embedding takes one frame, or several colour by colour, but not ", order.frames);
    detail::require(positions.side > 0, "'", position_table, "' cannot have a side of ", positions.side);
    std::vector<Param> all = std::visit([](const auto& part) { return part.params(); }, projection);
    const Index width = detail::outputs_of(projection);
    Param table{
        .name = position_table, .shape = {positions.side * positions.side, width}, .init = position_init};
    if (positions.lookup == PositionLookup::two_axes) table.shape = {2, positions.side, width};
    all.push_back(table);
    return all;
  }

  template <class Stream, class T>
  void forward(ForwardPass<Stream, T>& pass) const {
    const Matrix<T> values = values_of_pixels(pass);
    const Matrix<T> of_places = pass.temporary(pass.output.cols);
    patch_positions(pass.stream, of_places, table_in(pass.weights), positions, pass.images.places);
    std::visit([&](const auto& part) { part.forward(pass, pass.output, values, of_places); }, projection);
  }

  template <class Stream, class T>
  void backward(BackwardPass<Stream, T>& pass) const {
    patch_positions_backward(pass.stream, pass.scratch, table_in(pass.grads), pass.output_grad, positions,
                             pass.images.places);
    const Matrix<T> values = values_of_pixels(pass);
    std::visit([&](const auto& part) { part.backward(pass, pass.output_grad).to_weights(values); },
               projection);
  }

 private:
  template <class U>
  [[nodiscard]] Matrix<U> table_in(const Tile<U>& tile) const {
    return tile[tile.layout().number(position_table, "")];
  }

  template <class Stream, class T>
  Matrix<T> values_of_pixels(Pass<Stream, T>& pass) const {
    const auto& pixels = pass.images.pixels;
    const Index inputs = detail::inputs_of(projection);
    detail::require(pixels.rows == pass.input.rows && pixels.cols * order.frames == inputs,
                    "a patch embedding with ", inputs, " inputs cannot take ", pixels.rows, " patches of ",
                    pixels.cols, " bytes for ", pass.input.rows, " rows");
    const Matrix<T> values = pass.temporary(inputs);
    pixel_values(pass.stream, values, pixels, order);
    return values;
  }
};

static_assert(Layer<PatchEmbedding>);

}  // namespace megatrain
