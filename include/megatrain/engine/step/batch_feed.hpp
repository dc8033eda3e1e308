// Checks a batch, cuts it into micro-batches, and sends its numbers to the device.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <span>
#include <vector>

#include "megatrain/core/batch.hpp"
#include "megatrain/engine/step/step_buffers.hpp"
#include "megatrain/engine/streamed_passes.hpp"

namespace megatrain::detail {

inline void check_batch(const Batch& batch, const Workload& w) {
  require(batch.length == w.options.seq_len && batch.sequences >= 1 && batch.sequences <= w.global_batch_size,
          "the batch has ", batch.sequences, " sequences of ", batch.length,
          " tokens, but the trainer takes 1 to ", w.global_batch_size, " of ", w.options.seq_len);
  const auto size = static_cast<std::size_t>(batch.sequences * batch.length);
  require(batch.tokens.size() == size && batch.targets.size() == size &&
              (batch.positions.empty() || batch.positions.size() == size),
          "a batch of ", size, " tokens has ", batch.tokens.size(), " tokens, ", batch.targets.size(),
          " targets and ", batch.positions.size(), " positions");
  require(batch.weights.empty() || batch.weights.size() == size, "a batch of ", size, " tokens has ",
          batch.weights.size(), " weights");
  for (const float weight : batch.weights)
    require(std::isfinite(weight), "a token's weight cannot be ", weight);
  const Index vocabulary = w.vocabulary();
  for (std::size_t i = 0; i < size; ++i) {
    require(batch.tokens[i] >= 0 && batch.tokens[i] < vocabulary, "token ", batch.tokens[i], " at index ", i,
            " of the batch is outside the vocabulary of ", vocabulary);
    require(batch.targets[i] >= no_target && batch.targets[i] < vocabulary, "target ", batch.targets[i],
            " at index ", i, " of the batch is outside the vocabulary of ", vocabulary);
    if (batch.positions.empty() || batch.positions[i] == 0) continue;
    require(static_cast<Index>(i) % batch.length != 0 && batch.positions[i] == batch.positions[i - 1] + 1,
            "position ", batch.positions[i], " at index ", i,
            " of the batch neither starts a sample nor continues one");
  }
}

/// In a batch that has padding, that is the samples without targets.
inline void mark_padding(HostView<Token> marks, const Batch& batch) {
  bool has_target = false;
  for (Index i = marks.size - 1, end = marks.size; i >= 0; --i) {
    has_target = has_target || view_of(batch.targets)[i] != no_target;
    if (batch.positions.empty() ? i % batch.length != 0 : view_of(batch.positions)[i] != 0) continue;
    std::fill(&marks[i], marks.data + end, has_target ? 0 : 1);
    has_target = false;
    end = i;
  }
}

/// Lists the tokens that have targets, padded to one of a few lengths, as each length is a shape of product
/// to choose a kernel for. Returns that length, or 0 if the list would spare nothing.
inline Index list_targets(HostView<Token> rows, HostView<const Token> targets) {
  Index size = 0;
  for (Token i = 0; i < targets.size; ++i) {
    if (targets[i] != no_target) rows[size++] = i;
  }
  std::fill(rows.begin() + size, rows.end(), -1);
  size = round_up(std::max<Index>(size, 1), targets.size >= 2048 ? 128 : 1);
  return size < targets.size ? size : 0;
}

struct MicroBatch {
  Index first_token;
  Sequences sequences;
  DeviceView<const Token> tokens, weight_rows, gradient_rows, targets;
  DeviceView<const float> loss_weights;  // Empty if the batch has none.
  DeviceView<const Token> target_rows;
};

using Wave = std::span<const MicroBatch>;

/// Its micro-batches' numbers for each token lie end to end.
inline Sequences whole_wave(Wave wave) {
  Sequences all{.length = wave[0].sequences.length};
  for (const MicroBatch& micro : wave) all.count += micro.sequences.count;
  all.positions = {wave[0].sequences.positions.data, all.tokens()};
  all.padding = {wave[0].sequences.padding.data, wave[0].sequences.padding.empty() ? 0 : all.tokens()};
  return all;
}

/// The lists in `StepBuffers::numbers`, one after another. All but the last have a number for each token.
struct BatchColumns {
  enum : Index { ids, weight_rows, gradient_rows, targets, positions, padding, target_rows, starts };
  /// An evaluation has no gradient, so it marks its correct tokens in that list's place.
  static constexpr Index correct = gradient_rows;
};

/// The last batch's work must be done. `passes` has selected the batch's rows. Its last `filler` tokens
/// count as padding.
template <class Passes>
void feed_batch(Passes& passes, const StepBuffers& buffers, const Batch& batch, Index filler,
                Index micro_batch, std::vector<MicroBatch>& parts) {
  using Column = BatchColumns;
  const Index size = count(batch.tokens);
  const HostView<Token> host = buffers.host_numbers;
  const Index weighted = buffers.loss_weights.empty() ? 0 : count(batch.weights);
  std::copy_n(batch.weights.begin(), weighted, buffers.host_loss_weights.begin());
  const HostView<Token> marks = host.slice(Column::padding * size, size);
  if (batch.padding > 0) mark_padding(marks, batch);
  if (batch.padding == 0 && filler > 0)
    std::fill(std::fill_n(marks.begin(), size - filler, 0), marks.end(), 1);
  Index end = Column::starts * size;
  parts.clear();
  for (Index first = 0; first < size; first += micro_batch * batch.length) {
    const Index tokens = std::min(micro_batch * batch.length, size - first);
    const Index first_start = end;
    for (Index i = first; i < first + tokens; ++i) {
      const auto at = static_cast<std::size_t>(i);
      const auto position =
          batch.positions.empty() ? static_cast<Token>(i % batch.length) : batch.positions[at];
      host[Column::ids * size + i] = batch.tokens[at];
      host[Column::weight_rows * size + i] = passes.weight_row(batch.tokens[at]);
      host[Column::gradient_rows * size + i] = passes.gradient_row(batch.tokens[at]);
      host[Column::targets * size + i] = batch.targets[at];
      host[Column::positions * size + i] = position;
      if (position == 0) host[end++] = static_cast<Token>(i - first);
    }
    host[end++] = static_cast<Token>(tokens);
    const auto column = [&](Index which) { return buffers.numbers.slice(which * size + first, tokens); };
    const Index listed = list_targets(host.slice(Column::target_rows * size + first, tokens),
                                      view_of(batch.targets).slice(first, tokens));
    parts.push_back(
        {first,
         {tokens / batch.length, batch.length, column(Column::positions),
          host.slice(first_start, end - first_start), buffers.numbers.slice(first_start, end - first_start),
          batch.padding + filler > 0 ? column(Column::padding) : DeviceView<Token>{}},
         column(Column::ids),
         column(Column::weight_rows),
         column(Column::gradient_rows),
         column(Column::targets),
         weighted > 0 ? buffers.loss_weights.slice(first, tokens) : DeviceView<float>{},
         column(Column::target_rows).first(listed)});
  }
  auto& pipeline = PassAccess::timed_pipeline(passes);
  pipeline.queue_upload("batch", -1, buffers.numbers.first(end), host.first(end));
  copy(pipeline.upload, buffers.loss_weights.first(weighted), buffers.host_loss_weights.first(weighted));
  pipeline.mark_upload_wait();
  pipeline.order(pipeline.upload, pipeline.compute);
}

}  // namespace megatrain::detail
