// The part that normalises: a norm with its gain, and for LayerNorm its bias.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "megatrain/layers/pass.hpp"
#include "megatrain/ops/combine.hpp"
#include "megatrain/ops/norm.hpp"

namespace megatrain {

/// With a width of 0 it is absent, and passes its input on.
struct Normalization {
  std::string name{};  ///< Of the module. With none, it declares not even absent parameters.
  Index width = 0;     ///< An input that is several times as wide is normalised in stretches: heads, say.
  Norm norm{};

  [[nodiscard]] bool present() const { return width > 0; }

  [[nodiscard]] std::vector<Param> params() const {
    detail::require(!name.empty() || !present(), "a Normalization needs a name");
    std::vector<Param> all;
    if (!name.empty()) all.push_back({name + ".weight", {width}, {.mean = 1 - norm.gain_offset}});
    if (!name.empty() && norm.kind == NormKind::layer) all.push_back({name + ".bias", {width}});
    return all;
  }

  template <class AnyPass, class T>
  void forward(const AnyPass& pass, Matrix<T> y, ConstMatrix<T> x) const {
    if (!present()) return combine(pass.stream, y, 1, x);
    const std::size_t gain = pass.weights.layout().number(name);
    normalize(pass.stream, norm, y, x, pass.weights[gain], bias(pass.weights, gain));
  }

  /// Sets `x_grad`, which may be `residual_grad` but not `y_grad`. That of the branch round the norm is
  /// added.
  template <class AnyPass, class T>
  void backward(const AnyPass& pass, Matrix<T> x_grad, ConstMatrix<T> y_grad, ConstMatrix<T> x,
                ConstMatrix<T> residual_grad = {}) const {
    if (!present()) return combine(pass.stream, x_grad, 1, y_grad, residual_grad);
    const std::size_t gain = pass.weights.layout().number(name);
    normalize_backward(pass.stream, pass.scratch, norm,
                       NormGrads<T>{x_grad, pass.grads[gain], bias(pass.grads, gain)}, y_grad, x,
                       pass.weights[gain], residual_grad);
  }

 private:
  template <class U>
  [[nodiscard]] Matrix<U> bias(const Tile<U>& tile, std::size_t gain) const {
    return norm.kind == NormKind::layer ? tile[gain + 1] : Matrix<U>{};
  }
};

}  // namespace megatrain
