// The memory of a training step, besides the weights, gradients and optimizer state, which the streamed
// passes own: saved activations, scratch, hidden states, and the batch with its results.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "megatrain/engine/step/fp8_buffers.hpp"
#include "megatrain/engine/step/image_buffers.hpp"
#include "megatrain/engine/step/workload.hpp"

namespace megatrain::detail {

/// Where one layer's saved activations wait between a wave's forward pass and its backward pass. They lie
/// there as records. A record is what one micro-batch saves or, if the layer has stages, what the wave saves.
struct SavedRecords {
  Tier tier = Tier::device;
  int level = 0;
  Index micro_batch_bytes = 0;  // What one micro-batch saves; in a layer with stages, in the first stage.
  Index record_bytes = 0;
  View<std::byte> memory{};  // The records of one wave, one after another.
};

/// Views of all that memory. The planner builds them on arenas that only count, and the trainer on real ones,
/// so a plan's bytes are those that are allocated. The arenas own the memory.
struct StepBuffers {
  /// `BatchFeed` makes seven lists with an index for each token. Its last list, of the samples' starts and
  /// the micro-batches' ends, has at most two entries for each token.
  static constexpr Index indices_per_token = 7 + 2;

  std::vector<SavedRecords> saved;  // For each tile. The input layer and the head save nothing.
  /// For each tile, the memory of `Workload::shared_gradient_bytes`, which may be that of its records too.
  std::vector<DeviceView<std::byte>> gradient_memory;
  int record_ring_depth = 0;          // The slots of the ring through which records on the host pass.
  DeviceView<std::byte> record_ring;  // Each slot fits the largest such record.

  DeviceView<std::byte> scratch;        // The layers use it, one after another.
  bool scratch_is_ample = false;        // This is the plan's `ample_scratch`, for which the scratch is sized.
  DeviceView<std::byte> hidden_states;  // It has a slot for each micro-batch of a wave, and one spare slot.
  Index hidden_slot_bytes = 0;

  Mirrored<Token> indices;       // The lists of `BatchFeed`, for this rank's whole shard of the batch.
  Mirrored<float> results;       // Each token's loss, or one token's logits.
  Mirrored<float> loss_weights;  // One for each token. It is empty if the model is frozen.
  Mirrored<float> auxiliary;     // The layers' auxiliary sums.
  /// For each of `Workload::columns`, the rows of one wave. A column can be as wide as the hidden states, and
  /// a step has several waves just when the hidden states of the whole batch would be too much.
  std::vector<Mirrored<std::byte>> columns;

  Fp8Buffers fp8;
  ImageBuffers images;  // Those of one wave.

  template <class Arenas>
  StepBuffers(Arenas& arenas, const Workload& workload, const Plan& plan, const Profile& profile)
      : fp8(arenas.device, workload, plan, profile), images(arenas, image_sizes(workload, plan)) {
    const Index largest_host_record = allocate_records(arenas, workload, plan, profile);
    scratch = arenas.device.template allocate<std::byte>("scratch", scratch_bytes(workload, plan, profile));
    scratch_is_ample = plan.ample_scratch;

    // The records of micro-batches are smaller than a tile's weights, and must keep the device busy while
    // those are uploaded on the same stream. So their ring is deeper than the weights' ring.
    record_ring_depth = workload.has_stages ? plan.ring_depth : 2 * plan.ring_depth - 1;
    record_ring = arenas.device.template allocate<std::byte>("activation ring",
                                                             record_ring_depth * largest_host_record);

    const Index hidden_elements = plan.micro_batch * workload.options.seq_len * workload.width();
    hidden_slot_bytes =
        round_up(hidden_elements * size_of(workload.groups.type()), Ledger<Space::device>::alignment);
    hidden_states = arenas.device.template allocate<std::byte>(
        "hidden states", (workload.wave_size(plan) + 1) * hidden_slot_bytes);

    const Index tokens = workload.tokens();
    indices = allocate_mirrored<Token>(arenas, "batch", indices_per_token * tokens);
    results = allocate_mirrored<float>(arenas, "batch", std::max(tokens, workload.vocabulary()));
    loss_weights = allocate_mirrored<float>(arenas, "batch", workload.groups.training() ? tokens : 0);
    auxiliary = allocate_mirrored<float>(arenas, "batch", workload.auxiliary_starts.back());
    const Index column_rows = std::min(tokens, workload.wave_tokens(plan));
    for (const Column& column : workload.columns)
      columns.push_back(
          allocate_mirrored<std::byte>(arenas, "columns", column_rows * column_row_bytes(column)));
  }

  /// Replaces the phantom memory in the options that `Workload::streaming_options` gave, and adds the passes'
  /// working memory.
  [[nodiscard]] StreamingOptions with_memory(StreamingOptions options, DeviceView<std::byte> working) const {
    if (!options.gradient_memory.empty()) options.gradient_memory = gradient_memory;
    options.working_memory = working;
    return options;
  }

 private:
  static ImageSizes image_sizes(const Workload& workload, const Plan& plan) {
    return {.tower = workload.tower,
            .room = ImageRoom::of(workload.image_limits(), plan.micro_batch),
            .micro_batches = workload.wave_size(plan),
            .text_tokens = plan.micro_batch * workload.options.seq_len,
            .text_width = workload.width(),
            .type = workload.groups.type()};
  }

  /// The most scratch that any layer needs, in a step or in an evaluation.
  static Index scratch_bytes(const Workload& workload, const Plan& plan, const Profile& profile) {
    const bool training = workload.groups.training();
    Index most = 0;
    for (Index tile = 0; tile < workload.tiles(); ++tile) {
      // An evaluation saves nothing, so it runs at level 0 whatever the plan says.
      most = std::max(most, profile.cost(tile, 0).forward_scratch_bytes);
      const int level = view_of(plan.tiles)[tile].save_level;
      if (training) most = std::max(most, profile.cost(tile, level).scratch_bytes);
    }
    return most;
  }

  /// Fills `saved` and `gradient_memory`. Returns the bytes of the largest record that lies on the host.
  template <class Arenas>
  Index allocate_records(Arenas& arenas, const Workload& workload, const Plan& plan, const Profile& profile) {
    const bool training = workload.groups.training();
    const Index wave_size = workload.wave_size(plan);
    Index largest_host_record = 0;
    saved.resize(plan.tiles.size());
    for (Index tile = 0; tile < workload.tiles(); ++tile) {
      const TilePlan& tile_plan = view_of(plan.tiles)[tile];
      const TileCost& cost = profile.cost(tile, tile_plan.save_level);
      const Index wave_bytes = training ? cost.wave_saved_bytes(wave_size) : 0;
      const bool on_device = tile_plan.activations == Tier::device;

      // One allocation serves the records on the device and the retained gradients. The larger names it.
      const Index device_bytes = on_device ? wave_bytes : 0;
      const Index gradient_bytes = workload.shared_gradient_bytes(plan, tile);
      const DeviceView<std::byte> shared = arenas.device.template allocate<std::byte>(
          gradient_bytes >= device_bytes ? "gradients" : "saved activations",
          std::max(gradient_bytes, device_bytes));
      gradient_memory.push_back(shared.first(gradient_bytes));
      if (wave_bytes == 0) continue;

      SavedRecords& records = view_of(saved)[tile];
      records = {.tier = tile_plan.activations,
                 .level = tile_plan.save_level,
                 .micro_batch_bytes = cost.saved_bytes,
                 .record_bytes = cost.has_stages ? wave_bytes : cost.saved_bytes,
                 .memory = shared.first(device_bytes)};
      if (on_device) continue;
      records.memory = arenas.host.template allocate<std::byte>("saved activations", wave_bytes);
      largest_host_record = std::max(largest_host_record, records.record_bytes);
    }
    return largest_host_record;
  }
};

}  // namespace megatrain::detail
