// How a block divides a long sequence into runs of tokens, and hands its normalised input to its mixer.
//
// Everything in a block but the mixing itself treats each token alone. On a long sequence that work takes one
// run of tokens at a time, so that only the mixer's own results exist for all tokens at once. A micro-batch
// of shorter sequences is a single run.
#pragma once

#include <algorithm>
#include <vector>

#include "megatrain/layers/parts/normalization.hpp"

namespace megatrain {

/// When and how finely a block divides its work on long sequences.
struct LongContext {
  Index threshold = 32768;   ///< A sequence of more tokens than this is divided.
  Index tile_tokens = 8192;  ///< The tokens in one run.
  /// Attention then takes its heads in at most this many groups, each with whole key/value heads.
  Index head_groups = 8;
};

/// Consecutive tokens of a micro-batch.
struct TokenRun {
  Index first = 0;
  Index count = 0;

  /// Returns the run's rows of a matrix that has one row for every token.
  template <class T>
  Matrix<T> operator()(Matrix<T> all) const {
    return all.slice_rows(first, count);
  }
};

namespace detail {

/// Leaves only the run's tokens in the pass's input, padding and columns.
template <class Stream, class T>
void narrow_to(const TokenRun& run, Pass<Stream, T>& pass) {
  pass.input = run(pass.input);
  pass.columns = pass.columns.slice_rows(run.first, run.count);
  auto& padding = pass.sequences.padding;
  if (!padding.empty()) padding = padding.slice(run.first, run.count);
}

}  // namespace detail

/// Gives a mixer the block's input behind the norm `before_mixer`, one run at a time. A `Block` makes one for
/// each pass. A mixer's first projection then reads:
///
///     input.forward(pass, [&](const Pass<Stream, T>& run_pass, const TokenRun& run) {
///       projection.forward(run_pass, run(projected), run_pass.input);
///     });
///
/// With several runs, the backward pass normalises each again instead of holding all in memory.
template <Scalar T>
class MixerInput {
 public:
  /// `norm` must outlive the object.
  template <class Stream>
  MixerInput(const Pass<Stream, T>& pass, const Normalization& norm, const LongContext& long_context)
      : norm_(&norm),
        in_pieces_(deciding_length(pass.sequences) > long_context.threshold),
        head_groups_(in_pieces_ ? long_context.head_groups : 1) {
    const Index run_tokens = in_pieces_ ? long_context.tile_tokens : pass.input.rows;
    for (Index first = 0; first < pass.input.rows; first += run_tokens)
      runs_.push_back({first, std::min(run_tokens, pass.input.rows - first)});
  }

  /// Whether the sequences are long enough to be divided.
  [[nodiscard]] bool in_pieces() const { return in_pieces_; }
  [[nodiscard]] Index head_groups() const { return head_groups_; }
  [[nodiscard]] const std::vector<TokenRun>& runs() const { return runs_; }

  /// Calls `use(run_pass, run)` for each run. The input of `run_pass` is that of the run, normalised.
  template <class Stream, class Use>
  void forward(Pass<Stream, T>& pass, Use use) {
    if (!in_pieces_) whole_ = normalized(pass);
    for (const TokenRun& run : runs_) {
      Pass<Stream, T> run_pass = pass;
      detail::narrow_to(run, run_pass);
      run_pass.input = normalized(run_pass);
      use(run_pass, run);
    }
  }

  /// Calls `use(run_pass, run)` likewise. `use` sets `run_pass.input_grad`, which shares its memory with
  /// `run_pass.input`. That gradient then goes back through the norm, and is added to `pass.input_grad`.
  template <class Stream, class Use>
  void backward(const BackwardPass<Stream, T>& pass, Use use) const {
    for (const TokenRun& run : runs_) {
      BackwardPass<Stream, T> run_pass = pass;
      detail::narrow_to(run, run_pass);
      run_pass.input_grad = normalized(run_pass);
      run_pass.input = run_pass.input_grad;
      use(run_pass, run);
      const Matrix<T> block_grad = run(pass.input_grad);
      norm_->backward(run_pass, block_grad, run_pass.input_grad, run(pass.input), block_grad);
    }
  }

 private:
  /// Returns a length that is the same in all micro-batches, so that a smaller one never needs more scratch.
  /// A tower's row grows with its images, so there the bound on a sample decides.
  static Index deciding_length(const Sequences& sequences) {
    return sequences.longest_sample > 0 ? sequences.longest_sample : sequences.length;
  }

  /// Returns the pass's input, normalised.
  template <class Stream>
  Matrix<T> normalized(Pass<Stream, T>& pass) const {
    if (!whole_.empty()) return whole_;
    const Matrix<T> result = pass.temporary(pass.input.cols);
    norm_->forward(pass, result, pass.input);
    return result;
  }

  const Normalization* norm_;
  bool in_pieces_;
  Index head_groups_;
  std::vector<TokenRun> runs_;
  Matrix<T> whole_{};  // With a single run, `backward` reuses what `forward` has normalised.
};

}  // namespace megatrain
