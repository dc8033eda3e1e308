// Works out what each tile costs in one wave of a plan: seconds on the compute stream, bytes on the link, and
// parameters to update.
//
// A tile's cost is that of its layer (compute_time.hpp) plus that of each of its groups. What a group costs
// follows from its `Route`, which is the one that the engine will take. With M for the bandwidth of the
// device's memory, and R for the number of ranks:
//
//   (T1)  upload     = the stored bytes of this rank's shard, if the group is streamed
//   (T2)  exchange   = (R - 1) * (seconds a hop + bytes / R / the bandwidth between ranks)
//   (T3)  segment    = tensors * 3 launches + the bytes of its weights / M
//   (T4)  accumulate = additions * 4 bytes * parameters / M
//   (T5)  drain      = 10 bytes * parameters of the shard / M + what the device waits for the other ranks
//   (T6)  update     = the bytes that the optimizer reads and writes / M + its FLOPs / (0.75 * their rate)
//   (T7)  expansion  = (stored bytes + expanded bytes) / (efficiency * M) + launches * seconds a launch
//
// (T2) is the time of one gather of weights, or of one sum of gradients, round a ring of ranks. (T3) applies
// to the segments after the first, which hold experts. (T4) to (T6) apply to trained groups. (T7) applies to
// encoded groups, each time that they are bound: in both passes of every wave, wherever they lie.
#pragma once

#include <algorithm>
#include <cstddef>

#include "megatrain/engine/planning/compute_time.hpp"
#include "megatrain/engine/planning/wave_time.hpp"

namespace megatrain::detail {

/// Times the tiles of one plan. The workload, the machine, the plan and the profile must outlive this object.
class TileTimer {
 public:
  TileTimer(const Workload& workload, const Machine& machine, const Plan& plan, const Profile& profile,
            const BatchMakeup& makeup)
      : workload_(&workload),
        machine_(&machine),
        plan_(&plan),
        profile_(&profile),
        target_share_(makeup.target_share),
        compute_(workload, machine, makeup),
        streaming_(workload.streaming_options(plan)),
        lowest_trained_tile_(workload.groups.lowest_trained_tile()) {
    const auto waves = static_cast<double>(plan.waves);
    const auto batch_size = static_cast<double>(workload.options.batch_size);
    micro_batches_ = {.count = static_cast<double>(workload.micro_batches(plan)) / waves,
                      .full = batch_size / static_cast<double>(plan.micro_batch) / waves};
    second_stage_ = {.count = 1, .full = micro_batches_.full / static_cast<double>(workload.wave_size(plan))};

    const DType type = workload.groups.type();
    wave_.streamed_waves = streaming_.drains_each_wave() ? waves : 1;
    wave_.cached_waves = waves - wave_.streamed_waves;
    wave_.retains_gradients = streaming_.retains_gradients();
    wave_.bytes_per_weight = static_cast<double>(size_of(type));
    wave_.bytes_per_gradient = static_cast<double>(size_of(streaming_.gradient_type(type)));
    for (Index tile = 0; tile < workload.tiles(); ++tile) wave_.tiles.push_back(time_tile(tile));
  }

  [[nodiscard]] const WaveTime& wave() const { return wave_; }

 private:
  /// A message between two neighbours in the ring takes so many seconds, whatever its size. The value is an
  /// assumption: no machine with several GPUs has been measured.
  static constexpr double hop_seconds = 5e-6;

  /// Text repeats itself, so at most one in so many of a batch's tokens is taken to need a row of its own
  /// from the token table. The value is an estimate.
  static constexpr double tokens_per_distinct_row = 4;

  /// An expert's tensor works on few rows, so its launches show. Each tensor is charged the time of so many.
  /// The value is an empirical estimate.
  static constexpr double launches_per_expert_tensor = 3;

  /// The backward pass of trained experts costs so many times (T3): their matrices are multiplied for the
  /// inputs' gradient, and their own gradients are read and written. Frozen experts cost it once.
  static constexpr double trained_segment_backward_factor = 3;

  /// Gradients add up in fp32, and the ranks exchange them in that type.
  static constexpr double bytes_per_sum = 4;

  /// Adding to an element of the fp32 sum reads and writes 8 bytes. The matrix multiplication that adds is
  /// taken to hide half of them.
  static constexpr double exposed_bytes_per_addition = 4;

  /// Draining an element reads its sum (4 bytes), clears it (4), and writes it in bf16 (2).
  static constexpr double bytes_per_drain = 10;

  /// Before the ranks add up an element, each reads it (4 bytes), copies it aside (4) and clears it (4).
  static constexpr double bytes_per_copy_aside = 12;

  /// A tensor optimizer is taken to sweep a tensor's gradient and its weights so many times each.
  static constexpr double tensor_optimizer_sweeps = 3;

  /// An optimizer's matrix multiplications have element-wise work between them, and are taken to reach this
  /// share of the machine's rate. The value is an estimate.
  static constexpr double optimizer_matmul_efficiency = 0.75;

  /// The kernel that expands an encoded group reaches this share of the rate of other kernels, or the second
  /// share if it also transposes the matrices. Both were measured on an H200 by bench/expansion.cu.
  static constexpr double expansion_efficiency = 0.95;
  static constexpr double transposing_expansion_efficiency = 0.63;

  /// How many of a group's elements a step uses, and how many of them come from this rank's memory.
  struct Elements {
    double all = 0;
    double shard = 0;  ///< Each rank has room for so many.
    double used = 0;   ///< This is fewer than `all` for a table of which only the batch's rows are sent.
    double sent = 0;   ///< This is the rank's shard of those that are used.
  };

  TileTime time_tile(Index tile) {
    const bool is_head = tile + 1 == workload_->tiles();

    // 1. The layer computes, and its saved activations may travel.
    TileTime time = time_layer(tile, is_head);

    // 2. Each group is brought to the device, and a trained one has a gradient and an update.
    for (const Group& group : workload_->groups.of(tile)) {
      const Route route(group, streaming_);
      const Elements elements = elements_of(group, route);
      add_weights(time, group, route, elements);
      if (route.expands) add_expansion(time, group, is_head);
      if (group.segment() > 0) add_segment(time, group);
      if (!group.trained()) continue;
      add_gradient(time, group, route, elements);
      add_update(time, group, route, elements);
    }

    // 3. A tied head needs the whole token table too.
    if (is_head && workload_->tied) add_tied_table(time);

    // 4. The backward pass needs the weights again, unless it ends above this tile or they are cached. The
    // head computes in the backward pass alone, so it waits for its weights there even if they are cached.
    if (tile >= lowest_trained_tile_ && (!plan_->holds || is_head)) {
      time.backward.upload_bytes = time.forward.upload_bytes;
      time.backward.gather_seconds = time.forward.gather_seconds;
    }
    return time;
  }

  [[nodiscard]] TileTime time_layer(Index tile, bool is_head) const {
    const TilePlan& tile_plan = plan_->tiles[static_cast<std::size_t>(tile)];
    const TileCost& cost = profile_->cost(tile, tile_plan.save_level);
    TileTime time{.has_segments = cost.has_stages};
    time.forward.compute_seconds = compute_.layer_seconds(cost.forward, micro_batches_) +
                                   compute_.second_stage_seconds(cost.second_stage_forward, second_stage_);
    time.backward.compute_seconds = compute_.layer_seconds(cost.backward, micro_batches_) +
                                    compute_.second_stage_seconds(cost.second_stage_backward, second_stage_);
    if (is_head) {
      // In training, the head computes its loss and its gradients in one call, which counts as backward.
      if (workload_->groups.training()) time.forward.compute_seconds = 0;
      // Only tokens with a target get logits.
      time.forward.compute_seconds *= target_share_;
      time.backward.compute_seconds *= target_share_;
    }
    if (tile_plan.activations == Tier::host) {
      time.activation_bytes = static_cast<double>(cost.saved_bytes) * micro_batches_.full +
                              static_cast<double>(cost.second_stage_saved_bytes) * second_stage_.full;
    }
    return time;
  }

  [[nodiscard]] Elements elements_of(const Group& group, const Route& route) const {
    const auto all = static_cast<double>(group.size());
    const auto shard = static_cast<double>(group.shard_size());
    if (!route.by_rows) return {.all = all, .shard = shard, .used = all, .sent = shard};
    const auto looked_up = static_cast<double>(workload_->global_tokens() * workload_->width());
    const double used = std::min(all, looked_up / tokens_per_distinct_row);
    return {.all = all, .shard = shard, .used = used, .sent = used / workload_->groups.ranks()};
  }

  /// Computes formula (T2), for an array of `bytes` in all.
  [[nodiscard]] double exchange_seconds(double bytes) const {
    const double ranks = workload_->groups.ranks();
    return (ranks - 1) * (hop_seconds + bytes / ranks / machine_->peer_rate());
  }

  /// Adds formula (T1), and the gather that follows the upload.
  void add_weights(TileTime& time, const Group& group, const Route& route, const Elements& elements) {
    auto all_bytes = static_cast<double>(group.stored_bytes());
    auto shard_bytes = static_cast<double>(group.shard_bytes());
    if (route.by_rows) {
      all_bytes = elements.used * wave_.bytes_per_weight;
      shard_bytes = elements.sent * wave_.bytes_per_weight;
    }
    if (route.streamed()) time.forward.upload_bytes += shard_bytes;
    time.forward.gather_seconds += exchange_seconds(all_bytes);
    if (route.tier == Tier::disk) wave_.disk_weight_bytes += shard_bytes * machine_->gpus_per_host;
  }

  /// Adds formula (T7) to each pass that binds the group. Every rank expands the whole group.
  void add_expansion(TileTime& time, const Group& group, bool is_head) const {
    const bool transposes = encoded_shape(group.layout.params().front()).transposed;
    const double efficiency = transposes ? transposing_expansion_efficiency : expansion_efficiency;
    const auto bytes = static_cast<double>(group.stored_bytes() + group.expanded_bytes());
    const double seconds = bytes / (efficiency * machine_->memory_bandwidth) +
                           static_cast<double>(group.expansion_launches()) * machine_->launch_seconds;
    // In training, the head has no forward pass of its own.
    if (!is_head || !workload_->groups.training()) time.forward.compute_seconds += seconds;
    if (group.tile >= lowest_trained_tile_) time.backward.compute_seconds += seconds;
  }

  /// Adds formula (T3) to both passes.
  void add_segment(TileTime& time, const Group& group) const {
    const auto tensors = static_cast<double>(group.layout.params().size());
    const double weight_bytes = static_cast<double>(group.size()) * wave_.bytes_per_weight;
    const double seconds = tensors * launches_per_expert_tensor * machine_->launch_seconds +
                           weight_bytes / machine_->memory_bandwidth;
    time.forward.compute_seconds += seconds;
    time.backward.compute_seconds += (group.trained() ? trained_segment_backward_factor : 1) * seconds;
  }

  /// Adds formulas (T4) and (T5) to the backward pass.
  void add_gradient(TileTime& time, const Group& group, const Route& route, const Elements& elements) const {
    const double accumulate_seconds =
        exposed_bytes_per_addition * additions_to(group) * elements.all / machine_->memory_bandwidth;
    const double summed = route.compact_gradient ? elements.used : elements.all;
    const double drain_seconds = bytes_per_drain * elements.shard / machine_->memory_bandwidth +
                                 add_sum_over_ranks(time, group, route, summed);
    time.backward.compute_seconds += accumulate_seconds + drain_seconds;
    time.drain_seconds += drain_seconds;
  }

  /// Returns how often a wave adds to every element of a group's gradient.
  [[nodiscard]] double additions_to(const Group& group) const {
    if (group.tile == 0) return 0;      // The embedding adds only to the rows that it has looked up.
    if (group.segment() > 0) return 1;  // The second stage takes the whole wave in one call.
    return micro_batches_.count;
  }

  /// Adds the exchanges of a gradient of `elements` that run beside the compute stream, and returns the
  /// seconds for which that stream itself is held up.
  double add_sum_over_ranks(TileTime& time, const Group& group, const Route& route, double elements) const {
    if (workload_->groups.ranks() == 1) return 0;
    const double reduce_seconds = exchange_seconds(bytes_per_sum * elements);

    // An update that reads the sum in place waits until all ranks have all of it: a reduction and a gather.
    if (route.gradient == GradientPath::from_sum) return 2 * reduce_seconds;

    time.reduce_seconds += reduce_seconds;
    if (group.format.per_tensor()) {
      // A tensor optimizer needs the whole gradient and its whole state. They are gathered once a step.
      const double bytes_each =
          wave_.bytes_per_gradient + static_cast<double>(group.format.state_beside_weight());
      time.forward.gather_seconds += exchange_seconds(elements * bytes_each) / wave_.streamed_waves;
    }
    // The compute stream copies the sum aside, and later waits while the ranks add up its norm.
    const double norm_seconds = 2 * exchange_seconds(0);
    return bytes_per_copy_aside * elements / machine_->memory_bandwidth + norm_seconds;
  }

  /// Adds formula (T6), and what the update of a streamed group asks of the host, the link and the disk.
  void add_update(TileTime& time, const Group& group, const Route& route, const Elements& elements) {
    const auto bytes_per_state = static_cast<double>(group.format.bytes_per_parameter());
    wave_.bytes_per_state = std::max(wave_.bytes_per_state, bytes_per_state);

    const double seconds = update_bytes(group, route, elements) / machine_->memory_bandwidth +
                           group.update_flops / (optimizer_matmul_efficiency * machine_->bf16_flops);
    time.update_seconds += seconds;
    if (!route.streamed()) {
      wave_.resident_update_seconds += seconds;
      return;
    }
    time.streamed_parameters += elements.sent;
    time.streamed_state_bytes += elements.sent * (bytes_per_state - wave_.bytes_per_weight);
    time.update_site = route.update;
    if (route.tier == Tier::disk) wave_.disk_trained_parameters += elements.shard * machine_->gpus_per_host;
  }

  /// Returns the bytes of device memory that an update of the group reads and writes.
  [[nodiscard]] double update_bytes(const Group& group, const Route& route, const Elements& elements) const {
    if (group.format.per_tensor()) {
      // Every rank updates the whole tensor.
      const double gradient =
          route.gradient == GradientPath::from_sum ? bytes_per_sum : wave_.bytes_per_gradient;
      return elements.all * tensor_optimizer_sweeps * (wave_.bytes_per_weight + gradient);
    }
    // An element-wise optimizer reads the gradient, and reads and writes the state.
    const auto state = static_cast<double>(group.format.bytes_per_parameter());
    return elements.shard * (2 * state + wave_.bytes_per_gradient);
  }

  void add_tied_table(TileTime& head) const {
    const Group& table = workload_->groups.table();
    head.forward.gather_seconds +=
        exchange_seconds(static_cast<double>(table.size()) * wave_.bytes_per_weight);
    if (!Route(table, streaming_).streamed()) return;
    const auto shard = static_cast<double>(table.shard_size());
    head.forward.upload_bytes += shard * wave_.bytes_per_weight;
    if (table.trained()) head.streamed_parameters += shard;
  }

  const Workload* workload_;
  const Machine* machine_;
  const Plan* plan_;
  const Profile* profile_;
  double target_share_;
  ComputeTime compute_;
  StreamingOptions streaming_;  // The engine would make its routes from these options.
  Index lowest_trained_tile_;
  CallsInWave micro_batches_;  // A layer, or its first stage, is called once for each micro-batch.
  CallsInWave second_stage_;   // A second stage is called once, with the whole wave.
  WaveTime wave_;
};

}  // namespace megatrain::detail
