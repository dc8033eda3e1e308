// Packed samples on fused kernels that take only rows of one length. Samples of like length are copied into
// the rows of a group, with zeros behind each. With a zero output gradient those add to no other gradient. In
// causal attention no token sees them either, so only attention without a mask tells the kernels where each
// sample ends.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <vector>

#include "megatrain/core/attention.hpp"
#include "megatrain/core/pack.hpp"
#include "megatrain/core/scratch.hpp"
#include "megatrain/ops/sinks.hpp"

namespace megatrain::detail {

struct SampleGroup {
  static constexpr int most_rows = 32;

  struct Sample {
    Token start;
    Token length;
  };

  Index rows = 0;
  Index length = 0;
  Pack<Sample, most_rows> samples{};  // A row that is left over has an empty one.

  [[nodiscard]] Index tokens() const { return rows * length; }

  /// The micro-batch's token that lies at a place of the group, or -1.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index token(Index place) const {
    const int row = static_cast<int>(place) / static_cast<int>(length);
    const Index within = place - row * length;
    return within < samples[row].length ? samples[row].start + within : -1;
  }
};

/// The group for samples of the greatest length. No other has more tokens. About 4,096 keep a GPU busy.
inline Sequences largest_group(const AttentionShape& shape, const Sequences& sequences) {
  const Index length = greater<Index>(fused_sample_length(shape, sequences), 128);
  const Index rows = sequences.count * ceil_div(sequences.length, length);
  return {.count = greater<Index>(lesser(4096 / length, rows), 1), .length = length};
}

/// The longest sample that is left gives a group its shape, and the next longest fill it.
inline std::vector<SampleGroup> group_samples(const AttentionShape& shape, const Sequences& sequences) {
  std::vector<SampleGroup::Sample> samples;
  for (Index i = 0; i < sequences.samples(); ++i)
    samples.push_back({sequences.starts[i], sequences.starts[i + 1] - sequences.starts[i]});
  std::ranges::stable_sort(samples, std::greater{}, &SampleGroup::Sample::length);
  const Sequences largest = largest_group(shape, sequences);
  std::vector<SampleGroup> groups;
  for (auto next = samples.begin(); next != samples.end();) {
    SampleGroup& group = groups.emplace_back();
    group.length = lesser(padded_length(next->length), largest.length);
    group.rows = lesser<Index>(largest.tokens() / group.length, SampleGroup::most_rows);
    for (int row = 0; row < group.rows && next != samples.end(); ++row) group.samples[row] = *next++;
  }
  return groups;
}

template <bool Gathers>
struct MoveGroupRows {
  SampleGroup group;
  Matrix<bf16> padded;
  Matrix<bf16> packed;

  MEGATRAIN_HOST_DEVICE void operator()(Index place, Index col) const {
    const Index token = group.token(place);
    if constexpr (Gathers) {
      write_pack(&padded(place, col), pack_size,
                 token < 0 ? Pack<bf16>{} : read_pack<pack_size>(&packed(token, col), pack_size));
    } else if (token >= 0) {
      write_pack(&packed(token, col), pack_size, read_pack<pack_size>(&padded(place, col), pack_size));
    }
  }
};

struct MoveGroupSums {
  SampleGroup group;
  LogSums padded;
  LogSums packed;
  bool gathers;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const {
    const Index place = i / padded.heads;
    const Index head = i % padded.heads;
    const Index token = group.token(place);
    if (gathers) padded(place, head) = token < 0 ? 0 : packed(token, head);
    if (!gathers && token >= 0) packed(token, head) = padded(place, head);
  }
};

/// A row that is left over counts as one token of zeros, so that no softmax is empty.
struct FillRowLengths {
  SampleGroup group;
  DeviceView<Token> lengths;

  MEGATRAIN_HOST_DEVICE void operator()(Index row) const {
    lengths[row] = greater<Token>(group.samples[static_cast<int>(row)].length, 1);
  }
};

/// Stands in for a stream's `fuses` and `fused_attention`. The call's log sums are ordered by token.
class PaddedAttention {
 public:
  /// It takes the same scratch whether or not the rows are packed.
  PaddedAttention(Scratch scratch, const FusedAttentionCall& call, KernelChoices choices)
      : packed_(call), padded_(call) {
    const Sequences largest = largest_group(call.shape, call.sequences);
    // A forward call has no gradients, so those take no memory.
    const auto like = [&](const Operand& packed) {
      return scratch.matrix<bf16>(largest.tokens(), packed.cols);
    };
    padded_.q = like(call.q);
    padded_.k = like(call.k);
    padded_.v = like(call.v);
    padded_.out = like(call.out);
    padded_.q_grad = like(call.q_grad);
    padded_.k_grad = like(call.k_grad);
    padded_.v_grad = like(call.v_grad);
    padded_.out_grad = like(call.out_grad);
    padded_.log_sums = scratch.vector<float>(largest.tokens() * call.shape.heads).data;
    if (call.shape.mask == AttentionMask::none) row_lengths_ = scratch.vector<Token>(SampleGroup::most_rows);
    padded_.workspace = scratch.vector<std::byte>(fused_workspace_bytes(call.shape, largest, choices));
  }

  /// Returns false, with nothing queued, unless the stream takes every group.
  template <class Stream>
  bool run(Stream& stream) const {
    const std::vector<SampleGroup> groups = group_samples(packed_.shape, packed_.sequences);
    const auto fuses = [&, this](const SampleGroup& group) { return stream.fuses(call_of(group)); };
    if (!std::ranges::all_of(groups, fuses)) return false;
    for (const SampleGroup& group : groups) run_group(stream, group);
    return true;
  }

 private:
  using Call = FusedAttentionCall;
  using Tensor = Operand Call::*;

  [[nodiscard]] Call call_of(const SampleGroup& group) const {
    Call call = padded_;
    call.sequences = {.count = group.rows, .length = group.length};
    if (!row_lengths_.empty()) call.row_lengths = row_lengths_.first(group.rows);
    return call;
  }

  template <class Stream>
  void run_group(Stream& stream, const SampleGroup& group) const {
    const bool backward = !packed_.out_grad.empty();
    const Index heads = packed_.shape.heads;
    const MoveGroupSums sums{
        group, {padded_.log_sums, heads, group.length, false}, {packed_.log_sums, heads, 0, true}, backward};
    if (!row_lengths_.empty()) stream.for_each(group.rows, FillRowLengths{group, row_lengths_});
    move<true>(stream, group, {&Call::q, &Call::k, &Call::v});
    if (backward) {
      move<true>(stream, group, {&Call::out, &Call::out_grad});
      stream.for_each(group.tokens() * heads, sums);
      stream.fused_attention(call_of(group));
      move<false>(stream, group, {&Call::q_grad, &Call::k_grad, &Call::v_grad});
    } else {
      stream.fused_attention(call_of(group));
      stream.for_each(group.tokens() * heads, sums);
      move<false>(stream, group, {&Call::out});
    }
  }

  template <bool Gathers, class Stream>
  void move(Stream& stream, const SampleGroup& group, std::initializer_list<Tensor> tensors) const {
    for (const Tensor tensor : tensors) {
      for_each_pack(
          stream, group.tokens(), (padded_.*tensor).cols,
          MoveGroupRows<Gathers>{group, matrix_of<bf16>(padded_.*tensor), matrix_of<bf16>(packed_.*tensor)});
    }
  }

  Call packed_;
  Call padded_;
  DeviceView<Token> row_lengths_{};
};

}  // namespace megatrain::detail
