// What kernels see of the cache with which a model generates text. pass_cache.hpp says how a layer gets it.
//
// Each sequence that is being generated has a *slot*, which is a small number. The cache has two kinds of
// memory for it. Rows for its tokens, such as keys and values, lie in *pages*, which the slot's row of the
// page table lists. Memory of a fixed size, such as a recurrence's state, lies at the slot's own number.
#pragma once

#include <cstddef>
#include <cstdint>

#include "megatrain/core/view.hpp"

namespace megatrain {

/// The slot of a sample that only fills a batch. Nothing is read from the cache for it, or written there.
inline constexpr Token no_slot = -1;

enum class CachePhase : std::uint8_t {
  none,  ///< The pass has no cache, as in training.
  /// The pass has whole prompts, packed as in training. Each starts at position 0, so the pass only writes to
  /// the cache, whose memory may hold anything before.
  prefill,
  /// The pass has one new token of each sequence: `Sequences::count` rows of length 1, without `starts`. All
  /// earlier tokens are in the cache. What is launched depends only on the number of rows and on the host's
  /// numbers in `CachedSequences`, so a CUDA graph of the pass stays valid when the device's numbers change.
  decode,
};

/// The sequences of one pass, and where they lie in the cache. It is the same for all layers.
struct CachedSequences {
  /// The fused kernels take pages whose number of tokens is a multiple of this.
  static constexpr Index fused_page_tokens = 16;

  CachePhase phase = CachePhase::none;
  Index page_tokens = fused_page_tokens;  ///< It is the same in all passes on one cache.
  /// No sequence ever has more tokens than this. It is the same in all passes on one cache.
  Index max_length = 0;
  /// The slot of each sample of a prefill, in the order of `Sequences::starts`, or that of each row of a
  /// decoding step. No slot occurs twice, except for `no_slot`, whose positions must still be valid ones.
  DeviceView<const Token> slots{};
  /// The token at position p of slot s lies in page `page_table(s, p / page_tokens)`. Only the entries up to
  /// the pass's positions are read. Sequences may share the pages to which they no longer write.
  Matrix<const Token> page_table{};
  /// For each slot, the number of tokens that its sequence may reach. LongRoPE chooses its factors by that,
  /// so it must not change after the prefill.
  DeviceView<const Token> final_lengths{};
};

/// A row of `cols` numbers for each token of each sequence. With a window, a sequence has only its last
/// `ring_rows` tokens, in a ring at its slot, and takes no pages.
template <class T>
struct CachedRows {
  T* data = nullptr;
  Index cols = 0;
  Index row_stride = 0;    ///< Elements from one token to the next.
  Index block_stride = 0;  ///< Elements from one page to the next, or from one slot's ring to the next.
  int page_tokens = 0;
  int ring_rows = 0;  ///< It is 0 if the rows lie in pages.
  Matrix<const Token> page_table{};

  /// Returns the token's row, as a matrix of one row.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Matrix<T> row(Token slot, Token position) const {
    const Index block = ring_rows > 0 ? slot : page_table(slot, position / page_tokens);
    const Index within = position % (ring_rows > 0 ? ring_rows : page_tokens);
    return {data + block * block_stride + within * row_stride, 1, cols, row_stride};
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE CachedRows slice_cols(Index first, Index width) const {
    CachedRows part = *this;
    part.data += first;
    part.cols = width;
    return part;
  }
};

/// A matrix for each sequence.
template <class T>
struct CachedStates {
  T* data = nullptr;
  Index rows = 0;
  Index cols = 0;
  Index slot_stride = 0;  ///< Elements from one slot's matrix to the next.

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Matrix<T> operator[](Token slot) const {
    return {data + slot * slot_stride, rows, cols};
  }
};

/// Tells a kernel which tokens of a pass belong to which sequence, in a prefill and in a decoding step alike.
/// A *sample* is the tokens that one sequence has in the pass: its prompt, or its one new token.
struct CachedSamples {
  DeviceView<const Token> slots{};          ///< Each sample's slot.
  DeviceView<const Token> starts{};         ///< It is empty in a decoding step, where each token is a sample.
  DeviceView<const Token> positions{};      ///< Each token's position in its sequence.
  DeviceView<const Token> final_lengths{};  ///< See `CachedSequences` for this and the next.
  Index max_length = 0;

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index count() const { return slots.size; }

  /// Returns the sample's first token. Its tokens end where those of the next sample begin.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index first_token(Index sample) const {
    return starts.empty() ? sample : starts[sample];
  }

  /// Whether the sample goes on from what the cache has. Otherwise it starts a sequence.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE bool continues(Index sample) const {
    return positions[first_token(sample)] > 0;
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index sample_of(Index token) const {
    if (starts.empty()) return token;
    Index low = 0;
    Index high = count();
    while (high - low > 1) {
      const Index middle = (low + high) / 2;
      if (starts[middle] <= token) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

}  // namespace megatrain
