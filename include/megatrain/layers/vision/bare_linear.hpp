// The product with a weight that is not a linear layer's, such as a convolution's.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "megatrain/layers/parts/linear.hpp"

namespace megatrain {

/// y = x W^T + b, as in a `Linear`. But the weight has any name and shape, and takes no adapter. A
/// convolution whose windows do not overlap is such a product:
///
///     BareLinear{.weight = "proj.weight", .shape = {768, 3, 16, 16}, .bias = "proj.bias"}
struct BareLinear {
  std::string weight{};
  std::vector<Index> shape{};  ///< The first extent counts the outputs, and all others together the inputs.
  std::string bias{};          ///< Empty means that there is none.
  Init init = Init::normal(0.02F);
  bool transposed = false;  ///< The first extent counts the inputs instead.

  /// The number of outputs.
  [[nodiscard]] Index width() const { return transposed ? shape.at(1) : shape.at(0); }

  [[nodiscard]] std::vector<Param> params() const {
    std::vector<Param> all{{.name = weight, .shape = shape, .init = init}};
    detail::require((transposed ? shape.size() == 2 : shape.size() >= 2) && all[0].size() > 0, "'", weight,
                    "' needs a shape with inputs and outputs");
    if (!bias.empty()) all.push_back({.name = bias, .shape = {width()}});
    return all;
  }

  /// Sets y, and adds `residual` if one is given.
  template <class Stream, class T>
  void forward(const Pass<Stream, T>& pass, Matrix<T> y, ConstMatrix<T> x,
               ConstMatrix<T> residual = {}) const {
    linear(pass.stream, y, x, weight_in(pass.weights), bias_in(pass.weights), residual);
  }

  /// The backward pass in two halves, as a `LinearBackward` has it.
  template <class Stream, class T>
  struct Backward {
    const BareLinear& part;
    const BackwardPass<Stream, T>& pass;
    Matrix<const T> y_grad;

    void to_input(Matrix<T> x_grad) const {
      linear_input_grad(pass.stream, x_grad, y_grad, part.weight_in(pass.weights));
    }
    void to_weights(Matrix<const T> x) const {
      linear_weight_grad(pass.stream, pass.scratch, part.weight_in(pass.grads), part.bias_in(pass.grads),
                         y_grad, x);
    }
  };

  template <class Stream, class T>
  [[nodiscard]] Backward<Stream, T> backward(const BackwardPass<Stream, T>& pass,
                                             ConstMatrix<T> y_grad) const {
    return {*this, pass, y_grad};
  }

 private:
  /// Returns the weight, or its gradient, as [outputs, inputs].
  template <class U>
  [[nodiscard]] Operand weight_in(const Tile<U>& tile) const {
    const Matrix<U> stored = tile[tile.layout().number(weight, "")];
    if (stored.empty()) return {};
    const Operand matrix = Matrix<U>(stored.data, shape.front(), stored.rows * stored.cols / shape.front());
    return transposed ? megatrain::transposed(matrix) : matrix;
  }

  template <class U>
  [[nodiscard]] Matrix<U> bias_in(const Tile<U>& tile) const {
    return bias.empty() ? Matrix<U>{} : tile[tile.layout().number(bias, "")];
  }
};

using AnyLinear = std::variant<Linear, BareLinear>;

namespace detail {

inline Index outputs_of(const AnyLinear& linear) {
  return std::visit([](const auto& part) { return part.width(); }, linear);
}

inline Index inputs_of(const AnyLinear& linear) {
  if (const auto* plain = std::get_if<Linear>(&linear)) return plain->inputs;
  return std::get<BareLinear>(linear).params().front().size() / outputs_of(linear);
}

}  // namespace detail
}  // namespace megatrain
