// A transformer block, which is open to any mixer and any feed-forward part.
#pragma once

#include <concepts>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/layers/layer.hpp"
#include "megatrain/layers/parts/attention.hpp"
#include "megatrain/layers/parts/experts.hpp"
#include "megatrain/layers/parts/feed_forward_branch.hpp"
#include "megatrain/layers/parts/gated_delta.hpp"
#include "megatrain/layers/parts/latent_attention.hpp"
#include "megatrain/layers/parts/mamba2.hpp"
#include "megatrain/layers/parts/mlp.hpp"
#include "megatrain/layers/parts/part_variant.hpp"

namespace megatrain {

/// A layer with two residual branches. The mixer lets tokens see each other, and the feed-forward part treats
/// each token alone:
///
///     middle = x + after_mixer(mixer(before_mixer(x)))
///     y      = (middle + after_feed_forward(feed_forward(before_feed_forward(middle)))) * output_scale
///
/// The block owns the residual stream, the norms, and the division of a long sequence into runs of tokens.
/// Any norm may be absent. `Mixer` and `FeedForward` are each a part, `NoPart`, or a `std::variant` of these:
///
///     Block<Attention, Mlp> dense{.before_mixer = {"norm1", 32}, .mixer = attention, .feed_forward = mlp};
///     Block<NoPart, std::variant<Mlp, Experts>> one_branch{.feed_forward = experts};
///
/// The code that is compiled grows with the number of mixers plus that of feed-forward parts, and not with
/// their product.
///
/// A part has `params()` and three functions, so that a backward pass repeats only what it needs of the
/// forward pass:
///
///     a feed-forward part, on a run of tokens    a mixer, on all tokens
///     start(pass)                                start(pass, MixerInput&)
///     finish(pass, state, y, residual)           finish(pass, state, TokenRun, y, residual)
///     backward(pass, state)                      backward(pass, state, MixerInput)
///
/// - `start` runs in both passes. It offers activations for saving, computes those that were not saved, and
///   stops before the part's last matrix multiplication. It returns the `state` that the other two take.
/// - `finish` is that last multiplication, which adds `residual` as it writes `y`.
/// - `backward` adds to the parameters' gradients. A feed-forward part sets `pass.input_grad` last, because
///   that shares its memory with `pass.input`.
///
/// If the feed-forward part has segments, a trainer runs the two branches as two `Stage`s.
template <class Mixer, class FeedForward>
struct Block {
  Normalization before_mixer{};
  Mixer mixer{};
  Normalization after_mixer{};
  Normalization before_feed_forward{};
  FeedForward feed_forward{};
  Normalization after_feed_forward{};
  LongContext long_context{};
  /// Names a constant tensor of one element, which multiplies the output. Empty means that there is none.
  std::string output_scale{};

  [[nodiscard]] bool has_mixer() const { return detail::holds_part(mixer); }
  [[nodiscard]] bool has_feed_forward() const { return detail::holds_part(feed_forward); }

  [[nodiscard]] std::vector<Param> params() const {
    check_settings();
    std::vector<Param> all;
    const auto append = [&](const auto& part) {
      for (Param& param : params_of(part)) all.push_back(std::move(param));
    };
    append(before_mixer);
    detail::visit_part(mixer, append);
    append(after_mixer);
    append(before_feed_forward);
    detail::visit_part(feed_forward, append);
    append(after_feed_forward);
    if (!output_scale.empty()) {
      all.push_back({.name = output_scale,
                     .shape = {1},
                     .init = Init::ones(),
                     .group = {.frozen = true},
                     .is_constant = true});
    }
    return all;
  }

  /// Returns a block with the same norms and settings, and these parts.
  template <class OtherMixer, class OtherFeedForward>
  [[nodiscard]] Block<OtherMixer, OtherFeedForward> with(OtherMixer other_mixer,
                                                         OtherFeedForward other_feed_forward) const {
    return {.before_mixer = before_mixer,
            .mixer = std::move(other_mixer),
            .after_mixer = after_mixer,
            .before_feed_forward = before_feed_forward,
            .feed_forward = std::move(other_feed_forward),
            .after_feed_forward = after_feed_forward,
            .long_context = long_context,
            .output_scale = output_scale};
  }

  /// A block converts to one whose variants can hold its parts, as `DenseBlock` does to `AnyBlock`.
  template <class WiderMixer, class WiderFeedForward>
    requires std::convertible_to<Mixer, WiderMixer> && std::convertible_to<FeedForward, WiderFeedForward>
  operator Block<WiderMixer, WiderFeedForward>() const {
    return with<WiderMixer, WiderFeedForward>(mixer, feed_forward);
  }

  /// The columns that its parts declare.
  [[nodiscard]] std::vector<Column> columns() const {
    const auto declared = [](const auto& part) { return columns_of(part); };
    std::vector<Column> all = detail::visit_part(mixer, declared);
    detail::merge_columns(all, detail::visit_part(feed_forward, declared));
    return all;
  }

  // The block passes on these three optional members of `Layer` from its feed-forward part.
  [[nodiscard]] Index auxiliary_size() const {
    return detail::visit_part(feed_forward, [](const auto& part) { return detail::auxiliary_size(part); });
  }
  [[nodiscard]] bool needs_whole_step() const {
    return detail::visit_part(feed_forward, [](const auto& part) { return detail::needs_whole_step(part); });
  }
  [[nodiscard]] bool has_stages() const {
    return detail::visit_part(feed_forward, [](const auto& part) { return detail::has_stages(part); });
  }

  /// A feed-forward part treats each token alone, so only the mixer must say that it decodes.
  [[nodiscard]] bool decodes() const {
    return !has_mixer() || detail::visit_part(mixer, [](const auto& part) { return detail::decodes(part); });
  }

  template <class Stream, class T>
  void forward(ForwardPass<Stream, T>& pass) const {
    if (pass.stage == Stage::second) {
      second_branch_forward(pass);
    } else {
      detail::visit_part(mixer, [&, this](const auto& part) { this->forward_from_mixer(part, pass); });
    }
  }

  template <class Stream, class T>
  void backward(BackwardPass<Stream, T>& pass) const {
    if (pass.stage == Stage::second) {
      second_branch_backward(pass);
    } else {
      detail::visit_part(mixer, [&, this](const auto& part) { this->backward_to_mixer(part, pass); });
    }
  }

 private:
  void check_settings() const {
    detail::require(
        long_context.threshold > 0 && long_context.tile_tokens > 0 && long_context.head_groups > 0,
        "long context: threshold ", long_context.threshold, ", tile ", long_context.tile_tokens,
        " and head groups ", long_context.head_groups, " must be positive");
    detail::require(has_mixer() || has_feed_forward(), "a block needs a mixer or a feed-forward part");
    detail::require(has_mixer() || !(before_mixer.acts() || after_mixer.acts()),
                    "a block without a mixer cannot have before_mixer or after_mixer; reset them to {}");
    detail::require(has_feed_forward() || !(before_feed_forward.acts() || after_feed_forward.acts()),
                    "a block without a feed-forward part cannot have before_feed_forward or "
                    "after_feed_forward; reset them to {}");
  }

  /// Whether this call runs the feed-forward part too. If it does not, its output is `middle`.
  [[nodiscard]] bool runs_second_branch(Stage stage) const {
    return stage == Stage::whole && has_feed_forward();
  }

  /// Runs the first branch, and in a whole pass the second one too.
  template <class Part, class Stream, class T>
  void forward_from_mixer(const Part& part, ForwardPass<Stream, T>& pass) const {
    // 1. The mixer sees all tokens at once.
    MixerInput<T> input(pass, before_mixer, long_context);
    const auto state = part.start(pass, input);

    // 2. All that follows treats each token alone, so it takes one run of tokens at a time.
    const bool continues = runs_second_branch(pass.stage);
    for (const TokenRun& run : input.runs()) {
      ForwardPass<Stream, T> run_pass = pass;
      run_pass.output = run(pass.output);
      compute_middle(part, run_pass, state, run, continues ? Matrix<T>{} : run_pass.output);
      if (continues) second_branch_forward(run_pass);
      pass.saved = run_pass.saved;  // The next run saves its activations behind these.
    }
    if (!has_feed_forward() && !output_scale.empty()) scale_output(pass, pass.output, pass.output);
  }

  /// Without a mixer, `middle` is the block's input.
  template <class Stream, class T>
  void forward_from_mixer(const NoPart& /*part*/, ForwardPass<Stream, T>& pass) const {
    if (pass.stage == Stage::first) {
      combine(pass.stream, pass.output, 1, pass.input);
      return;
    }
    const MixerInput<T> input(pass, before_mixer, long_context);
    for (const TokenRun& run : input.runs()) {
      ForwardPass<Stream, T> run_pass = pass;
      detail::narrow_to(run, run_pass);
      run_pass.output = run(pass.output);
      second_branch_forward(run_pass);
      pass.saved = run_pass.saved;
    }
  }

  /// Goes back through the second branch, in a whole pass, and then through the first.
  template <class Part, class Stream, class T>
  void backward_to_mixer(const Part& part, BackwardPass<Stream, T>& pass) const {
    // 1. The mixer recomputes what was not saved.
    MixerInput<T> input(pass, before_mixer, long_context);
    const auto state = part.start(pass, input);

    // 2. `input_grad` gets the gradient of `middle`, and `mixed_grad` that of the mixer's output. The two are
    //    the same matrix unless a norm or a scale follows the mixer.
    const bool continues = runs_second_branch(pass.stage);
    if (!has_feed_forward() && !output_scale.empty()) {
      scale_output(pass, pass.input_grad, pass.output_grad);
    } else if (!continues) {
      combine(pass.stream, pass.input_grad, 1, pass.output_grad);
    }
    const Matrix<T> mixed_grad = after_mixer.acts() ? pass.temporary(pass.input.cols) : pass.input_grad;
    if (continues || after_mixer.acts()) {
      for (const TokenRun& run : input.runs()) {
        BackwardPass<Stream, T> run_pass = pass;
        const Matrix<T> mixed = compute_middle(part, run_pass, state, run);
        run_pass.output_grad = run(pass.output_grad);
        run_pass.input_grad = run(pass.input_grad);
        if (continues) second_branch_backward(run_pass);
        if (after_mixer.acts()) after_mixer.backward(run_pass, run(mixed_grad), run_pass.input_grad, mixed);
        pass.saved = run_pass.saved;
      }
    }

    // 3. The mixer adds the gradient of its branch to `input_grad`, which has that of the residual stream.
    BackwardPass<Stream, T> mixer_pass = pass;
    mixer_pass.output_grad = mixed_grad;
    part.backward(mixer_pass, state, input);
  }

  template <class Stream, class T>
  void backward_to_mixer(const NoPart& /*part*/, BackwardPass<Stream, T>& pass) const {
    if (pass.stage == Stage::first) {
      combine(pass.stream, pass.input_grad, 1, pass.output_grad);
      return;
    }
    const MixerInput<T> input(pass, before_mixer, long_context);
    for (const TokenRun& run : input.runs()) {
      BackwardPass<Stream, T> run_pass = pass;
      detail::narrow_to(run, run_pass);
      run_pass.output_grad = run(pass.output_grad);
      run_pass.input_grad = run(pass.input_grad);
      second_branch_backward(run_pass);
      pass.saved = run_pass.saved;
    }
  }

  /// Narrows the pass to one run, computes `middle` for that run, and makes it the pass's input. `middle` is
  /// written to the matrix given, if one is. Returns the result of the mixer's `finish`.
  template <class Part, class Stream, class T, class State>
  Matrix<T> compute_middle(const Part& part, Pass<Stream, T>& pass, const State& state, const TokenRun& run,
                           Matrix<T> middle = {}) const {
    detail::narrow_to(run, pass);
    const Matrix<const T> x = pass.input;
    // Without a norm behind it, the mixer adds the residual itself, and its result is `middle`.
    const bool has_norm = after_mixer.acts();
    const Kept<T> mixed = has_norm || middle.empty() ? pass.keep(3, x.cols) : Kept<T>{middle, true};
    if (mixed.missing) part.finish(pass, state, run, mixed.value, has_norm ? Matrix<const T>{} : x);
    if (middle.empty()) middle = has_norm ? pass.temporary(x.cols) : mixed.value;
    if (has_norm) detail::add_normalized(pass, middle, after_mixer, mixed.value, x);
    pass.input = middle;
    return mixed.value;
  }

  /// The pass's input is `middle`.
  template <class Stream, class T>
  void second_branch_forward(ForwardPass<Stream, T>& pass) const {
    detail::visit_part(feed_forward,
                       [&, this](const auto& part) { this->second_branch(part).forward(pass); });
    if (!output_scale.empty()) scale_output(pass, pass.output, pass.output);
  }

  /// The pass's input is `middle`, whose gradient this sets.
  template <class Stream, class T>
  void second_branch_backward(BackwardPass<Stream, T>& pass) const {
    if (!output_scale.empty()) pass.output_grad = scale_output(pass, pass.input_grad, pass.output_grad);
    detail::visit_part(feed_forward,
                       [&, this](const auto& part) { this->second_branch(part).backward(pass); });
  }

  template <class Part>
  [[nodiscard]] detail::FeedForwardBranch<Part> second_branch(const Part& part) const {
    return {before_feed_forward, part, after_feed_forward};
  }

  /// Sets y = x * output_scale, and returns y.
  template <class Stream, class T>
  Matrix<T> scale_output(const Pass<Stream, T>& pass, Matrix<T> y, ConstMatrix<T> x) const {
    const auto scale = pass.weights[pass.weights.layout().number(output_scale, "")];
    for_each_pack(pass.stream, y.rows, y.cols, detail::ScaleByWeight<T>{y, x, scale});
    return y;
  }
};

using DenseBlock = Block<Attention, Mlp>;
using SparseBlock = Block<Attention, Experts>;
using DeltaBlock = Block<GatedDelta, Mlp>;
using SparseDeltaBlock = Block<GatedDelta, Experts>;

}  // namespace megatrain
