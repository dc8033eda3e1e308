// A mixture of experts: y = shared(x) + the sum, over the k experts that a router chooses, of w expert(x).
//
// Backward needs no expert's output again. Its gradient is w dy, whose product with that output is what the
// router needs; and that equals the activation's product with its own gradient, plus the bias's with w dy.
#pragma once

#include <concepts>
#include <cstddef>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/layers/parts/mixer_input.hpp"
#include "megatrain/layers/parts/mlp.hpp"
#include "megatrain/ops/dispatch.hpp"
#include "megatrain/ops/routing.hpp"

namespace megatrain {

struct Experts {
  Linear router{};  ///< Gives a logit for each expert.
  Index top_k = 2;
  bool renormalize = true;          ///< The chosen experts' weights add up to 1.
  std::string prefix = "experts.";  ///< Expert 3's tensors have this and "3." before the names in `expert`.
  Mlp expert{};
  std::optional<Mlp> shared{};  ///< Takes every token, with the weight 1.
  /// Of the load-balancing loss. That is pooled over the auxiliary sums of all of a model's layers, so all
  /// that have any must have as many experts.
  float balance_weight = 0;

  /// What `start` leaves for the other stages. Rows are those of the dispatch.
  template <class T>
  struct State {
    detail::Routing routing;
    detail::Dispatch dispatch;
    std::size_t first_param;
    Matrix<T> rows{}, expanded{}, shared{};
  };

  /// Neither the router nor the experts get adapters unless they are named.
  [[nodiscard]] std::vector<Param> params() const {
    detail::require(top_k >= 1 && top_k <= router.width() && balance_weight >= 0, "a router cannot choose ",
                    top_k, " of ", router.width(), " experts, or balance them with the weight ",
                    balance_weight);
    std::vector<Param> all = router.params();
    for (Index number = 0; number < router.width(); ++number) {
      for (Param& param : expert.params()) {
        param.name = prefix + std::to_string(number) + '.' + param.name;
        all.push_back(std::move(param));
      }
    }
    for (Param& param : all) {
      if (param.projection) param.projection->by_default = false;
    }
    for (Param& param : shared ? shared->params() : std::vector<Param>{}) all.push_back(std::move(param));
    return all;
  }

  /// How often each expert was chosen by a token that is no padding, and then the sum of each one's
  /// probabilities.
  [[nodiscard]] Index auxiliary_size() const { return 2 * router.width(); }
  [[nodiscard]] bool needs_whole_step() const { return balance_weight > 0; }

  /// The choice is saved at every level, so that backward cannot break a near tie the other way.
  template <template <class, Scalar> class AnyPass, class Stream, class T>
  State<T> start(AnyPass<Stream, T>& pass) const {
    const detail::Routing routing = route<Stream, T>(pass);
    if constexpr (std::same_as<AnyPass<Stream, T>, ForwardPass<Stream, T>>) {
      if (!pass.auxiliary.empty())
        pass.stream.for_each_row(router.width(), pass.input.rows,
                                 detail::CountLoad{pass.auxiliary, routing, pass.sequences.padding});
    }
    State<T> state{routing,
                   {pass.stream, pass.scratch, routing.choices, router.width()},
                   pass.weights.layout().number(prefix + "0." + expert.up.outputs.front().name)};
    const detail::Dispatch& dispatch = state.dispatch;
    state.rows = rows(pass, dispatch, pass.input.cols);
    dispatch.gather(pass.stream, state.rows, pass.input);
    const Kept<T> expanded = pass.keep_matrix(4, dispatch.capacity(), expert.up.width());
    state.expanded = dispatch.used(expanded.value);
    if (expanded.missing) project<Stream, T>(pass, state, expert.up, state.expanded, state.rows);
    if (shared) state.shared = shared->start(pass);
    return state;
  }

  template <class Stream, class T>
  void finish(Pass<Stream, T> pass, const State<T>& state, Matrix<T> y, ConstMatrix<T> residual) const {
    if (shared) shared->finish(pass, state.shared, y, residual);
    const auto activated = rows(pass, state.dispatch, expert.down.inputs);
    const auto outputs = rows(pass, state.dispatch, y.cols);
    detail::activate(pass.stream, expert.activation, activated, state.expanded);
    project<Stream, T>(pass, state, expert.down, outputs, activated);
    state.dispatch.sum(pass.stream, y, outputs, shared ? y : residual, state.routing.weights);
  }

  /// An expert without tokens is never touched, so its gradient stays exactly zero.
  template <class Stream, class T>
  void backward(BackwardPass<Stream, T> pass, const State<T>& state) const {
    const auto s = pass.scratch.template vector<float>(state.dispatch.capacity());
    experts_backward(pass, state, s);
    const auto logits_grad = pass.temporary(router.width());
    pass.stream.for_each_row(
        pass.input.rows, router.width(),
        detail::RouterGradient<T>{logits_grad, state.routing, state.dispatch.row_of_choice(), s,
                                  balance_slopes(pass), pass.sequences.padding});
    const auto through_router = pass.temporary(pass.input.cols);
    router.backward(pass, through_router, logits_grad, pass.input);
    if (shared) {
      shared->backward(pass, state.shared);
      combine(pass.stream, through_router, 1, Matrix<const T>(through_router), pass.input_grad);
    }
    state.dispatch.sum(pass.stream, pass.input_grad, state.rows, through_router);
  }

 private:
  template <class Stream, class T>
  static Matrix<T> rows(Pass<Stream, T>& pass, const detail::Dispatch& dispatch, Index cols) {
    return dispatch.used(pass.scratch.template matrix<T>(dispatch.capacity(), cols));
  }

  template <class Stream, class T>
  detail::Routing route(Pass<Stream, T>& pass) const {
    const Kept<Token> choices = pass.template keep_matrix<Token>(0, pass.input.rows, top_k);
    const detail::Routing routing{choices.value, pass.template temporary<float>(top_k),
                                  pass.template temporary<float>(router.width()), renormalize};
    Pass<Stream, T> rest = pass;
    const auto logits = rest.temporary(router.width());
    router.forward(rest, logits, pass.input);
    if (choices.missing) pass.stream.for_each(logits.rows, detail::ChooseExperts<T>{routing.choices, logits});
    pass.stream.for_each_row(logits.rows, logits.cols, detail::WeighExperts<T>{routing, logits});
    return routing;
  }

  /// The number of the first weight of one expert's `up` or `down`. Each weight has a bias behind it.
  [[nodiscard]] std::size_t first_weight(std::size_t first_param, std::size_t number,
                                         const Linear& linear) const {
    const std::size_t ups = 2 * expert.up.outputs.size();
    return first_param + number * (ups + 2 * expert.down.outputs.size()) +
           (&linear == &expert.down ? ups : 0);
  }

  template <class Stream, class T>
  detail::BoundLinear<Stream, T> bind(const Pass<Stream, T>& pass, const State<T>& state, std::size_t number,
                                      const Linear& linear) const {
    return {pass.stream, pass.weights, first_weight(state.first_param, number, linear), linear.outputs.size(),
            linear.bias};
  }

  template <class Stream, class T>
  void project(const Pass<Stream, T>& pass, const State<T>& state, const Linear& linear, Matrix<T> y,
               ConstMatrix<T> x) const {
    state.dispatch.for_each_expert([&](std::size_t number, Index first, Index count) {
      bind(pass, state, number, linear)
          .forward(pass.scratch, y.slice_rows(first, count), x.slice_rows(first, count));
    });
  }

  /// Calls `use(halves, run, number)` for each expert, with its run of rows.
  template <class Stream, class T, class Use>
  void project_backward(const BackwardPass<Stream, T>& pass, const State<T>& state, const Linear& linear,
                        ConstMatrix<T> y_grad, Use use) const {
    state.dispatch.for_each_expert([&](std::size_t number, Index first, Index count) {
      Scratch scratch = pass.scratch;
      const TokenRun run{first, count};
      use(LinearBackward(bind<Stream, T>(pass, state, number, linear), scratch, pass.grads, run(y_grad)), run,
          number);
    });
  }

  /// The rows become their gradients, and `s` what `RouterGradient` takes.
  template <class Stream, class T>
  void experts_backward(BackwardPass<Stream, T> pass, const State<T>& state, DeviceView<float> s) const {
    const auto outputs_grad = rows<Stream, T>(pass, state.dispatch, pass.input.cols);
    const auto activated = rows<Stream, T>(pass, state.dispatch, expert.down.inputs);
    const auto activated_grad = rows<Stream, T>(pass, state.dispatch, expert.down.inputs);
    const auto add_products = [&](DeviceView<float> sums, Matrix<const T> a, Matrix<const T> b) {
      pass.stream.for_each_row(a.rows, a.cols, detail::AddRowProducts<T>{sums, a, b});
    };
    state.dispatch.gather(pass.stream, outputs_grad, pass.output_grad, state.routing.weights);
    detail::activate(pass.stream, expert.activation, activated, state.expanded);
    zero(pass.stream, s);
    project_backward(pass, state, expert.down, outputs_grad,
                     [&](const auto& halves, const TokenRun& run, std::size_t number) {
                       halves.to_input(run(activated_grad));
                       halves.to_weights(run(activated));
                       const Matrix<const T> bias =
                           pass.weights[first_weight(state.first_param, number, expert.down) + 1];
                       if (!bias.empty())
                         add_products(s.slice(run.first, run.count), run(outputs_grad),
                                      {bias.data, run.count, bias.cols, 0});
                     });
    add_products(s, activated, activated_grad);
    detail::activate_backward(pass.stream, expert.activation, state.expanded, activated_grad);
    project_backward(pass, state, expert.up, state.expanded,
                     [&](const auto& halves, const TokenRun& run, std::size_t) {
                       halves.to_weights(run(state.rows));
                       halves.to_input(run(state.rows));
                     });
  }

  template <class Stream, class T>
  DeviceView<float> balance_slopes(BackwardPass<Stream, T>& pass) const {
    if (!needs_whole_step()) return {};
    const auto all = pass.step_auxiliary;
    detail::require(
        !all.empty() && all.size % auxiliary_size() == 0,
        "the load-balancing loss needs a trainer's sums over the step, from layers that all have ",
        router.width(), " experts");
    const auto slopes = pass.scratch.template vector<float>(router.width());
    pass.stream.for_each(
        slopes.size,
        detail::BalanceSlopes{
            slopes, {all.data, all.size / auxiliary_size(), auxiliary_size()}, balance_weight, top_k});
    return slopes;
  }
};

}  // namespace megatrain
