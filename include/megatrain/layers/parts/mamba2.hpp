// The mixer of Nemotron-H's state-space layers. ops/mamba_scan.hpp has the recurrence itself.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <string>
#include <vector>

#include "megatrain/layers/parts/linear.hpp"
#include "megatrain/layers/parts/mixer_input.hpp"
#include "megatrain/ops/causal_conv.hpp"
#include "megatrain/ops/decoding/conv.hpp"
#include "megatrain/ops/decoding/recurrence.hpp"
#include "megatrain/ops/mamba/gated_norm.hpp"
#include "megatrain/ops/mamba/steps.hpp"
#include "megatrain/ops/mamba_scan.hpp"

namespace megatrain {

/// Mamba-2, as a mixer for a `Block`. Each head has a state of a fixed size in place of a past to attend to,
/// so its cost grows only linearly with the length of a sequence. The state and the convolution restart at
/// each packed sample.
///
///     z, xBC, dt = in(x)
///     x, B, C    = SiLU(causal convolution(xBC))
///     step       = max(softplus(dt + dt_bias), least_step)
///     S          = exp(-exp(A_log) * step) * S + step * x B^T
///     y          = out(RMSNorm of each group((S C + D * x) * SiLU(z)))
///
/// Save level 1 holds the recurrence's output and its states, and level 2 the output of `in`. With four heads
/// of 16 in two groups, a state of 8, and a width of 32:
///
///     Mamba2{.shape = {4, 16, 2, 8}, .in = {32, {{"in_proj", 164}}}, .out = {64, {{"out_proj", 32}}}}
struct Mamba2 {
  MambaShape shape{};
  Linear in{};  ///< Its output has z, x, B, C and dt side by side. dt has one number for each head.
  Index conv_taps = 4;
  bool conv_bias = true;
  float least_step = 0;
  float norm_epsilon = 1e-5F;
  /// It gets an adapter only if a tuning names it, because PEFT does not load one there.
  Linear out{};
  /// It comes before the names "conv1d.weight", "conv1d.bias", "dt_bias", "A_log", "D" and "norm.weight".
  std::string prefix{};

  /// What `start` leaves for `finish` and `backward`.
  template <class T>
  struct State {
    Matrix<T> projected;    ///< The output of `in`.
    Matrix<T> convolved;    ///< x, B and C behind the convolution.
    Matrix<T> output;       ///< The recurrence's output.
    Matrix<float> states;   ///< The heads' states at the start of each span of chunks.
    MambaInputs<T> inputs;  ///< The recurrence's inputs.
  };

  /// The width that `in` must have.
  static Index projection_width(const MambaShape& sizes) {
    return 2 * sizes.width() + 2 * sizes.state_width() + sizes.heads;
  }

  [[nodiscard]] std::vector<Param> params() const {
    detail::check_mamba(shape);
    detail::require(in.width() == projection_width(shape) && out.inputs == shape.width(),
                    "Mamba-2: its heads need projections to ", projection_width(shape), " and from ",
                    shape.width(), ", not to ", in.width(), " and from ", out.inputs);
    detail::require(conv_taps >= 1 && conv_taps <= most_conv_taps, "Mamba-2: a convolution has 1 to ",
                    most_conv_taps, " taps, not ", conv_taps);
    std::vector<Param> all = in.params();
    for (Param& param : out.params()) {
      if (param.projection) param.projection->peft_adapts = false;
      all.push_back(param);
    }

    // As in the Mamba-2 paper, the steps start between 0.001 and 0.1, and the rates between 1 and 16.
    Init step_biases = Init::uniform(std::log(10.0F));
    step_biases.mean = std::log(0.01F);
    Init log_rates = Init::uniform(std::log(4.0F));
    log_rates.mean = std::log(4.0F);
    const Init taps = Init::uniform(1 / std::sqrt(static_cast<float>(conv_taps)));
    all.push_back({.name = prefix + "conv1d.weight", .shape = {conv_width(), 1, conv_taps}, .init = taps});
    all.push_back({.name = prefix + "conv1d.bias", .shape = {conv_bias ? conv_width() : 0}});
    all.push_back({.name = prefix + "dt_bias", .shape = {shape.heads}, .init = step_biases});
    all.push_back({.name = prefix + "A_log", .shape = {shape.heads}, .init = log_rates});
    all.push_back({.name = prefix + "D", .shape = {shape.heads}, .init = Init::ones()});
    all.push_back({.name = prefix + "norm.weight", .shape = {shape.width()}, .init = Init::ones()});
    return all;
  }

  /// The cache has each sequence's states, and its last inputs of the convolution.
  static bool decodes() { return true; }

  template <class Stream, class T>
  State<T> start(Pass<Stream, T>& pass, MixerInput<T>& input) const {
    // 1. The projection is computed unless it was saved.
    const MambaShape pass_shape = shape_for(pass.sequences);
    const Kept<T> projected = pass.keep(2, in.width());
    const Kept<T> output = pass.keep(1, shape.width());
    const Index state_rows = pass.cache.active() ? 0 : mamba_state_rows(pass_shape, pass.sequences);
    const Kept<float> states = pass.template keep_matrix<float>(1, state_rows, shape.state_size);
    if (projected.missing) {
      input.forward(pass, [&](const Pass<Stream, T>& run_pass, const TokenRun& run) {
        in.forward(run_pass, run(projected.value), run_pass.input);
      });
    }

    // 2. The recurrence's inputs are cheap and its backward pass needs them, so they are always computed.
    const Matrix<T> convolved = pass.temporary(conv_width());
    const Index state_width = shape.state_width();
    const State<T> state{.projected = projected.value,
                         .convolved = convolved,
                         .output = output.value,
                         .states = states.value,
                         .inputs = {.x = convolved.slice_cols(0, shape.width()),
                                    .b = convolved.slice_cols(shape.width(), state_width),
                                    .c = convolved.slice_cols(shape.width() + state_width, state_width),
                                    .log_decay = pass.template temporary<float>(shape.heads),
                                    .step = pass.template temporary<float>(shape.heads)}};
    const OwnTensors<const T> weights = own_tensors(pass.weights);
    if (pass.cache.active()) {
      detail::advance_cached_conv(pass.stream, pass.cache, pass.sequences, convolved, conv_input(state),
                                  weights.conv, weights.conv_bias);
    }
    if (!pass.cache.decoding()) {
      causal_conv(pass.stream, convolved, conv_input(state), weights.conv, pass.sequences.positions,
                  weights.conv_bias);
    }
    pass.stream.for_each(pass.input.rows * shape.heads, steps(weights, state));

    // 3. The recurrence runs unless its output was saved.
    if (pass.cache.active()) {
      detail::cached_mamba_scan(pass.stream, pass.cache, shape, pass.sequences, state.output, state.inputs,
                                weights.skip);
    } else if (output.missing) {
      mamba_scan(pass.stream, pass.scratch, pass_shape, pass.sequences, state.output, state.states,
                 state.inputs, weights.skip);
    }
    return state;
  }

  template <class Stream, class T>
  void finish(Pass<Stream, T> pass, const State<T>& state, const TokenRun& run, Matrix<T> y,
              ConstMatrix<T> residual) const {
    const auto normalized = pass.scratch.template matrix<T>(run.count, out.inputs);
    const detail::GatedGroups<T> groups = gated_groups(own_tensors(pass.weights), state, run);
    pass.stream.for_each_row(run.count * shape.groups, groups.group_width,
                             detail::GatedNormForward<T>{groups, normalized});
    out.forward(pass, y, normalized, residual);
  }

  /// Each step overwrites matrices of the state with their gradients, so it needs little other memory.
  template <class Stream, class T>
  void backward(BackwardPass<Stream, T> pass, const State<T>& state, const MixerInput<T>& input) const {
    // 1. The gradient goes back through `out`, the norm and the gate z, and then through the recurrence.
    const OwnTensors<const T> weights = own_tensors(pass.weights);
    const OwnTensors<float> grads = own_tensors(pass.grads);
    for (const TokenRun& run : input.runs()) finish_backward(pass, state, run);
    mamba_scan_backward(pass.stream, pass.scratch, shape_for(pass.sequences), pass.sequences, state.inputs,
                        grads.skip, state.output, state.states, state.inputs, weights.skip);

    // 2. One kernel sets the gradient of dt. In `log_decay` and `step` it leaves each token's terms of the
    //    gradients of A_log and dt_bias.
    pass.stream.for_each(pass.input.rows * shape.heads, detail::MambaStepsBackward<T>{steps(weights, state)});
    add_over_tokens(pass, grads.log_rate, state.inputs.log_decay);
    add_over_tokens(pass, grads.step_bias, state.inputs.step);

    // 3. The gradients of x, B and C go back through the convolution.
    causal_conv_backward(pass.stream, pass.scratch, conv_input(state), grads.conv, state.convolved,
                         weights.conv, pass.sequences.positions, weights.conv_bias, grads.conv_bias);

    // 4. All of `projected` now holds its gradient, which goes back through `in`.
    input.backward(pass, [&](const BackwardPass<Stream, T>& run_pass, const TokenRun& run) {
      in.backward(run_pass, run_pass.input_grad, run(state.projected), run_pass.input);
    });
  }

 private:
  /// The weights that belong to no projection, or their gradients, in the order of `params()`.
  template <class U>
  struct OwnTensors {
    Matrix<U> conv;
    Matrix<U> conv_bias;
    Matrix<U> step_bias;
    Matrix<U> log_rate;
    Matrix<U> skip;
    Matrix<U> gain;
  };

  template <class U>
  [[nodiscard]] OwnTensors<U> own_tensors(const Tile<U>& tile) const {
    const std::size_t first = tile.layout().number(prefix + "conv1d");
    return {.conv = tile[first],
            .conv_bias = tile[first + 1],
            .step_bias = tile[first + 2],
            .log_rate = tile[first + 3],
            .skip = tile[first + 4],
            .gain = tile[first + 5]};
  }

  [[nodiscard]] Index conv_width() const { return shape.width() + 2 * shape.state_width(); }

  /// A micro-batch has few long sequences, so their spans must be longer to fill a GPU. They grow up to
  /// eightfold, as long as a sequence still has four.
  [[nodiscard]] MambaShape shape_for(const Sequences& sequences) const {
    const Index spans = sequences.length / (shape.span_chunks * detail::chunk_tokens);
    MambaShape result = shape;
    result.span_chunks *= std::clamp<Index>(spans / 4, 1, 8);
    return result;
  }

  template <class T>
  [[nodiscard]] Matrix<T> conv_input(const State<T>& state) const {
    return state.projected.slice_cols(shape.width(), conv_width());
  }

  /// Returns the kernel that computes the step and the decay from dt.
  template <class T>
  [[nodiscard]] detail::MambaSteps<T> steps(const OwnTensors<const T>& weights, const State<T>& state) const {
    return {.dt = state.projected.slice_cols(shape.width() + conv_width(), shape.heads),
            .log_rate = weights.log_rate,
            .bias = weights.step_bias,
            .least_step = least_step,
            .step = state.inputs.step,
            .log_decay = state.inputs.log_decay};
  }

  /// Returns the inputs of the gated norm for one run.
  template <class T>
  [[nodiscard]] detail::GatedGroups<T> gated_groups(const OwnTensors<const T>& weights, const State<T>& state,
                                                    const TokenRun& run) const {
    return {.x = run(state.output),
            .z = run(state.projected.slice_cols(0, shape.width())),
            .gain = weights.gain,
            .groups = shape.groups,
            .group_width = shape.width() / shape.groups,
            .epsilon = norm_epsilon};
  }

  /// Adds the rows of `terms` to the gradient of a vector, unless that vector is frozen.
  template <class Stream, class T, class Term>
  static void add_over_tokens(const BackwardPass<Stream, T>& pass, Matrix<float> grad, Matrix<Term> terms) {
    if (grad.empty()) return;
    detail::add_column_sums(pass.stream, pass.scratch, grad, terms.rows, detail::Elements<Term>{terms});
  }

  /// Overwrites one run of z and of the recurrence's output with their gradients.
  template <class Stream, class T>
  void finish_backward(BackwardPass<Stream, T> pass, const State<T>& state, const TokenRun& run) const {
    const Matrix<float> gain_grad = own_tensors(pass.grads).gain;
    const auto normalized = pass.scratch.template matrix<T>(run.count, out.inputs);
    const auto gain_terms = pass.scratch.template matrix<T>(gain_grad.empty() ? 0 : run.count, out.inputs);
    const auto through_out = out.backward(pass, run(pass.output_grad));
    // `normalized` first holds the gradient of the input of `out`, and after the kernel that input itself.
    through_out.to_input(normalized);
    const detail::GatedGroups<T> groups = gated_groups(own_tensors(pass.weights), state, run);
    pass.stream.for_each_row(run.count * shape.groups, groups.group_width,
                             detail::GatedNormBackward<T>{groups, normalized, gain_terms});
    through_out.to_weights(normalized);
    add_over_tokens(pass, gain_grad, gain_terms);
  }
};

}  // namespace megatrain
