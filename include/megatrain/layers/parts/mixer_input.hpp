// How a block works through long sequences, and hands its normalised input to its mixer.
//
// All but mixing treats each token alone. On long sequences that goes a run of tokens at a time, so that only
// the mixer's own results exist for all tokens at once. Otherwise there is one run.
#pragma once

#include <algorithm>
#include <vector>

#include "megatrain/layers/parts/normalization.hpp"

namespace megatrain {

/// When and how finely a block divides its work on long sequences.
struct LongContext {
  Index threshold = 32768;   ///< Sequences of more tokens than this are worked through in pieces.
  Index tile_tokens = 8192;  ///< In a run, for all but attention.
  Index head_groups = 8;     ///< Attention runs in this many parts at most, each of whole key/value heads.
};

/// Consecutive tokens of a micro-batch.
struct TokenRun {
  Index first = 0;
  Index count = 0;

  /// Its rows of a matrix that has one for every token.
  template <class T>
  Matrix<T> operator()(Matrix<T> all) const {
    return all.slice_rows(first, count);
  }
};

template <Scalar T>
class MixerInput {
 public:
  /// Made by a `Block`, whose `norm` must outlive it.
  template <class Stream>
  MixerInput(const Pass<Stream, T>& pass, const Normalization& norm, const LongContext& long_context)
      : norm_(&norm),
        // It goes by length alone, so that fewer sequences never need more scratch.
        in_pieces_(pass.sequences.length > long_context.threshold),
        head_groups_(in_pieces_ ? long_context.head_groups : 1) {
    const Index size = in_pieces_ ? long_context.tile_tokens : pass.input.rows;
    for (Index first = 0; first < pass.input.rows; first += size)
      runs_.push_back({first, std::min(size, pass.input.rows - first)});
  }

  [[nodiscard]] bool in_pieces() const { return in_pieces_; }
  [[nodiscard]] Index head_groups() const { return head_groups_; }
  [[nodiscard]] const std::vector<TokenRun>& runs() const { return runs_; }

  /// Calls `use(pass, run)` for each run, with a pass whose input is the run's, normalised.
  template <class Stream, class Use>
  void forward(Pass<Stream, T>& pass, Use use) {
    if (!in_pieces_) whole_ = normalized(pass, runs_.front());
    for (const TokenRun& run : runs_) {
      Pass<Stream, T> own = pass;
      own.input = normalized(own, run);
      use(own, run);
    }
  }

  /// Likewise. `use` sets its pass's `input_grad`, which lies where its input does. That is taken back
  /// through the norm, and added to the block's.
  template <class Stream, class Use>
  void backward(const BackwardPass<Stream, T>& pass, Use use) const {
    for (const TokenRun& run : runs_) {
      BackwardPass<Stream, T> own = pass;
      own.input = own.input_grad = normalized(own, run);
      use(own, run);
      norm_->backward(own, run(pass.input_grad), own.input_grad, run(pass.input), run(pass.input_grad));
    }
  }

 private:
  template <class Stream>
  Matrix<T> normalized(Pass<Stream, T>& pass, const TokenRun& run) const {
    if (!whole_.empty()) return whole_;
    const auto y = pass.scratch.template matrix<T>(run.count, pass.input.cols);
    norm_->forward(pass, y, run(pass.input));
    return y;
  }

  const Normalization* norm_;
  bool in_pieces_;
  Index head_groups_;
  std::vector<TokenRun> runs_;
  Matrix<T> whole_{};  // With one run, it lasts from the first product to that product's gradient.
};

}  // namespace megatrain
