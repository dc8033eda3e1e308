// Finds the tensors of a `Linear` that every expert has, as batches of matrices at equal distances.
//
// The experts declare the same tensors, one expert after another. A tuning gives adapters of one rank to all
// of them or to none, but it may freeze or encode any tensor alone. Experts whose tensors fall into the same
// groups lie at equal distances. So a segment divides into runs of such experts, and usually it is one run.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "megatrain/core/gemm.hpp"
#include "megatrain/memory/layout.hpp"

namespace megatrain::detail {

/// The experts from `first` up to `end`, which lie in one segment at equal distances.
struct ExpertRun {
  Index first;
  Index end;
};

/// One tensor of each expert in a run, as a batch. Matrices are read as [outputs, inputs].
struct TensorBatch {
  Operand values{};  ///< It is empty if the tensor is absent.
  Operand grads{};   ///< It is empty if the tensor is frozen, and in a forward pass.
};

/// Neighbouring outputs of a `Linear` whose tensors lie end to end, and so act as one output.
struct JoinedOutputs {
  Index col = 0;  ///< Their first column in y.
  TensorBatch weight{};
  TensorBatch bias{};
  TensorBatch a{};
  TensorBatch b{};
  float scale = 1;
  Index u_col = 0;        ///< The first column of their adapter in u, which has all As' results side by side.
  bool shares_a = false;  ///< The outputs before them have the same A.

  [[nodiscard]] bool has_adapter() const { return !a.values.empty(); }

  /// Returns their columns of y, or of its gradient.
  template <class T>
  [[nodiscard]] Matrix<T> of_y(Matrix<T> y) const {
    return y.slice_cols(col, weight.values.height());
  }

  /// Returns their columns of u, or of its gradient.
  template <class T>
  [[nodiscard]] Matrix<T> of_u(Matrix<T> u) const {
    return u.slice_cols(u_col, a.values.rows);
  }
};

/// The numbers of one `Linear`'s tensors in all experts. The layout must outlive it.
class ExpertTensors {
 public:
  /// In expert 0, the `Linear` has `outputs` weights from parameter number `first`, and as many biases behind
  /// them. Each of the `experts` declares `period` parameters.
  ExpertTensors(const Layout& layout, std::size_t first, std::size_t outputs, std::size_t period,
                Index experts)
      : layout_(&layout), experts_(experts), transposed_(layout.params()[first].projection->transposed) {
    for (std::size_t weight = first; weight < first + outputs; ++weight) {
      Output output{.weight = Series{weight, period}};
      if (layout.params()[weight + outputs].size() > 0) output.bias = Series{weight + outputs, period};
      if (const auto& adapter = layout.params()[weight].projection->adapter) {
        const Adapter next = experts > 1 ? *layout.params()[weight + period].projection->adapter : *adapter;
        output.a = Series{adapter->a, next.a - adapter->a};
        output.b = Series{adapter->b, next.b - adapter->b};
        output.scale = adapter->scale;
        output.shares_a = !outputs_.empty() && outputs_.back().a == output.a;
        output.u_col = output.shares_a ? outputs_.back().u_col : u_width_;
        u_width_ = output.u_col + layout.params()[adapter->a].shape[0];
      }
      outputs_.push_back(output);
    }
  }

  /// Returns the LoRA ranks of all As together.
  [[nodiscard]] Index u_width() const { return u_width_; }

  /// Returns whether any expert trains a weight or an A, whose gradient needs the `Linear`'s input.
  [[nodiscard]] bool grads_read_input() const {
    for (Index expert = 0; expert < experts_; ++expert) {
      const auto is_trained = [&, this](const std::optional<Series>& series) {
        return series && !layout_->params()[series->of(expert)].group.frozen;
      };
      for (const Output& output : outputs_) {
        if (is_trained(output.weight) || is_trained(output.a)) return true;
      }
    }
    return false;
  }

  /// Returns the first expert before `end` that has some tensor in another group than expert `first` has, or
  /// else `end`.
  [[nodiscard]] Index end_of_run(Index first, Index end) const {
    for (const Output& output : outputs_) {
      for (const auto* series : {&output.weight, &output.bias, &output.a, &output.b}) {
        if (*series) end = end_of_group(**series, first, end);
      }
    }
    return end;
  }

  /// Returns the outputs of a run, as few as can be. The tiles are those of the run's segment, and `grads` is
  /// empty in a forward pass.
  template <class T>
  [[nodiscard]] std::vector<JoinedOutputs> bind(ExpertRun run, const Tile<const T>& weights,
                                                const Tile<float>& grads) const {
    const auto batch = [&, this](const std::optional<Series>& series) {
      if (!series) return TensorBatch{};
      const std::size_t param = series->of(run.first);
      const bool is_alone = run.end == run.first + 1;
      const Index distance = is_alone ? 0 : layout_->offset(param + series->step) - layout_->offset(param);
      return TensorBatch{batched(weights[param], distance),
                         grads.empty() ? Operand{} : batched(grads[param], distance)};
    };
    std::vector<JoinedOutputs> all;
    const Output* previous = nullptr;
    for (const Output& output : outputs_) {
      const JoinedOutputs next{.weight = batch(output.weight),
                               .bias = batch(output.bias),
                               .a = batch(output.a),
                               .b = batch(output.b),
                               .scale = output.scale,
                               .u_col = output.u_col,
                               .shares_a = output.shares_a};
      append(all, next, previous != nullptr && can_join(*previous, output, run.first));
      previous = &output;
    }
    return all;
  }

 private:
  /// The numbers that one tensor has in all experts.
  struct Series {
    std::size_t first;
    std::size_t step;

    bool operator==(const Series&) const = default;
    [[nodiscard]] std::size_t of(Index expert) const {
      return first + static_cast<std::size_t>(expert) * step;
    }
  };

  struct Output {
    std::optional<Series> weight{};
    std::optional<Series> bias{};
    std::optional<Series> a{};
    std::optional<Series> b{};
    float scale = 1;
    Index u_col = 0;
    bool shares_a = false;
  };

  [[nodiscard]] Index end_of_group(const Series& series, Index first, Index end) const {
    const std::size_t group = layout_->group_of(series.of(first));
    Index expert = first + 1;
    while (expert < end && layout_->group_of(series.of(expert)) == group) ++expert;
    return expert;
  }

  [[nodiscard]] bool can_join(const Output& left, const Output& right, Index expert) const {
    const auto adjoin = [&, this](const std::optional<Series>& lower, const std::optional<Series>& upper) {
      if (!lower || !upper) return !lower && !upper;
      const std::size_t first = lower->of(expert);
      const std::size_t second = upper->of(expert);
      return layout_->group_of(first) == layout_->group_of(second) &&
             layout_->offset(first) + layout_->params()[first].size() == layout_->offset(second);
    };
    return !transposed_ && left.a == right.a && adjoin(left.weight, right.weight) &&
           adjoin(left.bias, right.bias) && adjoin(left.b, right.b);
  }

  /// Appends one output, or joins it to the last ones. Its weight is still as it is stored.
  void append(std::vector<JoinedOutputs>& all, JoinedOutputs next, bool joins) const {
    if (joins) {
      JoinedOutputs& last = all.back();
      for (const auto member : {&TensorBatch::values, &TensorBatch::grads}) {
        (last.weight.*member).rows += (next.weight.*member).rows;
        (last.b.*member).rows += (next.b.*member).rows;
        (last.bias.*member).cols += (next.bias.*member).cols;
        (last.bias.*member).stride = (last.bias.*member).cols;
      }
      return;
    }
    if (transposed_) next.weight = {transposed(next.weight.values), transposed(next.weight.grads)};
    if (!all.empty()) next.col = all.back().col + all.back().weight.values.height();
    all.push_back(next);
  }

  const Layout* layout_;
  Index experts_;
  bool transposed_;
  std::vector<Output> outputs_;
  Index u_width_ = 0;
};

}  // namespace megatrain::detail
