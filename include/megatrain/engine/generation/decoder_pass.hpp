// One pass through a model that generates. It is layer-major: the decoding rows and all rows of prefill go
// through a layer before the next is bound, so streamed weights cross the link once for all of them.
//
// The same code runs on a device and in the dry run that sizes its memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "megatrain/engine/generation/decoder_buffers.hpp"
#include "megatrain/engine/step/model_calls.hpp"
#include "megatrain/engine/streaming/bound_tile.hpp"
#include "megatrain/ops/select_rows.hpp"

namespace megatrain::detail {

/// What differs from one run of a pass to another, besides its inputs.
struct DecoderPassOptions {
  DeviceView<const Token> table_rows{};  ///< Each token's row in the table, as that is bound.
  /// If it is not empty, it gets the logits of as many requests as it has room for.
  HostView<float> logits{};
  // A dry run gives these two. The first follows the most scratch in use, and the second gets what each tile
  // asks of the cache.
  Index* scratch_peak = nullptr;
  HostView<CacheSizes> measured_cache{};
};

/// Call `run` for every tile, in order. A pass without images may leave out those of the tower. It only
/// queues work, and leaves the tokens in `DecoderBuffers::drawn`.
template <class Stream, Scalar T>
class DecoderPass {
 public:
  /// All arguments but the options must outlive it.
  DecoderPass(Stream& stream, const ModelCalls<Stream, T>& calls, const DecoderModel& model,
              const DecoderSizes& sizes, const DecoderBuffers& buffers, const PassInputs& inputs,
              const DecoderPassOptions& options)
      : stream_(stream),
        calls_(calls),
        model_(model),
        sizes_(sizes),
        buffers_(buffers),
        inputs_(inputs),
        options_(options),
        current_(buffers.hidden_states[0].as<T>().data, inputs.tokens.size, model.width),
        next_(buffers.hidden_states[1].as<T>().data, inputs.tokens.size, model.width) {}

  void run(const BoundTile<T>& tile) {
    if (tile.index == 0) {
      update_tables();
      embed(tile);
    } else if (model_.tower.contains(tile.index)) {
      forward_patches(tile);
    } else if (tile.index + 1 < model_.tiles()) {
      forward(tile);
    } else {
      return draw(tile);
    }
    if (const std::optional<Index> feature = model_.tower.feature_after(tile.index))
      insert_feature(stream_, current_, inputs_.images, *feature);
  }

 private:
  [[nodiscard]] Scratch scratch() const { return Scratch(buffers_.scratch, options_.scratch_peak); }
  [[nodiscard]] PassColumns columns(Index tokens) const { return {view_of(model_.columns), tokens}; }

  void update_tables() {
    if (!inputs_.decoding_pages.empty()) {
      const DeviceView<const Token> slots = inputs_.micro_batches.front().slots;
      stream_.for_each(slots.size,
                       ContinueSequences{inputs_.tokens, slots, inputs_.positions, inputs_.decoding_pages,
                                         buffers_.tables, sizes_.page_tokens});
    }
    if (inputs_.starts.empty()) return;
    stream_.for_each_row(inputs_.starts.size, buffers_.tables.pages.cols,
                         StartSequences{inputs_.starts, inputs_.tokens, inputs_.prefill_pages,
                                        inputs_.rule.data, buffers_.tables, sizes_.page_tokens});
  }

  void embed(const BoundTile<T>& table) {
    EmbedPass<Stream, T> pass{.stream = stream_,
                              .scratch = scratch(),
                              .rows = options_.table_rows,
                              .table = table.weights[0],
                              .output = current_,
                              .tokens = inputs_.tokens,
                              .trained_rows = table.weights.trained_rows(),
                              .columns = columns(current_.rows)};
    calls_.embed(pass);
  }

  /// The patches' hidden states have two slots, which the tower's layers read and write in turns.
  void forward_patches(const BoundTile<T>& tile) {
    const StagedImages& images = inputs_.images;
    if (images.empty()) return;
    const auto states_after = [&, this](Index layers) {
      const Index bytes = buffers_.images.patch_slot_bytes;
      const DeviceView<std::byte> slot = buffers_.images.patch_states.slice(layers % 2 * bytes, bytes);
      return Matrix<T>(slot.as<T>().data, images.patches.tokens(), model_.tower.shape.width);
    };
    ForwardPass<Stream, T> pass =
        pass_of(tile, images.patches, states_after(tile.index - 1), states_after(tile.index));
    pass.images = images.for_pass<T>();
    calls_.forward(tile.index, pass);
  }

  void forward(const BoundTile<T>& tile) {
    // 1. Each micro-batch goes through the layer, or through its first stage, with the layer's cache.
    const bool has_stages = model_.has_stages[static_cast<std::size_t>(tile.index)];
    for (const CachedMicroBatch& micro : inputs_.micro_batches) {
      call_layer(tile, has_stages ? Stage::first : Stage::whole, micro.first_token, micro.sequences,
                 cache_of(tile.index, micro));
    }
    std::swap(current_, next_);

    // 2. The other samples of each prompt get their copies of what its prefill has written.
    if (inputs_.has_forks) {
      const CachePools& pools = view_of(buffers_.cache)[tile.index];
      for (const ForkSequences& fork : {ForkSequences{pools.pages, true, inputs_.starts},
                                        ForkSequences{pools.slots, false, inputs_.starts}}) {
        if (fork.units() > 0) stream_.for_each(inputs_.starts.size * fork.units(), fork);
      }
    }

    // 3. A second stage takes all tokens at once, so that it binds each of its segments only once.
    if (!has_stages) return;
    const Sequences all{
        .count = current_.rows, .length = 1, .positions = inputs_.positions, .padding = inputs_.padding};
    call_layer(tile, Stage::second, 0, all, PassCache());
    std::swap(current_, next_);
  }

  [[nodiscard]] PassCache cache_of(Index tile, const CachedMicroBatch& micro) const {
    const CachedSequences sequences{.phase = micro.phase,
                                    .page_tokens = sizes_.page_tokens,
                                    .max_length = sizes_.longest,
                                    .slots = micro.slots,
                                    .page_table = buffers_.tables.pages,
                                    .final_lengths = buffers_.tables.final_lengths};
    if (options_.measured_cache.empty()) return {sequences, view_of(buffers_.cache)[tile]};
    return PassCache::measuring(sequences, buffers_.scratch.data, options_.measured_cache[tile]);
  }

  /// fp8 is off. Its scales would make a sequence depend on its batch, and rounding the weights in each pass
  /// would cost more than the products save.
  [[nodiscard]] ForwardPass<Stream, T> pass_of(const BoundTile<T>& tile, const Sequences& sequences,
                                               Matrix<T> input, Matrix<T> output) const {
    return {{.stream = stream_,
             .scratch = scratch(),
             .saved = {},
             .sequences = sequences,
             .weights = tile.weights,
             .input = input,
             .fp8 = {.is_off = true}},
            output};
  }

  void call_layer(const BoundTile<T>& tile, Stage stage, Index first_token, const Sequences& sequences,
                  const PassCache& cache) {
    const Index tokens = sequences.tokens();
    ForwardPass<Stream, T> pass = pass_of(tile, sequences, current_.slice_rows(first_token, tokens),
                                          next_.slice_rows(first_token, tokens));
    pass.stage = stage;
    pass.columns = columns(tokens);
    pass.cache = cache;
    calls_.forward(tile.index, pass);
  }

  /// The logits of a large batch would be its largest matrix, so they exist only for a chunk at a time.
  void draw(const BoundTile<T>& head) {
    const Index requests = inputs_.requests.size;
    Matrix<const T> last_states = current_;
    if (!inputs_.drawing_tokens.empty()) {
      const Matrix<T> gathered(next_.data, requests, model_.width);
      gather_rows(stream_, gathered, last_states, inputs_.drawing_tokens);
      last_states = gathered;
    }
    for (Index first = 0; first < requests; first += DecoderSizes::logit_rows) {
      const Index rows = std::min(DecoderSizes::logit_rows, requests - first);
      PredictPass<Stream, T> pass{.stream = stream_,
                                  .scratch = scratch(),
                                  .weights = head.weights,
                                  .table = head.table,
                                  .input = last_states.slice_rows(first, rows),
                                  .tied_rows = head.tied_rows,
                                  .columns = columns(rows)};
      const Matrix<float> logits = pass.scratch.template aligned_matrix<float>(rows, model_.vocabulary);
      calls_.predict(pass, logits);
      draw_tokens(stream_, buffers_.drawn[0].device.slice(first, rows), logits,
                  inputs_.requests.slice(first, rows), inputs_.rule, buffers_.tables.history);

      const Index returned_rows = std::min(rows, options_.logits.size / logits.cols - first);
      for (Index row = 0; row < returned_rows; ++row) {
        copy(stream_, options_.logits.slice((first + row) * logits.cols, logits.cols),
             logits.slice_rows(row, 1).flat());
      }
    }
  }

  Stream& stream_;
  const ModelCalls<Stream, T>& calls_;
  const DecoderModel& model_;
  const DecoderSizes& sizes_;
  const DecoderBuffers& buffers_;
  const PassInputs& inputs_;
  DecoderPassOptions options_;
  Matrix<T> current_;  // The hidden states of all tokens of the pass.
  Matrix<T> next_;
};

}  // namespace megatrain::detail
