// The routed experts of a mixture, without their router. ops/dispatch.hpp sorts the tokens' choices into
// rows, and expert_linear.hpp multiplies those by the experts' weights.
//
// The backward pass does not recompute an expert's output o = down(a) + bias, although the router needs
// w dL/dw for each choice, which is the dot product of o with its gradient do = w dy. That equals
//
//   a . da  +  bias . do
//
// where a is the activation's output, and the activation's backward kernel has both a and da at hand.
#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstddef>
#include <limits>
#include <string>
#include <vector>

#include "megatrain/layers/parts/expert_linear.hpp"
#include "megatrain/layers/parts/mlp.hpp"
#include "megatrain/ops/dispatch.hpp"
#include "megatrain/ops/routing.hpp"

namespace megatrain {

/// Gives each token the weighted sum of the experts that a `Router` has chosen for it:
///
///     y = sum over the chosen experts e of w[e] * expert[e](x)
///
/// x is any matrix with a row for each token. The experts lie in the tile's segments from 1 on, so a layer
/// can have one such part. `finish` and `backward` each go through those segments once, and queue a few
/// grouped multiplications for each, so the host neither waits for the router nor spends time on single
/// experts.
///
///     const auto state = routed.start(pass, router.route(pass, task, x));
///     routed.finish(pass, state, y, x, residual);
struct RoutedExperts {
  Index count = 0;
  /// The tensors of expert 3 are named by this prefix, then "3.", and then their names in `expert`.
  std::string prefix = "experts.";
  Mlp expert{};  ///< The shape that all experts have. Its output is as wide as its input.
  /// It comes before "gate_up_proj" and "down_proj", the tensors in which transformers holds all experts. The
  /// first is called "up_proj" if the activation has no gate.
  std::string fused_prefix = "experts.";
  /// The most parameters in one segment. A larger expert gets a segment to itself.
  Index segment_parameters = Index{1} << 28;
  /// The experts work on at most this many choices at once. 0 chooses the number by their width.
  Index batch_rows = 0;

  /// What `start` leaves for `finish` and `backward`. The saved matrices have all routed rows.
  template <class T>
  struct State {
    Routing routing;
    detail::Dispatch dispatch;
    detail::ExpertTensors up;
    detail::ExpertTensors down;
    Kept<T> expanded{};  ///< The result of `expert.up`. It has memory only if it is saved.
    Kept<T> up_u{};      ///< The results of the adapters' As, which are saved together with the expansion.
    Kept<T> down_u{};
  };

  /// What `backward` leaves for the router and for `input_grad`.
  template <class T>
  struct RowGrads {
    Matrix<const T> rows;  ///< The gradient of x through each choice.
    WeightSlopes slopes;
  };

  /// The experts get adapters only if a tuning names them.
  [[nodiscard]] std::vector<Param> params() const {
    detail::require(batch_rows >= 0, "experts cannot work on ", batch_rows, " rows at once");
    detail::require(expert.up.inputs == expert.down.width(), "an expert with ", expert.up.inputs,
                    " inputs cannot have ", expert.down.width(), " outputs");
    const std::vector<Param> one_expert = expert.params();
    const char* fused_up = is_gated(expert.activation) ? "gate_up_proj" : "up_proj";
    const Index per_segment = experts_per_segment();
    std::vector<Param> all;
    all.reserve(static_cast<std::size_t>(count) * one_expert.size());
    for (Index number = 0; number < count; ++number) {
      for (std::size_t i = 0; i < one_expert.size(); ++i) {
        Param& param = all.emplace_back(one_expert[i]);
        param.name = prefix + std::to_string(number) + '.' + param.name;
        param.group.segment = static_cast<int>(1 + number / per_segment);
        param.fused = fused_prefix + (i < param_count(expert.up) ? fused_up : "down_proj");
        if (param.projection) {
          param.projection->by_default = false;
        } else {
          param.fused += "_bias";
        }
      }
    }
    return all;
  }

  /// Sorts the choices by expert, unless their order was saved. Both passes call it.
  template <class Stream, class T>
  State<T> start(Pass<Stream, T>& pass, const Routing& routing) const {
    const Layout& layout = pass.weights.layout();
    const std::size_t first = layout.number(prefix + "0." + expert.up.outputs.front().name);
    const std::size_t period = param_count(expert.up) + param_count(expert.down);
    const detail::DispatchShape shape{
        .tokens = routing.choices.rows,
        .top_k = routing.choices.cols,
        .experts = count,
        .most_window_rows = most_window_rows(pass.ample_scratch),
        .unit = has_grouped_kernels<T>(pass.stream) ? 1 : padding_unit(routing)};
    const Kept<Token> tables = pass.template keep_matrix<Token>(4, 1, shape.table_size());
    State<T> state{
        .routing = routing,
        .dispatch = {shape, tables.value.flat()},
        .up = {layout, first, expert.up.outputs.size(), period, count},
        .down = {layout, first + param_count(expert.up), expert.down.outputs.size(), period, count}};
    if (tables.missing) state.dispatch.sort(pass.stream, pass.scratch, routing.choices);
    const Index rows = shape.capacity();
    state.expanded = pass.offer_matrix(4, rows, expert.up.width());
    state.up_u = pass.keep_matrix(4, rows, state.up.u_width());
    state.down_u = pass.keep_matrix(4, rows, state.down.u_width());
    return state;
  }

  /// Sets y, and adds `addend` if one is given. That may be y itself.
  template <class Stream, class T>
  void finish(Pass<Stream, T> pass, const State<T>& state, Matrix<T> y, ConstMatrix<T> x,
              ConstMatrix<T> addend) const {
    // 1. Each choice's row gets its token.
    const auto all_rows = pass.scratch.template matrix<T>(state.dispatch.capacity(), x.cols);
    const Buffers<T> buffers = take_buffers(pass.scratch, state);
    state.dispatch.spread(pass.stream, all_rows, x);

    // 2. Segment after segment, the experts overwrite their rows with their outputs.
    for_each_window(pass, Tile<float>{}, state, [&, this](const Step<Stream, T>& step) {
      const RowGroups& groups = step.window.groups;
      const Matrix<T> rows = step.window(all_rows);
      const Matrix<T> activated = buffers.activated.slice_rows(0, rows.rows);
      const Matrix<T> expanded = expand(step, state, buffers, rows);
      detail::activate(expert.activation, expert.clamp, activated, expanded, [&](const auto& kernel) {
        for_each_pack(pass.stream, groups, rows.rows, activated.cols, kernel);
      });
      step.down.compute_u(groups, step.window(state.down_u.value), activated);
      step.down.forward(groups, rows, activated, step.window(state.down_u.value));
    });

    // 3. Each token adds up its rows, times their weights.
    state.dispatch.sum(pass.stream, y, all_rows, addend, state.routing.weights);
  }

  /// Adds to the gradients of the experts' tensors. The result takes some of the pass's scratch.
  template <class Stream, class T>
  RowGrads<T> backward(BackwardPass<Stream, T>& pass, const State<T>& state, ConstMatrix<T> x,
                       ConstMatrix<T> y_grad) const {
    const detail::Dispatch& dispatch = state.dispatch;
    const auto slopes = pass.scratch.template vector<float>(dispatch.capacity());
    const auto all_rows = pass.scratch.template matrix<T>(dispatch.capacity(), x.cols);
    Scratch scratch = pass.scratch;
    const Buffers<T> buffers = take_buffers(scratch, state);
    const Index u_width = std::max(state.up.u_width(), state.down.u_width());
    const auto u_grad_memory = scratch.vector<T>(dispatch.window_rows() * u_width);

    // One matrix of rows holds in turn x, do, x again, and dx. Each x is left out if nothing reads it. With
    // ample scratch, an x that the weights' gradients read has rows of its own, and is written only once.
    const bool recomputes = state.expanded.missing;
    const bool x_stays = pass.ample_scratch && state.up.grads_read_input();
    const bool x_precedes_do = recomputes && !x_stays;
    const Matrix<T> all_x = x_stays ? scratch.matrix<T>(all_rows.rows, x.cols) : all_rows;
    if (x_stays || recomputes) dispatch.spread(pass.stream, all_x, x);
    if (!x_precedes_do) dispatch.spread(pass.stream, all_rows, y_grad, state.routing.weights);

    for_each_window(pass, pass.grads, state, [&, this](const Step<Stream, T>& step) {
      const detail::RowWindow& window = step.window;
      const RowGroups& groups = window.groups;
      const Matrix<T> rows = window(all_rows);
      const Matrix<T> x_rows = window(all_x);
      const Matrix<T> activated = buffers.activated.slice_rows(0, window.rows);
      const DeviceView<float> own_slopes = slopes.slice(window.first, window.rows);

      // 1. The expansion is recomputed unless it was saved, and then the rows hold do.
      const Matrix<T> expanded = expand(step, state, buffers, x_rows);
      if (x_precedes_do) dispatch.gather(pass.stream, window, rows, y_grad, state.routing.weights);

      // 2. `activated` first holds da.
      const Matrix<T> down_u_grad(u_grad_memory.data, window.rows, state.down.u_width());
      step.down.compute_u_grad(groups, down_u_grad, rows);
      step.down.input_grad(groups, activated, rows, down_u_grad);

      // 3. One kernel overwrites `expanded` with its gradient and `activated` with a, and sums a . da.
      //    Only trained weights and adapters read a.
      const bool needs_a = step.down.weight_grads_read_input() || state.down.u_width() > 0;
      const auto launch = [&]<class Kernel>(const Kernel& kernel) {
        for_each_row(pass.stream, groups, window.rows, activated.cols,
                     detail::SumAlongRows<Kernel>{kernel, activated.cols, own_slopes});
      };
      detail::activate_backward(expert.activation, expert.clamp, expanded, activated, launch, needs_a);
      step.down.add_bias_products(groups, own_slopes, rows);

      // 4. The second projection's gradients are the last to read do.
      if (recomputes) step.down.compute_u(groups, window(state.down_u.value), activated);
      step.down.weight_grads(groups, scratch, rows, down_u_grad, activated, window(state.down_u.value));

      // 5. The first projection gets its gradients, and overwrites the rows with dx.
      const Matrix<T> up_u_grad(u_grad_memory.data, window.rows, state.up.u_width());
      if (!x_stays && step.up.weight_grads_read_input()) dispatch.gather(pass.stream, window, x_rows, x);
      step.up.compute_u_grad(groups, up_u_grad, expanded);
      step.up.weight_grads(groups, scratch, expanded, up_u_grad, x_rows, window(state.up_u.value));
      step.up.input_grad(groups, rows, expanded, up_u_grad);
    });
    return {.rows = all_rows, .slopes = {.values = slopes, .row_of_choice = dispatch.row_of_choice()}};
  }

  /// Sets the gradient of x, and adds `addend` if one is given. `x_grad` may share its memory with x.
  template <class Stream, class T>
  static void input_grad(Stream& stream, const State<T>& state, const RowGrads<T>& grads, Matrix<T> x_grad,
                         ConstMatrix<T> addend) {
    state.dispatch.sum(stream, x_grad, grads.rows, addend);
  }

 private:
  /// These have the rows of one window.
  template <class T>
  struct Buffers {
    Matrix<T> activated;
    Matrix<T> expanded;  // It is empty if the expansion is saved.
  };

  /// One run of experts, at work on one window.
  template <class Stream, class T>
  struct Step {
    const detail::ExpertLinear<Stream, T>& up;
    const detail::ExpertLinear<Stream, T>& down;
    const detail::RowWindow& window;
  };

  /// A `Linear` declares a weight and a bias for each of its outputs, even if the biases are absent.
  static std::size_t param_count(const Linear& linear) { return 2 * linear.outputs.size(); }

  /// The result is a power of two. Even a small layer gets about four segments, so that one segment's
  /// transfers overlap with another's computation.
  [[nodiscard]] Index experts_per_segment() const {
    const Index size = expert.up.inputs * expert.up.width() + expert.down.inputs * expert.down.width();
    const Index most = std::clamp<Index>(segment_parameters / size, 1, detail::ceil_div(count, 4));
    return static_cast<Index>(std::bit_floor(static_cast<std::size_t>(most)));
  }

  /// Every segment costs a few launches for every window, so a window is as large as 640 MiB of bf16 allow.
  /// With narrow experts, a wave of 16,384 tokens that take 8 each is then one window. With ample scratch,
  /// every wave is.
  [[nodiscard]] Index most_window_rows(bool ample_scratch) const {
    if (batch_rows > 0) return batch_rows;
    if (ample_scratch) return std::numeric_limits<Token>::max();
    const Index rows = 320 * MiB / (expert.up.width() + expert.down.inputs);
    return std::max<Index>(rows / 1024 * 1024, 32768);
  }

  template <class T, class Stream>
  static bool has_grouped_kernels([[maybe_unused]] const Stream& stream) {
    if constexpr (std::same_as<T, bf16> && requires { stream.kernel_choices(); }) {
      return stream.kernel_choices().grouped_gemm != GroupedGemmPath::loop;
    } else {
      return false;
    }
  }

  /// Without grouped kernels, each expert has multiplications of its own, and a library chooses a kernel for
  /// each new shape. So well-fed experts then get rows of zeros, up to one of a few sizes.
  [[nodiscard]] Index padding_unit(const Routing& routing) const {
    const Index mean_rows = routing.choices.rows * routing.choices.cols / count;
    if (mean_rows >= 1024) return 128;
    if (mean_rows >= 256) return 64;
    return mean_rows >= 32 ? 8 : 1;
  }

  template <class T>
  Buffers<T> take_buffers(Scratch& scratch, const State<T>& state) const {
    const Index window_rows = state.dispatch.window_rows();
    return {.activated = scratch.matrix<T>(window_rows, expert.down.inputs),
            .expanded = scratch.matrix<T>(state.expanded.value.empty() ? window_rows : 0, expert.up.width())};
  }

  /// Binds each segment in turn, and calls `use(step)` for each of its runs and each window. `grads` is empty
  /// in a forward pass.
  template <class Stream, class T, class Use>
  void for_each_window(const Pass<Stream, T>& pass, const Tile<float>& grads, const State<T>& state,
                       Use use) const {
    const Index per_segment = experts_per_segment();
    for (Index first = 0; first < count; first += per_segment) {
      const int segment = static_cast<int>(1 + first / per_segment);
      const Tile<const T> own_weights = pass.weights.segment(segment);
      const Tile<float> own_grads = grads.empty() ? grads : grads.segment(segment);
      const Index end = std::min(first + per_segment, count);
      for (detail::ExpertRun run{first, first}; run.first < end; run.first = run.end) {
        run.end = state.down.end_of_run(run.first, state.up.end_of_run(run.first, end));
        const detail::ExpertLinear<Stream, T> up(pass.stream, state.up.bind(run, own_weights, own_grads));
        const detail::ExpertLinear<Stream, T> down(pass.stream, state.down.bind(run, own_weights, own_grads));
        for (const detail::RowWindow& window : state.dispatch.windows(run.first, run.end))
          use(Step<Stream, T>{up, down, window});
      }
    }
  }

  /// Returns the window's expansion. Unless that was saved, this computes it from the window's `x_rows`.
  template <class Stream, class T>
  static Matrix<T> expand(const Step<Stream, T>& step, const State<T>& state, const Buffers<T>& buffers,
                          Matrix<T> x_rows) {
    const detail::RowWindow& window = step.window;
    const Matrix<T> expanded =
        buffers.expanded.empty() ? window(state.expanded.value) : buffers.expanded.slice_rows(0, window.rows);
    if (!state.expanded.missing) return expanded;
    step.up.compute_u(window.groups, window(state.up_u.value), x_rows);
    step.up.forward(window.groups, expanded, x_rows, window(state.up_u.value));
    return expanded;
  }
};

}  // namespace megatrain
