// Works out what each tile costs in one wave of a plan. group_times.hpp gives what its parameters cost, and
// this file adds the work of its layer (compute_time.hpp) and the travel of its saved activations.
//
// The host launches kernels while the device runs earlier ones, so the slower of the two sets the pace:
//
//   (L1)  a pass through a tile = max(the device's seconds, the host's seconds)
//
// A layer that loops over its experts makes the host wait for the router. The host then loses its lead, and
// (L1) holds for each of the layer's two stages alone.
#pragma once

#include <algorithm>

#include "megatrain/engine/planning/compute_time.hpp"
#include "megatrain/engine/planning/group_times.hpp"

namespace megatrain::detail {

/// Times the layers of one plan. The workload, the machine, the plan and the profile must outlive it.
class TileTimer {
 public:
  TileTimer(const Workload& workload, const Machine& machine, const Plan& plan, const Profile& profile,
            const BatchMakeup& makeup)
      : workload_(&workload),
        plan_(&plan),
        profile_(&profile),
        target_share_(makeup.target_share),
        wake_seconds_(launches_per_wake * machine.host_launch_seconds),
        compute_(workload, machine, makeup),
        tower_compute_(workload, machine, {}),
        tower_load_(workload.options, makeup) {
    const auto waves = static_cast<double>(plan.waves);
    const auto batch_size = static_cast<double>(workload.options.batch_size);
    micro_batches_ = {.count = static_cast<double>(workload.micro_batches(plan)) / waves,
                      .full = batch_size / static_cast<double>(plan.micro_batch) / waves};
    second_stage_ = {.count = 1, .full = micro_batches_.full / static_cast<double>(workload.wave_size(plan))};
  }

  /// Returns the whole costs of a wave, given those of its groups.
  [[nodiscard]] WaveTime with_layers(WaveTime wave) const {
    for (Index tile = 0; tile < workload_->tiles(); ++tile) add_layer(view_of(wave.tiles)[tile], tile);
    return wave;
  }

  /// Returns the seconds for which the tower's layers compute in a step.
  [[nodiscard]] double tower_seconds() const {
    double seconds = 0;
    for (Index tile = 1; tile <= workload_->tower.layers; ++tile) {
      TileTime time;
      add_layer(time, tile);
      seconds += time.forward.compute_seconds + time.backward.compute_seconds;
    }
    return seconds * static_cast<double>(plan_->waves);
  }

 private:
  /// A host that has slept until the device is idle needs as long as for so many launches to go on.
  static constexpr double launches_per_wake = 15;

  void add_layer(TileTime& time, Index tile) const {
    const TilePlan& tile_plan = view_of(plan_->tiles)[tile];
    const TileCost& cost = profile_->cost(tile, tile_plan.save_level);
    time.has_segments = cost.has_stages;

    // Only tokens with a target get logits. In training, the head computes its loss and its gradients in one
    // call, which counts as backward.
    const bool is_head = tile + 1 == workload_->tiles();
    const double share = is_head ? target_share_ : 1;
    const auto first_stage = [&, this](const Work& work, const RoundingCost& rounding) {
      const QueueTime calls = workload_->tower.contains(tile)
                                  ? tower_calls(work)
                                  : compute_.seconds(work, micro_batches_).times(share);
      const QueueTime rounds = compute_.seconds(rounding.work, {}).times(roundings(tile_plan.keeps_rounded));
      return QueueTime{calls.device + rounds.device, calls.host + rounds.host};
    };
    if (!is_head || !workload_->groups.training())
      add_pass(time.forward, first_stage(cost.forward, cost.forward_rounding), cost.second_stage_forward);
    add_pass(time.backward, first_stage(cost.backward, cost.backward_rounding), cost.second_stage_backward);

    if (tile_plan.activations == Tier::host) {
      time.activation_bytes = static_cast<double>(cost.saved_bytes) * micro_batches_.full +
                              static_cast<double>(cost.second_stage_saved_bytes) * second_stage_.full;
    }
  }

  /// Returns the time of a wave's calls of one of the tower's layers, of which the dry run has counted
  /// `work`.
  [[nodiscard]] QueueTime tower_calls(const Work& work) const {
    return tower_compute_.seconds(
        tower_load_.with_average_images(work),
        {.count = micro_batches_.count, .full = micro_batches_.full * tower_load_.tokens});
  }

  /// Returns how often a pass of an average wave rounds a layer's weights to fp8.
  [[nodiscard]] double roundings(KeepRounded keeps) const {
    if (keeps == KeepRounded::call) return micro_batches_.count;
    return keeps == KeepRounded::visit ? 1 : 1 / static_cast<double>(plan_->waves);
  }

  /// Computes formula (L1). `pass` has the seconds of the tile's groups so far. A layer without stages has
  /// all its work in the `first`.
  void add_pass(PassTime& pass, const QueueTime& first, const Work& second_stage) const {
    QueueTime second = compute_.seconds(second_stage, second_stage_);
    second.device += pass.compute_seconds;

    pass.waits_for_router = second_stage.looped_gemms > 0;
    if (pass.waits_for_router) {
      pass.first_stage_seconds = first.longer() + wake_seconds_;
      pass.compute_seconds = pass.first_stage_seconds + second.longer();
    } else {
      pass.first_stage_seconds = first.device;
      pass.compute_seconds = std::max(first.device + second.device, first.host + second.host);
    }
  }

  const Workload* workload_;
  const Plan* plan_;
  const Profile* profile_;
  double target_share_;
  double wake_seconds_;
  ComputeTime compute_;
  ComputeTime tower_compute_;  // How the text is packed does not change it.
  TowerLoad tower_load_;
  CallsInWave micro_batches_;  // A layer, or its first stage, is called once for each micro-batch.
  CallsInWave second_stage_;   // A second stage is called once, with the whole wave.
};

}  // namespace megatrain::detail
