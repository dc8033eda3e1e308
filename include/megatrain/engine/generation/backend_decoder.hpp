// Runs a decoder's passes on a backend. All its work is on the compute stream, in this order:
//
//   | upload n | pass n: layers, head, sampling | download n | upload n + 1 | pass n + 1 ...
//
// The host queues pass n + 1 before it waits for download n, so the device never waits for the host.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "megatrain/engine/generation/decoder.hpp"
#include "megatrain/engine/generation/decoder_profiler.hpp"
#include "megatrain/engine/generation/generation_passes.hpp"

namespace megatrain::detail {

/// Owns the placement of the weights, and the decoder's buffers, which lie in the memory that it leaves.
template <Backend B, Scalar T>
class BackendDecoder final : public DecoderDevice {
 public:
  using Stream = typename B::Stream;

  /// `idle_memory` is the trainer's. All arguments but the forecast must outlive it.
  BackendDecoder(B& backend, StreamedPassesBase<B, T>& passes, const ModelCalls<Stream, T>& calls,
                 const Workload& workload, const GenerationForecast& forecast,
                 DeviceView<std::byte> idle_memory)
      : calls_(&calls),
        model_(decoder_model(workload)),
        sizes_(DecoderSizes::of(forecast.plan.shape)),
        costs_(workload.decoder_costs(forecast.plan.shape)),
        passes_(backend, passes, workload, forecast, idle_memory),
        buffers_(backend, passes_.memory(), model_, sizes_, costs_.cache, costs_.scratch_bytes),
        image_feed_(buffers_->images),
        images_uploaded_(backend.make_event()),
        pending_{Pending{.done = backend.make_event()}, Pending{.done = backend.make_event()}} {}

  BackendDecoder(const BackendDecoder&) = delete;
  BackendDecoder& operator=(const BackendDecoder&) = delete;
  ~BackendDecoder() override { passes_.finish(); }

  /// The host can look up a token's row of the table only when it knows the token.
  [[nodiscard]] bool runs_ahead() const override { return !passes_.needs_host_tokens(); }

  void queue(const ScheduledPass& pass, const SamplingRule& rule, bool returns_logits) override {
    const std::size_t set = queued_ % DecoderBuffers::host_sets;
    Pending& pending = pending_.at(set);
    Stream& stream = passes_.stream();
    pending.turns = count(pass.turns());
    pending.logits.assign(static_cast<std::size_t>(returns_logits ? pending.turns * model_.vocabulary : 0),
                          0);

    // 1. Upload the inputs. The batch is padded to one of a few sizes, each of which has its graph.
    const bool only_decodes = pass.rows.empty();
    const Index requests = passes_.padded_batch(std::max<Index>(pending.turns, 1));
    Index decoding_rows = only_decodes ? requests : 0;
    if (!pass.decoding.empty()) decoding_rows = passes_.padded_batch(count(pass.decoding));
    const PassLists lists(pass, sizes_, model_.tower.shape.grid, decoding_rows, requests);
    Mirrored<std::byte> staged = buffers_->inputs.at(set);
    PassInputs inputs = lists.stage(staged, rule);
    copy(stream, staged.device, staged.host);
    inputs.images = upload(lists.images());
    DecoderPassOptions options{.table_rows = inputs.tokens, .logits = view_of(pending.logits)};
    if (passes_.needs_host_tokens()) options.table_rows = passes_.select_rows(lists.tokens());

    // 2. Go through the model. A pass that only decodes has the same kernels whenever it has as many rows.
    const auto run_layers = [&, this] {
      DecoderPass<Stream, T> layers(stream, *calls_, model_, sizes_, *buffers_, inputs, options);
      passes_.forward([&](const BoundTile<T>& tile) { layers.run(tile); }, pass.visits_tower);
    };
    if (only_decodes && !pass.visits_tower && !returns_logits) {
      passes_.replay(decoding_rows, run_layers);
    } else {
      run_layers();
    }

    // 3. Download the tokens.
    const Mirrored<DrawnToken> drawn = buffers_->drawn.at(set).first(pending.turns);
    copy(stream, drawn.host, drawn.device);
    stream.record(pending.done);
    ++queued_;
  }

  PassResults take_results() override {
    const std::size_t set = taken_++ % DecoderBuffers::host_sets;
    Pending& pending = pending_.at(set);
    pending.done.synchronize();
    const HostView<DrawnToken> drawn = buffers_->drawn.at(set).host.first(pending.turns);
    return {.drawn = {drawn.begin(), drawn.end()}, .logits = std::exchange(pending.logits, {})};
  }

  void abandon() override {
    taken_ = queued_;
    passes_.stream().synchronize();
  }

 private:
  /// A pass that was queued.
  struct Pending {
    typename B::Event done;
    Index turns = 0;
    std::vector<float> logits{};
  };

  /// Pixels are large, so they have only one set of pinned memory. Its last upload came at the start of a
  /// pass, and so is done long before the device needs the next one.
  StagedImages upload(std::span<const PlacedImage> images) {
    if (images.empty()) return {};
    images_uploaded_.synchronize();
    const ImageFeed::Staged staged = image_feed_.stage(0, images, /*positions=*/{});
    for (const Mirrored<std::byte>& list : staged.uploads) copy(passes_.stream(), list.device, list.host);
    passes_.stream().record(images_uploaded_);
    return staged.images;
  }

  const ModelCalls<Stream, T>* calls_;
  DecoderModel model_;
  DecoderSizes sizes_;
  DecoderCosts costs_;
  GenerationPasses<B, T> passes_;
  BorrowingBuffers<B, DecoderBuffers> buffers_;
  ImageFeed image_feed_;
  typename B::Event images_uploaded_;
  std::array<Pending, DecoderBuffers::host_sets> pending_;
  std::size_t queued_ = 0;  // These two count passes.
  std::size_t taken_ = 0;
};

}  // namespace megatrain::detail
