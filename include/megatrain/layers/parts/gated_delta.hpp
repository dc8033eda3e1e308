// The mixer of Qwen3.5's linear-attention layers. ops/delta_rule.hpp has the recurrence itself.
#pragma once

#include <cmath>
#include <cstddef>
#include <string>
#include <vector>

#include "megatrain/layers/parts/linear.hpp"
#include "megatrain/layers/parts/mixer_input.hpp"
#include "megatrain/ops/decoding/conv.hpp"
#include "megatrain/ops/decoding/recurrence.hpp"
#include "megatrain/ops/delta/convolve.hpp"
#include "megatrain/ops/delta/gates.hpp"
#include "megatrain/ops/delta_rule.hpp"
#include "megatrain/ops/gated_norm.hpp"
#include "megatrain/ops/interleaved_heads.hpp"

namespace megatrain {

/// A mixer for a `Block`. Each head has a state of a fixed size in place of a past to attend to, so its cost
/// grows only linearly with the length of a sequence:
///
///     qkv, z, b, a = in(x)
///     q, k, v      = SiLU(causal convolution(qkv)), with each k scaled to length 1,
///                    and each q to length 1 / sqrt(key_size)
///     strength     = sigmoid(b)
///     log_decay    = -exp(A_log) * softplus(a + dt_bias)
///     y            = out(norm(delta_rule(q, k, v, strength, log_decay)) * SiLU(z))
///
/// Save level 1 holds the delta rule's output and its states, and level 2 the output of `in`.
struct GatedDelta {
  DeltaShape shape{};
  /// Its output has q, k, v, z, b and a side by side. b and a have one number for each value head.
  Linear in{};
  Index conv_taps = 4;
  Normalization norm{};  ///< It is as wide as a value head.
  Linear out{};
  std::string prefix{};  ///< It comes before the names "conv1d.weight", "A_log" and "dt_bias".
  /// If set, `in` gives its columns by key head, as in Qwen3-Next: first each key head's q, k, v and z, and
  /// then each key head's b and a.
  bool interleaved = false;

  /// What `start` leaves for `finish` and `backward`.
  template <class T>
  struct State {
    Matrix<T> projected;    ///< The output of `in`.
    Matrix<T> convolved;    ///< q, k and v side by side, as the delta rule takes them.
    Matrix<T> output;       ///< The delta rule's output.
    Matrix<float> states;   ///< The heads' states at the start of each span of chunks.
    DeltaInputs<T> inputs;  ///< The delta rule's inputs.
  };

  [[nodiscard]] std::vector<Param> params() const {
    detail::check_delta(shape);
    const Index heads = shape.value_heads;
    const Index value_width = shape.value_width();
    detail::require(in.width() == conv_width() + value_width + 2 * heads && out.inputs == value_width &&
                        norm.width == shape.value_size,
                    "gated delta: projections to ", in.width(), " and from ", out.inputs, " and a norm of ",
                    norm.width, " do not fit its heads");
    detail::require(norm.scale == 1, "gated delta: its norm takes no scale, but has one of ", norm.scale);
    detail::require(conv_taps >= 1 && conv_taps <= most_conv_taps, "gated delta: a convolution has 1 to ",
                    most_conv_taps, " taps, not ", conv_taps);
    std::vector<Param> all = params_of(in, norm, out);
    Init log_rates = Init::uniform(std::log(4.0F));  // With this mean, the rates lie between 1 and 16.
    log_rates.mean = std::log(4.0F);
    all.push_back({.name = prefix + "conv1d.weight", .shape = {conv_width(), 1, conv_taps}, .init = in.init});
    all.push_back({.name = prefix + "A_log", .shape = {heads}, .init = log_rates});
    all.push_back({.name = prefix + "dt_bias", .shape = {heads}, .init = Init::ones()});
    return all;
  }

  /// The cache has each sequence's states, and its last inputs of the convolution.
  static bool decodes() { return true; }

  template <class Stream, class T>
  State<T> start(Pass<Stream, T>& pass, MixerInput<T>& input) const {
    // 1. The projection is computed unless it was saved.
    const DeltaShape pass_shape = shape_for(pass, input);
    const Kept<T> projected = pass.keep(2, in.width());
    const Kept<T> output = pass.keep(1, shape.value_width());
    const Index state_rows = pass.cache.active() ? 0 : delta_state_rows(pass_shape, pass.sequences);
    const Kept<float> states = pass.template keep_matrix<float>(1, state_rows, shape.value_size);
    if (projected.missing) {
      input.forward(pass, [&, this](const Pass<Stream, T>& run_pass, const TokenRun& run) {
        project(run_pass, run(projected.value));
      });
    }

    // 2. The delta rule's inputs are cheap and its backward pass needs them, so they are always computed.
    const Index key_width = shape.key_width();
    const Matrix<T> convolved = pass.temporary(conv_width());
    const State<T> state{.projected = projected.value,
                         .convolved = convolved,
                         .output = output.value,
                         .states = states.value,
                         .inputs = {.q = convolved.slice_cols(0, key_width),
                                    .k = convolved.slice_cols(key_width, key_width),
                                    .v = convolved.slice_cols(2 * key_width, shape.value_width()),
                                    .log_decay = pass.template temporary<float>(shape.value_heads),
                                    .strength = pass.template temporary<float>(shape.value_heads)}};
    convolve(pass, state);
    pass.stream.for_each(pass.input.rows * shape.value_heads, strength_and_decay(pass, state));

    // 3. The delta rule runs unless its output was saved.
    if (pass.cache.active()) {
      detail::cached_delta_rule(pass.stream, pass.cache, shape, pass.sequences, state.output, state.inputs);
    } else if (output.missing) {
      delta_rule(pass.stream, pass.scratch, pass_shape, pass.sequences, state.output, state.states,
                 state.inputs);
    }
    return state;
  }

  template <class Stream, class T>
  void finish(Pass<Stream, T> pass, const State<T>& state, const TokenRun& run, Matrix<T> y,
              ConstMatrix<T> residual) const {
    const auto gated = pass.scratch.template matrix<T>(run.count, out.inputs);
    detail::gated_norm(pass.stream, gated, output_norm(pass, state, run));
    out.forward(pass, y, gated, residual);
  }

  /// Each step overwrites matrices of the state with their gradients, so it needs little other memory.
  template <class Stream, class T>
  void backward(BackwardPass<Stream, T> pass, const State<T>& state, const MixerInput<T>& input) const {
    // 1. The gradient goes back through `out`, the gate z and the norm, and then through the delta rule.
    for (const TokenRun& run : input.runs()) finish_backward(pass, state, run);
    delta_rule_backward(pass.stream, pass.scratch, shape_for(pass, input), pass.sequences, state.inputs,
                        state.output, state.states, state.inputs);

    // 2. One kernel sets the gradients of b and a. In `log_decay` and `strength` it leaves each token's terms
    //    of the gradients of A_log and dt_bias.
    const OwnParams own = own_params(pass);
    pass.stream.for_each(pass.input.rows * shape.value_heads,
                         detail::DeltaGatesBackward<T>{strength_and_decay(pass, state)});
    const auto add_over_tokens = [&](Matrix<float> grad, Matrix<float> terms) {
      if (grad.empty()) return;
      detail::add_column_sums(pass.stream, pass.scratch, grad, terms.rows, detail::Elements<float>{terms});
    };
    add_over_tokens(pass.grads[own.log_rate], state.inputs.log_decay);
    add_over_tokens(pass.grads[own.step_bias], state.inputs.strength);

    // 3. The gradients of q and k go back through their scaling, and with that of v through the convolution.
    detail::convolve_for_delta_backward(pass.stream, pass.scratch, shape, conv_input(state),
                                        pass.grads[own.conv], state.convolved, pass.weights[own.conv],
                                        pass.sequences.positions);

    // 4. All of `projected` now holds its gradient, which goes back through `in`.
    input.backward(pass, [&, this](const BackwardPass<Stream, T>& run_pass, const TokenRun& run) {
      project_backward(run_pass, run(state.projected));
    });
  }

 private:
  /// The numbers in the tile of "conv1d.weight", "A_log" and "dt_bias".
  struct OwnParams {
    std::size_t conv;
    std::size_t log_rate;
    std::size_t step_bias;
  };

  template <class Stream, class T>
  [[nodiscard]] OwnParams own_params(const Pass<Stream, T>& pass) const {
    const std::size_t conv = pass.weights.layout().number(prefix + "conv1d");
    return {conv, conv + 1, conv + 2};
  }

  [[nodiscard]] Index conv_width() const { return 2 * shape.key_width() + shape.value_width(); }

  /// Sets q, k, v, z, b and a side by side, in whatever order `in` gives them.
  template <class Stream, class T>
  void project(Pass<Stream, T> pass, Matrix<T> projected) const {
    const Matrix<T> output = interleaved ? pass.temporary(in.width()) : projected;
    in.forward(pass, output, pass.input);
    if (interleaved) reorder(pass.stream, detail::Reorder::separate, output, projected);
  }

  template <class Stream, class T>
  void project_backward(BackwardPass<Stream, T> pass, Matrix<T> projected_grad) const {
    const Matrix<T> output_grad = interleaved ? pass.temporary(in.width()) : projected_grad;
    if (interleaved) reorder(pass.stream, detail::Reorder::interleave, output_grad, projected_grad);
    in.backward(pass, pass.input_grad, output_grad, pass.input);
  }

  /// Copies between the columns of an `interleaved` projection and the usual order.
  template <class Stream, class T>
  void reorder(Stream& stream, detail::Reorder direction, Matrix<T> by_head, Matrix<T> separate) const {
    const Index members = shape.value_heads / shape.key_heads;
    const Index values = members * shape.value_size;
    const Index qkvz = conv_width() + shape.value_width();
    const Index ba = 2 * shape.value_heads;
    detail::reorder_heads(stream, direction, by_head.slice_cols(0, qkvz), separate.slice_cols(0, qkvz),
                          {shape.key_size, shape.key_size, values, values});
    detail::reorder_heads(stream, direction, by_head.slice_cols(qkvz, ba), separate.slice_cols(qkvz, ba),
                          {members, members});
  }

  /// Returns the shape with the spans that suit a pass.
  template <class Stream, class T>
  [[nodiscard]] DeltaShape shape_for([[maybe_unused]] const Pass<Stream, T>& pass,
                                     const MixerInput<T>& input) const {
    DeltaShape result = shape;
    // A micro-batch has few long sequences, so their spans must be longer to fill a GPU.
    if (input.in_pieces()) result.span_chunks *= 8;
    // The fused kernels need about a quarter of the scratch for a chunk, so they can take more at once.
    if constexpr (detail::MayFuse<Stream, T>) {
      if (detail::fuses_delta_rule(pass.stream, shape)) result.span_chunks *= 2;
    }
    return result;
  }

  template <class T>
  [[nodiscard]] Matrix<T> conv_input(const State<T>& state) const {
    return state.projected.slice_cols(0, conv_width());
  }

  /// Sets q, k and v. A decoding step finds the earlier inputs of the convolution in the cache.
  template <class Stream, class T>
  void convolve(Pass<Stream, T>& pass, const State<T>& state) const {
    const Matrix<const T> weights = pass.weights[own_params(pass).conv];
    if (pass.cache.active())
      detail::advance_cached_conv(pass.stream, pass.cache, pass.sequences, state.convolved, conv_input(state),
                                  weights);
    if (pass.cache.decoding()) {
      detail::scale_delta_heads(pass.stream, shape, state.convolved);
    } else {
      detail::convolve_for_delta(pass.stream, shape, state.convolved, conv_input(state), weights,
                                 pass.sequences.positions);
    }
  }

  /// Returns the operands of the norm and the gate z behind the delta rule, for one run.
  template <class Stream, class T>
  [[nodiscard]] detail::GatedNorm<T> output_norm(const Pass<Stream, T>& pass, const State<T>& state,
                                                 const TokenRun& run) const {
    return {.norm = norm.norm,
            .x = run(state.output),
            .gate = run(state.projected.slice_cols(conv_width(), shape.value_width())),
            .gain = norm.gain(pass.weights),
            .bias = norm.bias(pass.weights)};
  }

  /// Returns the kernel that computes the strength from b, and the decay from a.
  template <class Stream, class T>
  [[nodiscard]] detail::DeltaGates<T> strength_and_decay(const Pass<Stream, T>& pass,
                                                         const State<T>& state) const {
    const Index heads = shape.value_heads;
    const Matrix<T> b = state.projected.slice_cols(state.projected.cols - 2 * heads, heads);
    const Matrix<T> a = state.projected.slice_cols(state.projected.cols - heads, heads);
    const OwnParams own = own_params(pass);
    return {b,
            a,
            pass.weights[own.log_rate],
            pass.weights[own.step_bias],
            state.inputs.strength,
            state.inputs.log_decay};
  }

  /// Overwrites one run of z and of the delta rule's output with their gradients.
  template <class Stream, class T>
  void finish_backward(BackwardPass<Stream, T> pass, const State<T>& state, const TokenRun& run) const {
    const auto gated = pass.scratch.template matrix<T>(run.count, out.inputs);
    const auto through_out = out.backward(pass, run(pass.output_grad));
    through_out.to_input(gated);
    // This also overwrites `gated` with the input of `out`.
    detail::gated_norm_backward(pass.stream, pass.scratch, gated, output_norm(pass, state, run),
                                norm.gain(pass.grads), norm.bias(pass.grads));
    through_out.to_weights(gated);
  }
};

}  // namespace megatrain
