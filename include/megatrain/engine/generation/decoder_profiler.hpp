// Measures a decoder by running its passes dry, as step/profiler.hpp does for a training step. So no layer
// declares what it stores in the cache, and the plan cannot disagree with the code.
#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "megatrain/engine/generation/decoder_pass.hpp"
#include "megatrain/engine/step/dry_images.hpp"
#include "megatrain/engine/step/prediction_batch.hpp"
#include "megatrain/memory/owned_buffers.hpp"

namespace megatrain::detail {

/// Throws InvalidArgument, with the cause, for a model that cannot generate.
inline DecoderModel decoder_model(const Workload& workload) {
  DecoderModel model{.vocabulary = workload.vocabulary(),
                     .width = workload.width(),
                     .type = workload.groups.type(),
                     .tower = workload.tower};
  for (Index tile = 0; tile < workload.tiles(); ++tile) {
    const LayerTraits& traits = view_of(workload.traits)[tile];
    model.has_stages.push_back(traits.has_stages);
    if (traits.decodes || tile <= workload.tower.layers || tile + 1 == workload.tiles()) continue;
    const std::vector<Param>& params = view_of(workload.layouts)[tile].params();
    throw InvalidArgument(concat(
        "the model cannot generate: the layer of tile ", tile,
        params.empty() ? std::string() : concat(", which has '", params.front().name, "',"),
        " does not say that it decodes. Give it, or its mixer, a member `bool decodes() const`, once it "
        "treats each token alone or finds the earlier ones in `pass.cache`"));
  }
  for (const Column& column : prediction_columns(workload)) {
    require(column.optional, "the model cannot generate: a layer needs the column '", column.name,
            "', which prompts do not have; declare it as optional, or use predict");
    model.columns.push_back({.declared = column});
  }
  return model;
}

/// What one pass takes. Both lists have an entry for each tile.
struct PassCost {
  Index scratch_bytes = 0;
  std::vector<Work> work{};
  std::vector<CacheSizes> cache{};
};

/// Gives the costs of any shape of decoder, and runs each kind of pass only once.
class DecoderProfiler {
 public:
  /// Runs a pass dry, and returns each tile's work.
  using DryRun =
      std::function<std::vector<Work>(const DecoderModel&, const DecoderSizes&, const DecoderBuffers&,
                                      const PassInputs&, const DecoderPassOptions&)>;

  /// The workload is copied, so it must not own this profiler yet.
  DecoderProfiler(Workload workload, DryRun dry_run)
      : workload_(std::move(workload)), dry_run_(std::move(dry_run)) {}

  DecoderCosts costs(const DecoderShape& shape) {
    const DecoderModel model = decoder_model(workload_);
    const DecoderSizes sizes = DecoderSizes::of(shape);

    // 1. Measure a full batch alone, and a full prefill alone.
    const Index packed = std::min(sizes.longest_row, DecoderSizes::packed_row);
    std::vector<Index> full_rows(static_cast<std::size_t>(sizes.prefill_tokens / packed), packed);
    if (sizes.prefill_tokens % packed > 0) full_rows.push_back(sizes.prefill_tokens % packed);
    const PassCost& decode = cost_of(model, sizes, sizes.sequences, {});
    const PassCost& prefill = cost_of(model, sizes, 0, full_rows, /*runs_tower=*/true);

    // 2. The scratch must suffice for both together, and for a row of each length. A longer row can need
    //    less, because a block takes it in pieces.
    Index scratch_bytes = cost_of(model, sizes, sizes.sequences, full_rows).scratch_bytes;
    scratch_bytes = std::max(scratch_bytes, prefill.scratch_bytes);
    for (const Index length : sizes.row_lengths())
      scratch_bytes = std::max(scratch_bytes, cost_of(model, sizes, 0, {length}).scratch_bytes);

    // 3. Count the buffers.
    Sizers sizers;
    const DecoderBuffers buffers(sizers, model, sizes, decode.cache, scratch_bytes);
    Index token_bytes = 0;
    for (const CacheSizes& layer : decode.cache) token_bytes += layer.token_bytes;
    return {.device_bytes = sizers.device.used_bytes(),
            .host_bytes = sizers.host.used_bytes(),
            .cache_bytes = buffers.cache_bytes,
            .bytes_per_cached_token = token_bytes,
            .page_tokens = sizes.page_tokens,
            .decode = decode.work,
            .prefill = prefill.work,
            .cache = decode.cache,
            .scratch_bytes = scratch_bytes};
  }

 private:
  template <class U>
  static DeviceView<U> phantom(Index size) {
    return phantom_memory<Space::device>().as<U>().first(size);
  }

  /// The pass has so many decoding rows, and rows of prefill of these lengths. If it `runs_tower`, that gets
  /// all the images that the decoder has room for. Fewer never need more scratch.
  const PassCost& cost_of(const DecoderModel& model, const DecoderSizes& sizes, Index decoding_rows,
                          const std::vector<Index>& row_lengths, bool runs_tower = false) {
    const Index tower_tokens = runs_tower ? sizes.images.tokens : 0;
    const std::tuple key(sizes.longest, sizes.images.tokens_per_image, tower_tokens, decoding_rows,
                         row_lengths);
    if (const auto found = known_.find(key); found != known_.end()) return found->second;

    // Each row is filled with prompts of the greatest length.
    PassInputs inputs{.rule = phantom<const SamplingRule>(1),
                      .decoding_pages = phantom<const Token>(decoding_rows),
                      .requests = phantom<const DrawRequest>(std::max<Index>(decoding_rows, 1))};
    Index tokens = 0;
    std::deque<DryImages> images;
    const auto dry_images = [&](Index image_tokens, Index length) -> const DryImages& {
      const ImageLimits limits{image_tokens, sizes.images.tokens_per_image};
      return images.emplace_back(model.tower, limits, 1, length, model.width);
    };
    if (tower_tokens > 0) inputs.images = dry_images(tower_tokens, tower_tokens).staged();
    const auto add_micro_batch = [&](CachePhase phase, Sequences sequences, Index samples) {
      sequences.positions = phantom<const Token>(sequences.tokens());
      sequences.padding = phantom<const Token>(sequences.tokens());
      sequences.device_starts = phantom<const Token>(sequences.starts.size);
      if (sizes.images.tokens > 0) {
        // A row of prefill starts with one image.
        const Index room = phase == CachePhase::prefill ? sequences.length : 0;
        sequences = dry_images(std::min(room, sizes.images.tokens_per_image), room).in_text(sequences);
      }
      inputs.micro_batches.push_back({tokens, phase, sequences, phantom<const Token>(samples)});
      tokens += sequences.tokens();
    };
    if (decoding_rows > 0)
      add_micro_batch(CachePhase::decode, {.count = decoding_rows, .length = 1}, decoding_rows);
    std::vector<std::vector<Token>> starts_of_rows;
    starts_of_rows.reserve(row_lengths.size());
    for (const Index length : row_lengths) {
      std::vector<Token>& starts = starts_of_rows.emplace_back();
      for (Index start = 0; start < length; start += sizes.longest)
        starts.push_back(static_cast<Token>(start));
      starts.push_back(static_cast<Token>(length));
      add_micro_batch(CachePhase::prefill, {.count = 1, .length = length, .starts = view_of(starts)},
                      count(starts) - 1);
      inputs.drawing_tokens = phantom<const Token>(inputs.requests.size);
    }
    inputs.tokens = phantom<Token>(tokens);
    inputs.positions = phantom<const Token>(tokens);
    inputs.padding = phantom<const Token>(tokens);

    PassCost cost{.cache = std::vector<CacheSizes>(static_cast<std::size_t>(model.tiles()))};
    Sizers sizers;
    DecoderBuffers buffers(sizers, model, sizes, cost.cache, 0);
    buffers.scratch = phantom_memory<Space::device>();
    cost.work = dry_run_(model, sizes, buffers, inputs,
                         {.table_rows = inputs.tokens,
                          .scratch_peak = &cost.scratch_bytes,
                          .measured_cache = view_of(cost.cache)});
    return known_.emplace(key, std::move(cost)).first->second;
  }

  Workload workload_;
  DryRun dry_run_;
  std::map<std::tuple<Index, Index, Index, Index, std::vector<Index>>, PassCost> known_;
};

/// Returns a `DecoderProfiler::DryRun` of any model's calls, which the result keeps alive.
template <Scalar T>
DecoderProfiler::DryRun dry_decoder(std::shared_ptr<const ModelCalls<DryStream, T>> calls,
                                    std::vector<Layout> layouts, bool tied, KernelChoices kernels) {
  return [calls = std::move(calls), layouts = std::move(layouts), tied, kernels](
             const DecoderModel& model, const DecoderSizes& sizes, const DecoderBuffers& buffers,
             const PassInputs& inputs, const DecoderPassOptions& options) {
    const T* const phantom = phantom_memory<Space::device>().as<const T>().data;
    DryStream stream(kernels);
    DecoderPass<DryStream, T> pass(stream, *calls, model, sizes, buffers, inputs, options);
    std::vector<Work> work;
    for (const Layout& layout : layouts) {
      BoundTile<T> tile{.index = count(work), .weights = Tile<const T>(layout, phantom)};
      if (tied && tile.index + 1 == count(layouts)) {
        const Tile<const T> table(layouts.front(), phantom);
        tile.table = table[0];
        tile.tied_rows = table.trained_rows();
      }
      stream = DryStream(kernels);
      pass.run(tile);
      work.push_back(stream.work());
    }
    return work;
  };
}

/// Works as `make_workload` does, and sets `decoder_costs` too. Nothing runs until those are asked for.
template <Scalar T, class M>
Workload make_generating_workload(const M& model, const std::vector<StateFormat>& optimizer_formats,
                                  const TrainerOptions& options, KernelChoices kernels, int ranks) {
  Workload workload = make_workload<T>(model, optimizer_formats, options, kernels, ranks);
  struct OwnCalls {
    explicit OwnCalls(const M& original) : copy(original), calls(copy) {}

    M copy;
    ModelCallsFor<M, DryStream, T> calls;
  };
  const auto own = std::make_shared<OwnCalls>(model);
  const std::shared_ptr<const ModelCalls<DryStream, T>> calls(own, &own->calls);
  const auto profiler = std::make_shared<DecoderProfiler>(
      workload, dry_decoder<T>(calls, workload.layouts, workload.tied, kernels));
  workload.decoder_costs = std::bind_front(&DecoderProfiler::costs, profiler);
  return workload;
}

}  // namespace megatrain::detail
