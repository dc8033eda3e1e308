// The part that normalises: RMSNorm or LayerNorm with its gain, and for LayerNorm its bias.
#pragma once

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
  /// The module's name, to which ".weight" and ".bias" are appended. Without a name the norm has no
  /// parameters, and its gain is the constant `norm.gain_offset`.
  std::string name{};
  /// An input that is several times as wide is normalised in pieces of this width, such as attention's heads.
  Index width = 0;
  Norm norm{};
  float scale = 1;  ///< Only an absent norm may have another scale than 1.

  [[nodiscard]] bool present() const { return width > 0; }
  /// Whether its output differs from its input.
  [[nodiscard]] bool acts() const { return present() || scale != 1; }

  [[nodiscard]] std::vector<Param> params() const {
    detail::require(!name.empty() || !present() || norm.gain_offset != 0, "a Normalization needs a name");
    detail::require(!present() || scale == 1, "'", name, "' has a gain, so it takes no scale");
    if (name.empty()) return {};
    std::vector<Param> all;
    all.push_back({.name = name + ".weight", .shape = {width}, .init = {.mean = 1 - norm.gain_offset}});
    if (has_bias()) all.push_back({.name = name + ".bias", .shape = {width}});
    return all;
  }

  template <class AnyPass, class T>
  void forward(const AnyPass& pass, Matrix<T> y, ConstMatrix<T> x) const {
    if (present()) {
      normalize(pass.stream, norm, y, x, gain(pass.weights), bias(pass.weights));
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
    const Matrix<float> gain_grad = name.empty() ? Matrix<float>{} : gain(pass.grads);
    const NormGrads<T> grads{x_grad, gain_grad, bias(pass.grads)};
    normalize_backward(pass.stream, pass.scratch, norm, grads, y_grad, x, gain(pass.weights), residual_grad);
  }

 private:
  [[nodiscard]] bool has_bias() const { return norm.kind == NormKind::layer && !name.empty(); }

  /// A norm without parameters gets a matrix of no rows, whose columns still tell the kernel the width.
  template <class U>
  [[nodiscard]] Matrix<U> gain(const Tile<U>& tile) const {
    return name.empty() ? Matrix<U>(nullptr, 0, width) : tile[tile.layout().number(name)];
  }

  template <class U>
  [[nodiscard]] Matrix<U> bias(const Tile<U>& tile) const {
    return has_bias() ? tile[tile.layout().number(name) + 1] : Matrix<U>{};
  }
};

namespace detail {

/// Sets y = norm(x) + residual.
template <class Stream, class T>
void add_normalized(const Pass<Stream, T>& pass, Matrix<T> y, const Normalization& norm, ConstMatrix<T> x,
                    ConstMatrix<T> residual) {
  if (norm.present()) norm.forward(pass, y, x);
  combine(pass.stream, y, norm.scale, norm.present() ? Matrix<const T>(y) : x, residual);
}

}  // namespace detail
}  // namespace megatrain
