// Stages a rank's shard of a batch in pinned memory, and cuts it into micro-batches and waves. This is host
// work alone. `StepRunner` queues the uploads.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "megatrain/engine/step/batch_shard.hpp"
#include "megatrain/engine/step/image_feed.hpp"
#include "megatrain/engine/step/micro_batch.hpp"
#include "megatrain/engine/step/step_buffers.hpp"

namespace megatrain::detail {

/// Gives the row that a token id has in the table's weights or in its gradient, as those are bound.
using TableRowOf = std::function<Token(Token)>;

/// Sets each token's mark to 1 if its sample has no target, and else to 0. In a batch that has padding, those
/// samples are the padding.
inline void mark_samples_without_targets(HostView<Token> marks, HostView<const Token> targets,
                                         HostView<const Token> positions) {
  Index sample_end = marks.size;
  bool has_target = false;
  for (Index i = marks.size - 1; i >= 0; --i) {
    has_target = has_target || targets[i] != no_target;
    if (positions[i] != 0) continue;
    std::fill(marks.begin() + i, marks.begin() + sample_end, has_target ? 0 : 1);
    sample_end = i;
    has_target = false;
  }
}

/// Lists the tokens that have targets, and fills the rest of `rows` with -1. Returns how much of the list the
/// head should use, or 0 if the list would spare it nothing. A long list is rounded up to one of a few
/// lengths, because each length is a new shape of matrix multiplication to choose a kernel for.
inline Index list_target_rows(HostView<Token> rows, HostView<const Token> targets) {
  Index listed = 0;
  for (Token i = 0; i < targets.size; ++i) {
    if (targets[i] != no_target) rows[listed++] = i;
  }
  std::fill(rows.begin() + listed, rows.end(), -1);
  const Index granularity = targets.size >= 2048 ? 128 : 1;
  const Index length = round_up(std::max<Index>(listed, 1), granularity);
  return length < targets.size ? length : 0;
}

/// The batch's own inputs are small, so they are staged once for the whole shard. Images, and the columns
/// that layers declare, can be large, so they are staged a wave at a time.
class BatchFeed {
 public:
  /// The buffers must outlive it.
  BatchFeed(const StepBuffers& buffers, const Workload& workload, const Plan& plan)
      : buffers_(&buffers),
        micro_batch_tokens_(plan.micro_batch * workload.options.seq_len),
        wave_size_(workload.wave_size(plan)),
        image_feed_(buffers.images) {
    for (const Column& column : workload.columns) device_columns_.push_back({.declared = column});
  }

  /// Stages all but the images and the declared columns. The batch must have passed `check_batch`, and must
  /// stay alive while its waves are under way. The work on the batch before it must be done. `weights` is
  /// empty, or has one for each token of the batch.
  void stage(const Batch& batch, const BatchShard& shard, HostView<const float> weights,
             const TableRowOf& weight_row_of, const TableRowOf& gradient_row_of) {
    shard_ = shard;
    images_ = &batch.images;
    stage_inputs(batch);
    stage_weights(weights);
    stage_padding(batch);
    const HostView<Token> tokens = list(List::tokens).host;
    std::transform(tokens.begin(), tokens.end(), list(List::weight_rows).host.begin(), weight_row_of);
    std::transform(tokens.begin(), tokens.end(), list(List::gradient_rows).host.begin(), gradient_row_of);
    find_declared_columns(batch);

    micro_batches_.clear();
    staged_indices_ = static_cast<Index>(List::sample_starts) * shard.tokens;
    for (Index first = 0; first < shard.tokens; first += micro_batch_tokens_)
      add_micro_batch(first, std::min(micro_batch_tokens_, shard.tokens - first), batch.length);
  }

  /// What `stage` has filled on the host, and the caller must upload.
  [[nodiscard]] Mirrored<Token> staged_indices() const { return buffers_->indices.first(staged_indices_); }
  [[nodiscard]] Mirrored<float> staged_weights() const {
    return buffers_->loss_weights.first(staged_weights_);
  }

  [[nodiscard]] std::vector<Wave> waves() const {
    std::vector<Wave> waves;
    for (Index first = 0; first < count(micro_batches_); first += wave_size_) {
      const Index size = std::min(wave_size_, count(micro_batches_) - first);
      waves.emplace_back(micro_batches_.data() + first, static_cast<std::size_t>(size));
    }
    return waves;
  }

  /// Stages a wave's images, and its rows of each declared column that the batch has. Returns what the caller
  /// must upload. The uploads of the wave before it must be done.
  [[nodiscard]] std::vector<Mirrored<std::byte>> stage_wave(Wave wave) {
    std::vector<Mirrored<std::byte>> staged = stage_images(wave);
    for (std::size_t i = 0; i < source_columns_.size(); ++i) {
      const ColumnView& source = source_columns_[i];
      if (source.bytes.empty()) continue;
      const Mirrored<std::byte> rows = buffers_->columns[i].first(wave_tokens(wave) * source.row_bytes());
      const Index shard_start = source.is_shard ? 0 : shard_.first_token;
      copy_column_rows(rows.host, source, shard_start + wave.front().first_token);
      staged.push_back(rows);
    }
    return staged;
  }

  /// Memory for `LossPass::correct`, with a mark for each token of the shard. Only an evaluation has those
  /// marks, and it has no gradient, so they take the place of the gradient's rows.
  [[nodiscard]] Mirrored<Token> correct_marks() const { return list(List::gradient_rows); }

 private:
  /// The lists in `StepBuffers::indices`. They lie end to end, so that one copy uploads them all. Each has an
  /// entry for every token of the shard, except for the last.
  enum class List : std::uint8_t {
    tokens,
    weight_rows,
    gradient_rows,
    targets,
    positions,
    padding,
    target_rows,
    sample_starts,  // For each micro-batch, the first token of each of its samples, and then its end.
  };
  static_assert(static_cast<Index>(List::sample_starts) + 2 == StepBuffers::indices_per_token);

  [[nodiscard]] Mirrored<Token> list(List which) const {
    return buffers_->indices.slice(static_cast<Index>(which) * shard_.tokens, shard_.tokens);
  }

  template <ColumnElement U>
  void copy_shard(HostView<U> to, HostView<const U> from) const {
    copy_column_rows(to.template as<std::byte>(), view_as_column("", from), shard_.first_token);
  }

  /// Filler repeats the batch's first token, in rows that are one sample each and have no targets.
  void stage_inputs(const Batch& batch) const {
    copy_shard(list(List::tokens).host, view_of(batch.tokens));

    const HostView<Token> targets = list(List::targets).host;
    copy_shard(targets, view_of(batch.targets));
    std::fill(targets.begin() + shard_.real_tokens, targets.end(), no_target);

    const HostView<Token> positions = list(List::positions).host;
    if (!batch.positions.empty()) copy_shard(positions, view_of(batch.positions));
    const Index given_positions = batch.positions.empty() ? 0 : shard_.real_tokens;
    for (Index i = given_positions; i < shard_.tokens; ++i)
      positions[i] = static_cast<Token>(i % batch.length);
  }

  void stage_weights(HostView<const float> weights) {
    // A frozen model has no memory for weights. Its losses are weighted on the host alone.
    const bool uploads = !weights.empty() && !buffers_->loss_weights.host.empty();
    staged_weights_ = uploads ? shard_.tokens : 0;
    if (!uploads) return;
    const HostView<float> staged = staged_weights().host;
    copy_shard(staged, weights);
    std::fill(staged.begin() + shard_.real_tokens, staged.end(), 0.0F);
  }

  void stage_padding(const Batch& batch) {
    has_padding_ = batch.padding > 0 || shard_.has_filler();
    const HostView<Token> marks = list(List::padding).host;
    if (batch.padding > 0) {
      mark_samples_without_targets(marks, list(List::targets).host, list(List::positions).host);
    } else if (shard_.has_filler()) {
      std::fill(marks.begin(), marks.begin() + shard_.real_tokens, 0);
      std::fill(marks.begin() + shard_.real_tokens, marks.end(), 1);
    }
  }

  /// Gives each micro-batch of the wave its images.
  std::vector<Mirrored<std::byte>> stage_images(Wave wave) {
    std::vector<Mirrored<std::byte>> uploads;
    for (std::size_t number = 0; number < wave.size(); ++number) {
      MicroBatch& micro = view_of(micro_batches_)[wave[number].first_token / micro_batch_tokens_];
      const Index tokens = micro.sequences.tokens();
      std::vector<PlacedImage> placed;
      for (const Image& image : *images_) {
        const Index row = image.first_token - shard_.first_token - micro.first_token;
        if (row >= 0 && row < tokens) placed.push_back({&image, row});
      }
      const ImageFeed::Staged staged =
          image_feed_.stage(number, placed, list(List::positions).host.slice(micro.first_token, tokens));
      micro.images = staged.images;
      micro.sequences.grid_positions = staged.grid_positions;
      micro.sequences.images = staged.ranges;
      uploads.insert(uploads.end(), staged.uploads.begin(), staged.uploads.end());
    }
    return uploads;
  }

  /// A column that the batch lacks is empty on both sides.
  void find_declared_columns(const Batch& batch) {
    const std::vector<ColumnView> given = all_columns(batch);
    source_columns_.clear();
    for (std::size_t i = 0; i < device_columns_.size(); ++i) {
      const ColumnView* source = find_column(given, device_columns_[i].declared.name);
      source_columns_.push_back(source != nullptr ? *source : ColumnView{});
      device_columns_[i].bytes = source != nullptr ? buffers_->columns[i].device : DeviceView<std::byte>{};
    }
  }

  /// Appends one micro-batch's `Sequences::starts` to the last list, and returns them.
  Mirrored<Token> add_sample_starts(HostView<const Token> positions) {
    const HostView<Token> indices = buffers_->indices.host;
    const Index begin = staged_indices_;
    for (Token i = 0; i < positions.size; ++i) {
      if (positions[i] == 0) indices[staged_indices_++] = i;
    }
    indices[staged_indices_++] = static_cast<Token>(positions.size);
    return buffers_->indices.slice(begin, staged_indices_ - begin);
  }

  /// The micro-batch has `tokens` of the shard's tokens, from `first` on, in rows of `length`.
  void add_micro_batch(Index first, Index tokens, Index length) {
    const auto own = [&, this](List which) { return list(which).slice(first, tokens); };
    const Mirrored<Token> starts = add_sample_starts(own(List::positions).host);
    const Index listed_targets = list_target_rows(own(List::target_rows).host, own(List::targets).host);
    const Index first_in_wave = first % (wave_size_ * micro_batch_tokens_);

    MicroBatch micro{.first_token = first,
                     .sequences = {.count = tokens / length,
                                   .length = length,
                                   .positions = own(List::positions).device,
                                   .starts = starts.host,
                                   .device_starts = starts.device},
                     .tokens = own(List::tokens).device,
                     .weight_rows = own(List::weight_rows).device,
                     .gradient_rows = own(List::gradient_rows).device,
                     .targets = own(List::targets).device,
                     .target_rows = own(List::target_rows).device.first(listed_targets),
                     .columns = PassColumns(view_of(device_columns_), 0).slice_rows(first_in_wave, tokens)};
    if (has_padding_) micro.sequences.padding = own(List::padding).device;
    if (staged_weights_ > 0) micro.loss_weights = buffers_->loss_weights.device.slice(first, tokens);
    micro_batches_.push_back(micro);
  }

  const StepBuffers* buffers_;
  Index micro_batch_tokens_;
  Index wave_size_;                           // Micro-batches.
  std::vector<DeviceColumn> device_columns_;  // For each declared column.
  ImageFeed image_feed_;

  // The remaining members describe the batch that was staged last.
  BatchShard shard_;
  const std::vector<Image>* images_ = nullptr;
  std::vector<ColumnView> source_columns_;  // For each declared column, its values in that batch.
  std::vector<MicroBatch> micro_batches_;
  Index staged_indices_ = 0;
  Index staged_weights_ = 0;
  bool has_padding_ = false;
};

}  // namespace megatrain::detail
