// The layer of a tower that turns patches into tokens of the text.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "megatrain/layers/layer.hpp"
#include "megatrain/layers/parts/normalization.hpp"
#include "megatrain/layers/vision/bare_linear.hpp"
#include "megatrain/ops/gelu.hpp"
#include "megatrain/ops/vision/pool.hpp"

namespace megatrain {

/// Merges the patches of a token into (`scale` * their mean - `shift`) * `gain`.
struct Pooling {
  float scale = 1;
  /// Each of these two names a constant vector. Empty means that there is none.
  std::string shift{};
  std::string gain{};
};

/// Sets one of a tower's features, and passes its input on:
///
///     feature = out(GELU(hidden(token_norm(merge(patch_norm(x))))))
///
/// `merge` lays the patches of each token side by side, or pools them. Each norm may be absent, and so may
/// `hidden` with its GELU, which has the exact form. For four patches of 768 in a token of 576:
///
///     Projector{.width = 768, .out = Linear{4 * 768, {{"proj", 576}}}}
///
/// It costs far less than a block, so it saves nothing for its backward pass.
struct Projector {
  Index width = 0;    ///< The width of a patch's hidden state.
  Index feature = 0;  ///< See `TowerShape::features`.
  Normalization patch_norm{};
  std::optional<Pooling> pooling{};
  Normalization token_norm{};
  std::optional<Linear> hidden{};
  AnyLinear out{};

  [[nodiscard]] std::vector<Param> params() const {
    detail::require(!hidden || hidden->width() == detail::inputs_of(out),
                    "a projector's last projection has ", detail::inputs_of(out),
                    " inputs, which do not fit the one before it");
    std::vector<Param> all = params_of(patch_norm, token_norm);
    const auto append = [&](const auto& part) {
      for (const Param& param : part.params()) all.push_back(param);
    };
    if (hidden) append(*hidden);
    std::visit(append, out);
    const auto append_constant = [&, this](const std::string& name, Init init) {
      if (name.empty()) return;
      all.push_back(
          {.name = name, .shape = {width}, .init = init, .group = {.frozen = true}, .is_constant = true});
    };
    if (pooling) {
      append_constant(pooling->shift, Init::zeros());
      append_constant(pooling->gain, Init::ones());
    }
    return all;
  }

  template <class Stream, class T>
  void forward(ForwardPass<Stream, T>& pass) const {
    const Steps<T> steps = run_steps(pass);
    const Matrix<T> result = pass.images.feature(feature);
    std::visit([&](const auto& part) { part.forward(pass, result, steps.out_input); }, out);
    combine(pass.stream, pass.output, 1, pass.input);
  }

  template <class Stream, class T>
  void backward(BackwardPass<Stream, T>& pass) const {
    const Steps<T> steps = run_steps(pass);

    // 1. The gradient goes back through the projections.
    Matrix<T> grad = like(pass, steps.out_input);
    const auto through = [&](const auto& part, Matrix<T> x_grad, Matrix<const T> y_grad, Matrix<const T> x) {
      BackwardPass<Stream, T> inner = pass;  // The scratch that this copy takes is free again on return.
      const auto halves = part.backward(inner, y_grad);
      halves.to_weights(x);
      halves.to_input(x_grad);
    };
    std::visit(
        [&, this](const auto& part) { through(part, grad, pass.images.feature(feature), steps.out_input); },
        out);
    if (hidden) {
      exact_gelu_backward(pass.stream, steps.expanded, grad);  // `expanded` now has its own gradient.
      grad = like(pass, steps.normalized);
      through(*hidden, grad, steps.expanded, steps.normalized);
    }

    // 2. It goes back from the tokens to their patches.
    if (token_norm.acts()) {
      const Matrix<T> merged_grad = like(pass, steps.merged);
      token_norm.backward(pass, merged_grad, grad, steps.merged);
      grad = merged_grad;
    }
    const Matrix<T> patches_grad =
        pooling ? pass.temporary(width) : Matrix<T>(grad.data, pass.input.rows, width);
    if (pooling) pool_patches_backward(pass.stream, patches_grad, grad, pool_factors(pass.weights, *pooling));

    // 3. It joins the gradient of the input that was passed on.
    patch_norm.backward(pass, pass.input_grad, patches_grad, pass.input, pass.output_grad);
  }

 private:
  /// The results of the steps before `out`. Each has a row for each token.
  template <class T>
  struct Steps {
    Matrix<const T> merged{};
    Matrix<const T> normalized{};
    Matrix<T> expanded{};  ///< It is empty without `hidden`.
    Matrix<const T> out_input{};
  };

  template <class Stream, class T>
  static Matrix<T> like(Pass<Stream, T>& pass, ConstMatrix<T> other) {
    return pass.scratch.template matrix<T>(other.rows, other.cols);
  }

  template <class Stream, class T>
  static Matrix<const T> normalized(Pass<Stream, T>& pass, const Normalization& norm, ConstMatrix<T> x) {
    if (!norm.acts()) return x;
    const Matrix<T> y = like(pass, x);
    norm.forward(pass, y, x);
    return y;
  }

  template <class T>
  static PoolFactors<T> pool_factors(const Tile<const T>& weights, const Pooling& settings) {
    const auto named = [&](const std::string& name) {
      return name.empty() ? Matrix<const T>{} : weights[weights.layout().number(name, "")];
    };
    return {.scale = settings.scale, .shift = named(settings.shift), .gain = named(settings.gain)};
  }

  template <class Stream, class T>
  Matrix<const T> merge(Pass<Stream, T>& pass, ConstMatrix<T> patches) const {
    const Index tokens = pass.images.tokens;
    const Index inputs = hidden ? hidden->inputs : detail::inputs_of(out);
    detail::require(tokens > 0 && patches.rows % tokens == 0 && patches.cols == width &&
                        patches.stride == width && inputs == (pooling ? 1 : patches.rows / tokens) * width,
                    "a projector with ", inputs, " inputs cannot make ", tokens, " tokens of ", patches.rows,
                    " patches of width ", patches.cols);
    if (!pooling) return {patches.data, tokens, inputs};  // A token's patches are consecutive rows.
    const auto pooled = pass.scratch.template matrix<T>(tokens, width);
    pool_patches(pass.stream, pooled, patches, pool_factors(pass.weights, *pooling));
    return pooled;
  }

  template <class Stream, class T>
  Steps<T> run_steps(Pass<Stream, T>& pass) const {
    Steps<T> steps{.merged = merge(pass, normalized(pass, patch_norm, pass.input))};
    steps.normalized = normalized(pass, token_norm, steps.merged);
    steps.out_input = steps.normalized;
    if (!hidden) return steps;
    steps.expanded = pass.scratch.template matrix<T>(steps.merged.rows, hidden->width());
    hidden->forward(pass, steps.expanded, steps.normalized);
    const Matrix<T> activated = like(pass, steps.expanded);
    exact_gelu(pass.stream, activated, steps.expanded);
    steps.out_input = activated;
    return steps;
  }
};

static_assert(Layer<Projector>);

}  // namespace megatrain
