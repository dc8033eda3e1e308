// Works out what the groups of each tile cost in one wave of a plan: seconds on the compute stream, bytes on
// the link, and parameters to update. None of it depends on what layers save, so the search works it out once
// for many ways to save. tile_times.hpp then adds the layers' own work.
//
// What a group costs follows from its `Route`, which is the one that the engine will take. With M for the
// bandwidth of the device's memory, and R for the number of ranks:
//
//   (T1)  upload     = the stored bytes of this rank's shard, if the group is streamed
//   (T2)  exchange   = (R - 1) * (seconds a hop + bytes / R / the bandwidth between ranks)
//   (T3)  expansion  = (stored bytes + expanded bytes) / (efficiency * M) + launches * seconds a launch
//   (T4)  accumulate = additions * 4 bytes * parameters / M
//   (T5)  drain      = 10 bytes * parameters of the shard / M + what the device waits for the other ranks
//   (T6)  update     = the bytes that the optimizer reads and writes / M + its FLOPs / (0.75 * their rate)
//                    + launches * seconds a launch
//
// (T2) is the time of one gather of weights, or of one sum of gradients, round a ring of ranks. (T3) applies
// to encoded groups, each time that they are bound: in both passes of every wave, wherever they lie. (T4) to
// (T6) apply to trained groups.
#pragma once

#include <algorithm>
#include <utility>

#include "megatrain/engine/planning/machine.hpp"
#include "megatrain/engine/planning/wave_time.hpp"
#include "megatrain/engine/step/workload.hpp"

namespace megatrain::detail {

/// Times the groups of one plan. The workload, the machine and the plan must outlive this object.
class GroupTimer {
 public:
  GroupTimer(const Workload& workload, const Machine& machine, const Plan& plan)
      : workload_(&workload), machine_(&machine), plan_(&plan), streaming_(workload.streaming_options(plan)) {
    const auto waves = static_cast<double>(plan.waves);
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

  /// Gradients add up in fp32, and the ranks exchange them in that type.
  static constexpr double bytes_per_sum = 4;

  /// Adding to an element of the fp32 sum reads and writes 8 bytes. The matrix multiplication that adds is
  /// taken to hide half of them.
  static constexpr double exposed_bytes_per_addition = 4;

  /// Draining an element reads its sum (4 bytes), clears it (4), and writes it in bf16 (2).
  static constexpr double bytes_per_drain = 10;

  /// Before the ranks add up an element, each reads it (4 bytes), copies it aside (4) and clears it (4).
  static constexpr double bytes_per_copy_aside = 12;

  /// A tensor optimizer is taken to need as long as so many sweeps of a tensor's gradient and its weights.
  /// Adafactor makes three, at three quarters of the memory's rate on an H200.
  static constexpr double tensor_optimizer_sweeps = 4;

  /// Each call of a tensor optimizer is taken to launch so many kernels, as Adafactor does.
  static constexpr double launches_per_tensor_run = 6;

  /// An optimizer's matrix multiplications have element-wise work between them, and are taken to reach this
  /// share of the machine's rate. The value is an estimate.
  static constexpr double optimizer_matmul_efficiency = 0.75;

  /// The kernel that expands an encoded group reaches this share of the rate of other kernels, or the second
  /// share if it also transposes the matrices. Both were measured on an H200 by bench/expansion.cu.
  static constexpr double expansion_efficiency = 1.0;
  static constexpr double transposing_expansion_efficiency = 0.7;

  /// How many of a group's elements a step uses, and how many of them come from this rank's memory.
  struct Elements {
    double all = 0;
    double shard = 0;  ///< Each rank has room for so many.
    double used = 0;   ///< This is fewer than `all` for a table of which only the batch's rows are sent.
    double sent = 0;   ///< This is the rank's shard of those that are used.
  };

  [[nodiscard]] bool has_backward(Index tile) const {
    return workload_->groups.backward_tiles().contains(tile);
  }

  TileTime time_tile(Index tile) {
    const bool is_head = tile + 1 == workload_->tiles();
    TileTime time;

    // 1. Each group is brought to the device, and a trained one has a gradient and an update.
    for (const Group& group : workload_->groups.of(tile)) {
      const Route route(group, streaming_);
      const Elements elements = elements_of(group, route);
      add_weights(time, group, route, elements);
      if (route.expands) add_expansion(time, group, is_head);
      if (!group.trained()) continue;
      add_gradient(time, group, route, elements);
      add_update(time, group, route, elements);
    }
    if (workload_->has_stages) describe_segments(time, tile);

    // 2. A tied head needs the whole token table too.
    if (is_head && workload_->tied) add_tied_table(time);

    // 3. The backward pass needs the weights again, unless it ends above this tile or they are cached. The
    // head computes in the backward pass alone, so it waits for its weights there even if they are cached.
    if (has_backward(tile) && (!plan_->holds || is_head)) {
      time.backward.upload_bytes = time.forward.upload_bytes;
      time.backward.gather_seconds = time.forward.gather_seconds;
    }
    return time;
  }

  /// Notes how much of the tile's weights can be uploaded before its second stage has freed a slot.
  void describe_segments(TileTime& time, Index tile) const {
    double uploaded_bytes = 0;
    int last_uploaded = 0;
    for (const Group& group : workload_->groups.of(tile)) {
      if (group.segment() == 0 || !Route(group, streaming_).streamed()) continue;
      uploaded_bytes += static_cast<double>(group.shard_bytes());
      if (std::exchange(last_uploaded, group.segment()) != group.segment()) time.streamed_segments += 1;
    }
    // Cached weights need no slots.
    const double slots = plan_->holds ? time.streamed_segments : streaming_.segment_ring_depth();
    if (time.streamed_segments > slots)
      time.bytes_beyond_ring = uploaded_bytes * (1 - slots / time.streamed_segments);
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

  /// Adds formula (T3) to each pass that binds the group. Every rank expands the whole group.
  void add_expansion(TileTime& time, const Group& group, bool is_head) const {
    const bool transposes = encoded_shape(group.layout.params().front()).transposed;
    const double efficiency = transposes ? transposing_expansion_efficiency : expansion_efficiency;
    const auto bytes = static_cast<double>(group.stored_bytes() + group.expanded_bytes());
    const double seconds = bytes / (efficiency * machine_->memory_bandwidth) +
                           static_cast<double>(group.expansion_launches()) * machine_->launch_seconds;
    // In training, the head has no forward pass of its own.
    if (!is_head || !workload_->groups.training()) time.forward.compute_seconds += seconds;
    if (has_backward(group.tile)) time.backward.compute_seconds += seconds;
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
    return static_cast<double>(workload_->micro_batches(*plan_)) / static_cast<double>(plan_->waves);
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

    const double launches = static_cast<double>(group.update_spans.size()) +
                            launches_per_tensor_run * static_cast<double>(group.tensor_runs.size());
    const double seconds = update_bytes(group, route, elements) / machine_->memory_bandwidth +
                           group.update_flops / (optimizer_matmul_efficiency * machine_->bf16_flops) +
                           launches * machine_->launch_seconds;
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
  StreamingOptions streaming_;  // The engine would make its routes from these options.
  WaveTime wave_;
};

}  // namespace megatrain::detail
