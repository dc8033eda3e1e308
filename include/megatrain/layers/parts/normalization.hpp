// The part that normalises: RMSNorm or LayerNorm with its gain, and for LayerNorm its bias.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "megatrain/layers/pass.hpp"
#include "megatrain/ops/combine.hpp"
#include "megatrain/ops/norm.hpp"

namespace megatrain {

/// A norm with named parameters. One with a `width` of 0 is absent, and only multiplies by `scale`.
///
///     Normalization{"input_layernorm", 4096, {NormKind::rms, 1e-6F}}
struct Normalization {
  /// The module's name, which comes before the gain's and before "bias". Without a name the norm has no
  /// parameters, and its gain is the constant `norm.gain_offset`.
  std::string name{};
  /// An input that is several times as wide is normalised in pieces of this width, such as attention's heads.
  Index width = 0;
  Norm norm{};
  float scale = 1;                   ///< This constant multiplies the output.
  std::string gain_name = "weight";  ///< The gain's name within the module.

  [[nodiscard]] bool present() const { return width > 0; }
  /// Whether its output differs from its input.
  [[nodiscard]] bool acts() const { return present() || scale != 1; }

  [[nodiscard]] std::vector<Param> params() const {
    detail::require(!name.empty() || !present() || norm.gain_offset != 0, "a Normalization needs a name");
    if (name.empty()) return {};
    std::vector<Param> all;
    all.push_back({.name = name + '.' + gain_name, .shape = {width}, .init = {.mean = 1 - norm.gain_offset}});
    if (has_bias()) all.push_back({.name = name + ".bias", .shape = {width}});
    return all;
  }

  template <class AnyPass, class T>
  void forward(const AnyPass& pass, Matrix<T> y, ConstMatrix<T> x) const {
    if (present()) {
      normalize(pass.stream, norm, y, x, gain(pass.weights), bias(pass.weights));
      if (scale != 1) combine(pass.stream, y, scale, y);
    } else {
      combine(pass.stream, y, scale, x);
    }
  }

  /// Sets `x_grad` to the input's gradient plus `residual_grad`, and adds to the parameters' gradients.
  /// `x_grad` may share its memory with `x` or with `residual_grad`, but not with `y_grad`.
  template <class AnyPass, class T>
  void backward(const AnyPass& pass, Matrix<T> x_grad, ConstMatrix<T> y_grad, ConstMatrix<T> x,
                ConstMatrix<T> residual_grad = {}) const {
    if (!present()) {
      combine(pass.stream, x_grad, scale, y_grad, residual_grad);
      return;
    }
    const NormGrads<T> grads{x_grad, gain_grad(pass.grads), bias(pass.grads)};
    Scratch scratch = pass.scratch;
    if (scale != 1) {
      const Matrix<T> scaled_grad = scratch.matrix<T>(y_grad.rows, y_grad.cols);
      combine(pass.stream, scaled_grad, scale, y_grad);
      y_grad = scaled_grad;
    }
    normalize_backward(pass.stream, scratch, norm, grads, y_grad, x, gain(pass.weights), residual_grad);
  }

  /// A norm without parameters gets a matrix of no rows, whose columns still tell the kernel the width.
  template <class U>
  [[nodiscard]] Matrix<U> gain(const Tile<U>& tile) const {
    return name.empty() ? Matrix<U>(nullptr, 0, width) : tile[gain_number(tile.layout())];
  }

  /// The result is empty if the norm has no parameters, or if they are frozen.
  [[nodiscard]] Matrix<float> gain_grad(const Tile<float>& grads) const {
    return name.empty() ? Matrix<float>{} : gain(grads);
  }

  template <class U>
  [[nodiscard]] Matrix<U> bias(const Tile<U>& tile) const {
    return has_bias() ? tile[gain_number(tile.layout()) + 1] : Matrix<U>{};
  }

 private:
  [[nodiscard]] bool has_bias() const { return norm.kind == NormKind::layer && !name.empty(); }

  [[nodiscard]] std::size_t gain_number(const Layout& layout) const {
    return layout.number(name, '.' + gain_name);
  }
};

namespace detail {

/// Sets y = norm(x) + residual.
template <class Stream, class T>
void add_normalized(const Pass<Stream, T>& pass, Matrix<T> y, const Normalization& norm, ConstMatrix<T> x,
                    ConstMatrix<T> residual) {
  if (norm.present()) {
    norm.forward(pass, y, x);
    combine(pass.stream, y, 1, y, residual);
  } else {
    combine(pass.stream, y, norm.scale, x, residual);
  }
}

}  // namespace detail
}  // namespace megatrain
