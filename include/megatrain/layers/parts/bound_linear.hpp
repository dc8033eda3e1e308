// The matrix multiplications of a `Linear` whose weights are on the device.
//
// A `Linear` has one input and several outputs. Each output has a weight W, which may be frozen, and may have
// a LoRA adapter with the matrices A and B. With u = scale x A^T:
//
//   y = x W^T + b + u B^T
//   du = scale dy B        dx = dy W + du A        dA += du^T x        dB += dy^T u
//
// The columns of u hold all adapters side by side. An adapter's multiplications are narrow, so they cost the
// bytes that they move. They therefore go first, and the wide multiplication with W takes their result as its
// addend, which it reads while it computes.
#pragma once

#include <cstddef>
#include <optional>

#include "megatrain/core/scratch.hpp"
#include "megatrain/layers/parts/wide_products.hpp"
#include "megatrain/memory/layout.hpp"
#include "megatrain/ops/combine.hpp"

namespace megatrain::detail {

/// Parameters `first` to `last` of a tile lie end to end, and act as one matrix. Their result has `cols`
/// columns from column `col` of y, or of u.
struct JoinedParams {
  std::size_t first;
  std::size_t last;
  Index col;
  Index cols;

  /// Returns those columns of a matrix.
  template <class T>
  Matrix<T> operator()(Matrix<T> all) const {
    return all.slice_cols(col, cols);
  }
};

/// What both halves of the backward pass read.
template <Scalar T>
struct OutputGrad {
  WideFactor<T> y;    ///< dy.
  Matrix<const T> u;  ///< du. Without adapters it is empty.
};

template <class Stream, Scalar T>
class BoundLinear {
 public:
  /// The tile has `count` weights from parameter number `first`, and as many biases behind them.
  BoundLinear(Stream& stream, const Tile<const T>& weights, std::size_t first, std::size_t count,
              bool has_bias, const Fp8Memory& fp8_memory = {})
      : stream_(&stream),
        weights_(weights),
        first_(first),
        count_(count),
        has_bias_(has_bias),
        fp8_memory_(fp8_memory),
        fp8_(!fp8_memory.is_off) {
    for_each_output([&, this](const JoinedParams& output, const std::optional<Adapter>& adapter) {
      fp8_ = fp8_ && declared(output.first).projection->fp8;
      if (adapter) note_adapter(*adapter);
    });
  }

  template <class Y>
  void forward(Scratch scratch, Matrix<Y> y, Matrix<const T> x, ConstMatrix<Y> residual = {}) const {
    if (has_adapters()) adapters_forward(y, compute_u(scratch, x));
    const Matrix<const Y> addend = has_adapters() ? Matrix<const Y>(y) : residual;
    const WideFactor<T> input = wide().factor(scratch, Fp8Role::input, x, {.plain = true});
    wide_forward(scratch, y, input, addend);
    // The residual comes last. It is far larger than an adapter's result, which would vanish if it were
    // rounded together with the residual alone.
    if (has_adapters() && !residual.empty()) combine(*stream_, y, 1, y, residual);
  }

  /// Prepares the backward pass. The result lies in `scratch`.
  OutputGrad<T> output_grad(Scratch& scratch, const Tile<float>& grads, Matrix<const T> y_grad) const {
    const Orientations wanted{.plain = true, .transposed = is_trained(grads)};
    return {wide().factor(scratch, Fp8Role::output_grad, y_grad, wanted), compute_u_grad(scratch, y_grad)};
  }

  /// Sets `x_grad` to the gradient of as many inputs as it has columns, from `first_input` on.
  template <class X>
  void input_grad(Scratch scratch, Matrix<X> x_grad, const OutputGrad<T>& grad, Index first_input = 0) const {
    const auto for_these_inputs = [&](const JoinedParams& params, bool is_transposed) {
      const Matrix<const T> matrix = weights_.joined(params.first, params.last);
      return is_transposed ? transposed(matrix.slice_rows(first_input, x_grad.cols))
                           : Operand(matrix.slice_cols(first_input, x_grad.cols));
    };
    Operand sum_so_far{};  // The first multiplication sets `x_grad`, and the others add to it.
    for_each_a([&](const JoinedParams& a) {
      linear_input_grad(*stream_, x_grad, a(grad.u), for_these_inputs(a, false), sum_so_far);
      sum_so_far = x_grad;
    });
    for_each_weight([&, this](const JoinedParams& weight) {
      const WideWeight columns{for_these_inputs(weight, is_transposed()), weight.first, first_input};
      wide().input_grad(scratch, x_grad, grad.y.slice_cols(weight.col, weight.cols), columns, sum_so_far);
      sum_so_far = x_grad;
    });
  }

  /// Adds to the gradients of all parameters that are not frozen.
  void weight_grads(Scratch scratch, const Tile<float>& grads, const OutputGrad<T>& grad,
                    Matrix<const T> x) const {
    const Matrix<const T> y_grad = grad.y.values;
    // A frozen bias reserves the scratch for its gradient too, so that one expert's dry run holds for all.
    if (has_bias_) partial_column_sums(scratch, y_grad.rows, y_grad.cols);
    Scratch wide_scratch = scratch;
    const WideFactor<T> input =
        wide().factor(wide_scratch, Fp8Role::input, x, {.transposed = is_trained(grads)});
    wide_weight_grads(wide_scratch, grads, grad.y, input);
    for_each_a([&](const JoinedParams& a) {
      linear_weight_grad(*stream_, scratch, grads.joined(a.first, a.last), {}, a(grad.u), x);
    });
    const Matrix<const T> u = compute_u(scratch, x);
    for_each_b([&](const JoinedParams& output, const JoinedParams& b) {
      linear_weight_grad(*stream_, scratch, grads[b.first], {}, output(y_grad), b(u));
    });
  }

  // The remaining functions also serve a part whose kernels round x or dy themselves.

  /// Whether only fp8 products read x, and dy too unless there is a bias.
  [[nodiscard]] bool is_all_fp8() const { return fp8_ && !has_adapters(); }
  [[nodiscard]] WideProducts<Stream, T> wide() const { return {*stream_, fp8_, fp8_memory_, first_}; }

  /// Whether any W has a gradient.
  [[nodiscard]] bool is_trained(const Tile<float>& grads) const {
    bool trained = false;
    for_each_weight([&](const JoinedParams& weight) { trained = trained || !grads[weight.first].empty(); });
    return trained;
  }

  /// Sets y = x W^T + b + addend.
  template <class Y>
  void wide_forward(Scratch scratch, Matrix<Y> y, const WideFactor<T>& x, ConstMatrix<Y> addend) const {
    for_each_weight([&, this](const JoinedParams& weight) {
      wide().forward(scratch, weight(y), x, {as_operand(weights_, weight), weight.first},
                     bias(weights_, weight), addend.empty() ? addend : weight(addend));
    });
  }

  /// Adds to the gradients of W and b.
  void wide_weight_grads(Scratch scratch, const Tile<float>& grads, const WideFactor<T>& y_grad,
                         const WideFactor<T>& x) const {
    for_each_weight([&, this](const JoinedParams& weight) {
      wide().weight_grad(scratch, as_operand(grads, weight), bias(grads, weight),
                         y_grad.slice_cols(weight.col, weight.cols), x);
    });
  }

 private:
  [[nodiscard]] const Param& declared(std::size_t param) const { return weights_.layout().params()[param]; }
  [[nodiscard]] bool is_transposed() const { return declared(first_).projection->transposed; }
  [[nodiscard]] bool has_adapters() const { return u_width_ > 0; }

  /// The As are declared one after another, and neighbouring outputs may share one.
  void note_adapter(const Adapter& adapter) {
    const bool is_first = !has_adapters();
    if (is_first) {
      first_a_ = adapter.a;
      common_scale_ = adapter.scale;
    }
    if (is_first || adapter.a != last_a_) u_width_ += weights_[adapter.a].rows;
    last_a_ = adapter.a;
    if (common_scale_ != adapter.scale) common_scale_.reset();
  }

  /// Returns the weight, or its gradient, as [outputs, inputs].
  template <class U>
  [[nodiscard]] Operand as_operand(const Tile<U>& tile, const JoinedParams& weight) const {
    const Operand matrix = tile.joined(weight.first, weight.last);
    return is_transposed() ? transposed(matrix) : matrix;
  }

  template <class U>
  [[nodiscard]] Matrix<U> bias(const Tile<U>& tile, const JoinedParams& weight) const {
    return has_bias_ ? tile.joined(weight.first + count_, weight.last + count_) : Matrix<U>{};
  }

  /// Cuts parameters `first` to `last` before each one for which `joins_previous(param)` is false, and calls
  /// `use` with each piece. A parameter's extent along `output_axis` is its number of columns.
  template <class Joins, class Use>
  void for_each_joined(std::size_t first, std::size_t last, std::size_t output_axis, Joins joins_previous,
                       Use use) const {
    JoinedParams piece{.first = first, .last = first, .col = 0, .cols = 0};
    for (std::size_t param = first; param <= last; ++param) {
      piece.last = param;
      piece.cols += declared(param).shape[output_axis];
      if (param < last && joins_previous(param + 1)) continue;
      use(piece);
      piece = {.first = param + 1, .last = param + 1, .col = piece.col + piece.cols, .cols = 0};
    }
  }

  /// All weights are one matrix, unless they lie in different groups, as frozen and trained ones do.
  template <class Use>
  void for_each_weight(Use use) const {
    const Layout& layout = weights_.layout();
    const auto joins_previous = [&](std::size_t param) {
      return layout.adjoins(param) && (!has_bias_ || layout.adjoins(param + count_));
    };
    for_each_joined(first_, first_ + count_ - 1, is_transposed() ? 1 : 0, joins_previous, use);
  }

  /// Calls `use(output, adapter)` for the weight of each output alone.
  template <class Use>
  void for_each_output(Use use) const {
    const auto never = [](std::size_t /*param*/) { return false; };
    for_each_joined(
        first_, first_ + count_ - 1, is_transposed() ? 1 : 0, never,
        [&, this](const JoinedParams& output) { use(output, declared(output.first).projection->adapter); });
  }

  /// Calls `use(a)` for the As, as far as possible as one matrix. The columns of `a` are those of u.
  template <class Use>
  void for_each_a(Use use) const {
    if (!has_adapters()) return;
    const auto joins_previous = [&](std::size_t param) { return weights_.layout().adjoins(param); };
    for_each_joined(first_a_, last_a_, 0, joins_previous, use);
  }

  /// Calls `use(output, b)` for each output that has an adapter. The columns of `b` are those of u.
  template <class Use>
  void for_each_b(Use use) const {
    for_each_output([&, this](const JoinedParams& output, const std::optional<Adapter>& adapter) {
      if (!adapter) return;
      Index col = 0;
      for (std::size_t a = first_a_; a < adapter->a; ++a) col += declared(a).shape[0];
      const Index lora_rank = declared(adapter->a).shape[0];
      use(output, JoinedParams{.first = adapter->b, .last = adapter->b, .col = col, .cols = lora_rank});
    });
  }

  /// Returns a matrix with the shape of u. `multiply(sums)` computes it in fp32. Each adapter's columns are
  /// then multiplied by its scale, and rounded once.
  template <class Multiply>
  Matrix<T> scaled_like_u(Scratch& scratch, Index rows, Multiply multiply) const {
    if (!has_adapters()) return {};
    const auto result = scratch.matrix<T>(rows, u_width_);
    const auto sums = Scratch(scratch).matrix<float>(rows, u_width_);
    multiply(sums);
    if (common_scale_) {
      combine(*stream_, result, *common_scale_, sums);
    } else {
      for_each_b([&, this](const JoinedParams& output, const JoinedParams& b) {
        combine(*stream_, b(result), declared(output.first).projection->adapter->scale, b(sums));
      });
    }
    return result;
  }

  Matrix<T> compute_u(Scratch& scratch, Matrix<const T> x) const {
    return scaled_like_u(scratch, x.rows, [&, this](Matrix<float> sums) {
      for_each_a(
          [&](const JoinedParams& a) { linear(*stream_, a(sums), x, weights_.joined(a.first, a.last)); });
    });
  }

  Matrix<T> compute_u_grad(Scratch& scratch, Matrix<const T> y_grad) const {
    return scaled_like_u(scratch, y_grad.rows, [&, this](Matrix<float> sums) {
      Index columns_set = 0;
      for_each_b([&](const JoinedParams& output, const JoinedParams& b) {
        // Outputs that share an A have the same columns of du, and add up there.
        const Matrix<float> addend = b.col < columns_set ? b(sums) : Matrix<float>{};
        linear_input_grad(*stream_, b(sums), output(y_grad), weights_[b.first], addend);
        columns_set = b.col + b.cols;
      });
    });
  }

  /// Sets y = u B^T, which is zero for an output without an adapter.
  template <class Y>
  void adapters_forward(Matrix<Y> y, Matrix<const T> u) const {
    for_each_output([&](const JoinedParams& output, const std::optional<Adapter>& adapter) {
      if (!adapter) combine(*stream_, output(y), 0, Matrix<Y>{});
    });
    for_each_b([&](const JoinedParams& output, const JoinedParams& b) {
      linear(*stream_, output(y), b(u), weights_[b.first]);
    });
  }

  Stream* stream_;
  Tile<const T> weights_;
  std::size_t first_;
  std::size_t count_;
  bool has_bias_;
  Fp8Memory fp8_memory_;
  bool fp8_;  // The wide multiplications use fp8 only if all outputs ask for it.
  std::size_t first_a_ = 0;
  std::size_t last_a_ = 0;
  Index u_width_ = 0;                    // The LoRA ranks of all As together.
  std::optional<float> common_scale_{};  // If all adapters have the same scale, one kernel applies it.
};

}  // namespace megatrain::detail
