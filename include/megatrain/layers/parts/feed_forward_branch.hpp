// The second residual branch of a `Block`:
//
//   y = x + after(part(before(x)))
#pragma once

#include "megatrain/layers/layer.hpp"
#include "megatrain/layers/parts/normalization.hpp"
#include "megatrain/layers/parts/part_variant.hpp"

namespace megatrain::detail {

/// Refers to a block's feed-forward part and to its two norms, for the length of one call. The type depends
/// on the part alone, so all blocks with that part share its code.
template <class Part>
struct FeedForwardBranch {
  const Normalization& before;
  const Part& part;
  const Normalization& after;

  template <class Stream, class T>
  void forward(ForwardPass<Stream, T>& pass) const {
    const Matrix<const T> residual = pass.input;
    normalize_input(pass);
    const auto state = part.start(pass);
    if (after.acts()) {
      add_normalized(pass, pass.output, after, part_output(pass, state), residual);
    } else {
      // NOLINTNEXTLINE(cppcoreguidelines-slicing): a part takes a copy, so that its scratch is given back.
      part.finish(pass, state, pass.output, residual);
    }
  }

  template <class Stream, class T>
  void backward(BackwardPass<Stream, T>& pass) const {
    // 1. The part recomputes what was not saved. Its input's gradient will overwrite that input.
    BackwardPass<Stream, T> part_pass = pass;
    part_pass.input_grad = normalize_input(part_pass);
    const auto state = part.start(part_pass);

    // 2. The gradient goes back through the norm behind the part. A mere scale does not need its input.
    if (after.acts()) {
      const Matrix<T> output = after.present() ? part_output(part_pass, state) : Matrix<T>{};
      const Matrix<T> output_grad = part_pass.temporary(part_pass.input.cols);
      after.backward(part_pass, output_grad, part_pass.output_grad, output);
      part_pass.output_grad = output_grad;
    }

    // 3. It goes through the part and the norm before it, which adds the residual stream's gradient.
    part.backward(part_pass, state);
    before.backward(part_pass, pass.input_grad, part_pass.input_grad, pass.input, pass.output_grad);
    pass.saved = part_pass.saved;
  }

 private:
  /// Replaces the pass's input with its normalised form, and returns that.
  template <class Stream, class T>
  Matrix<T> normalize_input(Pass<Stream, T>& pass) const {
    const Matrix<T> normalized = pass.temporary(pass.input.cols);
    before.forward(pass, normalized, pass.input);
    pass.input = normalized;
    return normalized;
  }

  /// Returns the part's output without the residual. A norm behind the part needs it again in the backward
  /// pass. It is small and costly to recompute, so it is saved from level 1 on. A part with segments saves it
  /// at every level, because each segment is uploaded only once in a backward pass.
  template <class Stream, class T, class State>
  Matrix<T> part_output(Pass<Stream, T>& pass, const State& state) const {
    const Index cols = pass.input.cols;
    const int save_level = has_stages(part) ? 0 : 1;
    const Kept<T> output = after.present() ? pass.keep_matrix(save_level, pass.input.rows, cols)
                                           : Kept<T>{pass.temporary(cols), true};
    if (output.missing) part.finish(pass, state, output.value, Matrix<const T>{});
    return output.value;
  }
};

/// Without a part, the branch passes the residual stream on.
template <>
struct FeedForwardBranch<NoPart> {
  FeedForwardBranch(const Normalization& /*before*/, const NoPart& /*part*/, const Normalization& /*after*/) {
  }

  template <class Stream, class T>
  static void forward(ForwardPass<Stream, T>& pass) {
    combine(pass.stream, pass.output, 1, pass.input);
  }

  template <class Stream, class T>
  static void backward(BackwardPass<Stream, T>& pass) {
    combine(pass.stream, pass.input_grad, 1, pass.output_grad);
  }
};

}  // namespace megatrain::detail
