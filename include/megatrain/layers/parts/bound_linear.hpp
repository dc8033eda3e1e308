// The products of a `Linear`: matrices side by side that have one input, each perhaps frozen, and each
// perhaps with an adapter. With u = scale x A^T:
//
//   y = x W^T + b + u B^T
//   du = scale dy B        dx = dy W + du A        dA += du^T x        dB += dy^T u
//
// An adapter's products are narrow, so they cost the bytes that they move. They go first, and the wide
// product takes their result as its addend, which it reads while it computes.
#pragma once

#include <cstddef>
#include <optional>
#include <utility>

#include "megatrain/core/scratch.hpp"
#include "megatrain/layers/parts/wide_products.hpp"
#include "megatrain/memory/layout.hpp"
#include "megatrain/ops/combine.hpp"

namespace megatrain::detail {

/// Parameters `first` to `last` of a tile, which act as one matrix on `cols` columns from `col`.
struct ParamRun {
  std::size_t first, last;
  Index col, cols;

  template <class T>
  Matrix<T> operator()(Matrix<T> all) const {
    return all.slice_cols(col, cols);
  }
};

/// The gradient of y, in the forms that the two halves of the backward pass read.
template <Scalar T>
struct OutputGrad {
  WideGrad<T> y;
  Matrix<const T> u;  // du. Without adapters it is empty.
};

template <class Stream, Scalar T>
class BoundLinear {
 public:
  /// `count` weights from parameter number `first`, and as many biases behind them if `has_bias`.
  BoundLinear(Stream& stream, const Tile<const T>& weights, std::size_t first, std::size_t count,
              bool has_bias)
      : stream_(&stream), weights_(weights), first_(first), count_(count), has_bias_(has_bias) {
    for_each_output([&](const ParamRun& output, const std::optional<Adapter>& adapter) {
      fp8_ = fp8_ && declared(output.first).projection->fp8;
      if (!adapter) return;
      if (ranks_ == 0) {
        as_.first = adapter->a;
        common_scale_ = adapter->scale;
      }
      if (ranks_ == 0 || adapter->a != as_.last) ranks_ += weights_[adapter->a].rows;
      as_.last = adapter->a;
      if (common_scale_ != adapter->scale) common_scale_.reset();
    });
  }

  template <class Y>
  void forward(Scratch scratch, Matrix<Y> y, Matrix<const T> x, ConstMatrix<Y> residual = {}) const {
    if (ranks_ > 0) adapters_forward(y, reduced(scratch, x));
    const Matrix<const Y> addend = ranks_ > 0 ? Matrix<const Y>(y) : residual;
    for_each_matrix([&](const ParamRun& run) {
      wide().forward(scratch, run(y), x, oriented(weights_, run), bias(weights_, run),
                     addend.empty() ? addend : run(addend));
    });
    // Last: rounded into a residual that is far larger, a small adapter's result would vanish.
    if (ranks_ > 0 && !residual.empty()) combine(*stream_, y, 1, y, residual);
  }

  /// The result stays in `scratch`.
  OutputGrad<T> output_grad(Scratch& scratch, const Tile<float>& grads, Matrix<const T> y_grad) const {
    bool trained = false;
    for_each_matrix([&](const ParamRun& run) { trained = trained || !grads[run.first].empty(); });
    return {wide().prepare(scratch, y_grad, trained), reduced_grad(scratch, y_grad)};
  }

  /// Sets the gradient of the inputs from `first_input` on, as many as `x_grad` has columns.
  template <class X>
  void input_grad(Scratch scratch, Matrix<X> x_grad, const OutputGrad<T>& grad, Index first_input = 0) const {
    const auto inputs = [&](const ParamRun& run, bool is_transposed) {
      const Matrix<const T> matrix = weights_.joined(run.first, run.last);
      return is_transposed ? transposed(matrix.slice_rows(first_input, x_grad.cols))
                           : Operand(matrix.slice_cols(first_input, x_grad.cols));
    };
    Operand sum{};
    for_each_a([&](const ParamRun& a) {
      linear_input_grad(*stream_, x_grad, a(grad.u), inputs(a, false), std::exchange(sum, x_grad));
    });
    for_each_matrix([&](const ParamRun& run) {
      wide().input_grad(scratch, x_grad, grad.y.slice_cols(run.col, run.cols), inputs(run, flipped()),
                        std::exchange(sum, x_grad));
    });
  }

  /// Adds to the gradients of all that is not frozen.
  void weight_grads(Scratch scratch, const Tile<float>& grads, const OutputGrad<T>& grad,
                    Matrix<const T> x) const {
    const Matrix<const T> y_grad = grad.y.values;
    // Also if the bias is frozen, so that the dry run of one expert holds for all.
    if (has_bias_) partial_column_sums(scratch, y_grad.rows, y_grad.cols);
    for_each_matrix([&](const ParamRun& run) {
      wide().weight_grad(scratch, oriented(grads, run), bias(grads, run),
                         grad.y.slice_cols(run.col, run.cols), x);
    });
    for_each_a([&](const ParamRun& a) {
      linear_weight_grad(*stream_, scratch, grads.joined(a.first, a.last), {}, a(grad.u), x);
    });
    const Matrix<const T> u = reduced(scratch, x);
    for_each_adapter([&](const ParamRun& output, const ParamRun& b) {
      linear_weight_grad(*stream_, scratch, grads[b.first], {}, output(y_grad), b(u));
    });
  }

 private:
  [[nodiscard]] WideProducts<Stream, T> wide() const { return {*stream_, fp8_}; }
  [[nodiscard]] const Param& declared(std::size_t param) const { return weights_.layout().params()[param]; }
  [[nodiscard]] bool flipped() const { return declared(first_).projection->transposed; }

  template <class U>
  [[nodiscard]] Operand oriented(const Tile<U>& tile, const ParamRun& run) const {
    const Operand matrix = tile.joined(run.first, run.last);
    return flipped() ? transposed(matrix) : matrix;
  }

  template <class U>
  [[nodiscard]] Matrix<U> bias(const Tile<U>& tile, const ParamRun& run) const {
    return has_bias_ ? tile.joined(run.first + count_, run.last + count_) : Matrix<U>{};
  }

  /// Cuts parameters `first` to `last` wherever `continues(param)` is false.
  template <class Continues, class F>
  void for_each_run(std::size_t first, std::size_t last, std::size_t axis, Continues continues, F f) const {
    ParamRun run{first, first, 0, 0};
    for (; run.last <= last; ++run.last) {
      run.cols += declared(run.last).shape[axis];
      if (run.last < last && continues(run.last + 1)) continue;
      f(run);
      run = {run.last + 1, run.last, run.col + run.cols, 0};
    }
  }

  /// All weights are one product, unless some of them are frozen and others not.
  template <class F>
  void for_each_matrix(F f) const {
    const Layout& layout = weights_.layout();
    const auto continues = [&](std::size_t i) {
      return layout.adjoins(i) && (!has_bias_ || layout.adjoins(i + count_));
    };
    for_each_run(first_, first_ + count_ - 1, flipped() ? 1 : 0, continues, f);
  }

  template <class F>
  void for_each_output(F f) const {
    for_each_run(
        first_, first_ + count_ - 1, flipped() ? 1 : 0, [](std::size_t) { return false; },
        [&](const ParamRun& output) { f(output, declared(output.first).projection->adapter); });
  }

  /// Their columns are those of u.
  template <class F>
  void for_each_a(F f) const {
    if (ranks_ > 0)
      for_each_run(as_.first, as_.last, 0, [&](std::size_t i) { return weights_.layout().adjoins(i); }, f);
  }

  /// Calls `f(output, b)`. The columns of `b` are those of u.
  template <class F>
  void for_each_adapter(F f) const {
    for_each_output([&](const ParamRun& output, const std::optional<Adapter>& adapter) {
      if (!adapter) return;
      Index col = 0;
      for (std::size_t earlier = as_.first; earlier < adapter->a; ++earlier)
        col += declared(earlier).shape[0];
      f(output, ParamRun{adapter->b, adapter->b, col, declared(adapter->a).shape[0]});
    });
  }

  /// What `multiply` sums in fp32, with each adapter's columns times its scale, rounded once.
  template <class Multiply>
  Matrix<T> scaled(Scratch& scratch, Index rows, Multiply multiply) const {
    if (ranks_ == 0) return {};
    const auto result = scratch.matrix<T>(rows, ranks_);
    const auto sums = Scratch(scratch).matrix<float>(rows, ranks_);
    multiply(sums);
    if (common_scale_) {
      combine(*stream_, result, *common_scale_, sums);
    } else {
      for_each_adapter([&](const ParamRun& output, const ParamRun& b) {
        combine(*stream_, b(result), declared(output.first).projection->adapter->scale, b(sums));
      });
    }
    return result;
  }

  /// Gives du.
  Matrix<T> reduced_grad(Scratch& scratch, Matrix<const T> y_grad) const {
    return scaled(scratch, y_grad.rows, [&](Matrix<float> sums) {
      Index done = 0;  // Outputs that share an A add up.
      for_each_adapter([&](const ParamRun& output, const ParamRun& b) {
        linear_input_grad(*stream_, b(sums), output(y_grad), weights_[b.first],
                          b.col < done ? b(sums) : Matrix<float>{});
        done = b.col + b.cols;
      });
    });
  }

  /// Gives u.
  Matrix<T> reduced(Scratch& scratch, Matrix<const T> x) const {
    return scaled(scratch, x.rows, [&](Matrix<float> sums) {
      for_each_a([&](const ParamRun& a) { linear(*stream_, a(sums), x, weights_.joined(a.first, a.last)); });
    });
  }

  template <class Y>
  void adapters_forward(Matrix<Y> y, Matrix<const T> u) const {
    for_each_output([&](const ParamRun& output, const std::optional<Adapter>& adapter) {
      if (!adapter) combine(*stream_, output(y), 0, Matrix<Y>{});
    });
    for_each_adapter([&](const ParamRun& output, const ParamRun& b) {
      linear(*stream_, output(y), b(u), weights_[b.first]);
    });
  }

  Stream* stream_;
  Tile<const T> weights_;
  std::size_t first_, count_;
  bool has_bias_;
  bool fp8_ = true;  // If all outputs agree.
  ParamRun as_{};
  Index ranks_ = 0;                      // Of all adapters together.
  std::optional<float> common_scale_{};  // If all adapters have the same, one kernel applies it.
};

}  // namespace megatrain::detail
