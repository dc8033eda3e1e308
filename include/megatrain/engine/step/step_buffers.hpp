// The memory of a training step, besides that of the streamed passes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "megatrain/engine/step/workload.hpp"

namespace megatrain::detail {

/// Built on sizers by the planner, and on arenas by the trainer.
struct StepBuffers {
  /// Per token: its id, its row in the table's weights and in its gradient, its target, its position, whether
  /// it is padding; and room for it among those with targets, to start a sample and to end a micro-batch.
  static constexpr Index numbers_per_token = 9;

  struct Stash {
    Tier tier = Tier::device;
    int level = 0;
    Index part_bytes = 0;       // For one micro-batch.
    Index record_bytes = 0;     // The same; or, for a layer with stages, for one wave.
    View<std::byte> records{};  // For one wave.
  };

  DeviceView<std::byte> scratch;
  DeviceView<std::byte> hidden;                        // A wave's states or their gradients, and one spare.
  Index hidden_bytes = 0;                              // For each.
  std::vector<Stash> stashes;                          // For each tile. The first and last save nothing.
  std::vector<DeviceView<std::byte>> gradient_memory;  // For each tile. It may be the stash's too.
  int stash_depth;
  DeviceView<std::byte> stash_slots;
  DeviceView<Token> numbers;
  HostView<Token> host_numbers;
  DeviceView<float> results;  // Each token's loss, or one token's logits.
  HostView<float> host_results;
  DeviceView<float> loss_weights, auxiliary;
  HostView<float> host_loss_weights, host_auxiliary;

  template <class Arenas>
  StepBuffers(Arenas& arenas, const Workload& w, const Plan& plan, const Profile& profile)
      // Records of micro-batches are smaller than weights and must bridge their upload, so their ring is
      // deeper.
      : stashes(plan.tiles.size()), stash_depth(w.has_stages ? plan.ring_depth : 2 * plan.ring_depth - 1) {
    auto& device = arenas.device;
    auto& host = arenas.host;
    const Index wave = w.wave_size(plan);
    const bool training = w.groups.training();
    Index most_scratch = 0;
    Index slot = 0;
    for (Index i = 0; i < w.tiles(); ++i) {
      const TilePlan& tile = plan.tiles[static_cast<std::size_t>(i)];
      const TileCost& cost = profile.cost(i, tile.save_level);
      // Evaluation saves nothing, whatever the plan says.
      most_scratch =
          std::max({most_scratch, profile.cost(i, 0).forward_scratch, training ? cost.scratch : 0});
      const Index bytes = training ? cost.wave_saved_bytes(wave) : 0;
      const Index on_device = tile.activations == Tier::device ? bytes : 0;
      const Index gradients = w.shared_gradient_bytes(plan, i);
      const auto shared = device.template allocate<std::byte>(
          gradients >= on_device ? "gradients" : "saved activations", std::max(gradients, on_device));
      gradient_memory.push_back(shared.first(gradients));
      if (bytes == 0) continue;
      Stash& stash = stashes[static_cast<std::size_t>(i)];
      stash = {tile.activations, tile.save_level, cost.saved_bytes,
               cost.has_stages ? bytes : cost.saved_bytes, shared.first(on_device)};
      if (tile.activations == Tier::device) continue;
      stash.records = host.template allocate<std::byte>("saved activations", bytes);
      slot = std::max(slot, stash.record_bytes);
    }
    scratch = device.template allocate<std::byte>("scratch", most_scratch);
    stash_slots = device.template allocate<std::byte>("activation ring", stash_depth * slot);
    const Index state_bytes = plan.micro_batch * w.options.seq_len * w.width() * size_of(w.groups.type());
    hidden_bytes = round_up(state_bytes, Ledger<Space::device>::alignment);
    hidden = device.template allocate<std::byte>("hidden states", (wave + 1) * hidden_bytes);
    numbers = device.template allocate<Token>("batch", numbers_per_token * w.tokens());
    host_numbers = host.template allocate<Token>("batch", numbers.size);
    results = device.template allocate<float>("batch", std::max(w.tokens(), w.vocabulary()));
    host_results = host.template allocate<float>("batch", results.size);
    loss_weights = device.template allocate<float>("batch", training ? w.tokens() : 0);
    host_loss_weights = host.template allocate<float>("batch", loss_weights.size);
    auxiliary = device.template allocate<float>("batch", w.auxiliary_starts.back());
    host_auxiliary = host.template allocate<float>("batch", auxiliary.size);
  }

  [[nodiscard]] StreamingOptions lend_to(StreamingOptions options) const {
    if (!options.gradient_memory.empty()) options.gradient_memory = gradient_memory;
    return options;
  }
};

}  // namespace megatrain::detail
