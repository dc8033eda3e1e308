// What each tile costs in one wave of a plan: the device's seconds, the link's bytes, and parameters to
// update.
//
// A dry run of each layer has counted its work. With the machine's rates, its computing takes
//
//   seconds = sum over the kinds of FLOPs of (FLOPs / that kind's rate)
//           + (bytes of other kernels + 0.4 bytes of matrix products) / memory bandwidth
//           + launches * seconds a launch
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "megatrain/engine/planning/machine.hpp"
#include "megatrain/engine/step/workload.hpp"

namespace megatrain::detail {

struct TileTimes {
  /// One tile in one wave. Seconds, bytes and parameters.
  struct Stop {
    bool in_segments = false, shares = false, host = true;
    double forward = 0, backward = 0, update = 0, saved = 0;
    double finish = 0;                    // The part of `backward` that takes the gradient off its sum.
    double upload = 0, upload_again = 0;  // In each pass.
    double gather = 0, gather_again = 0;  // Seconds, behind the upload.
    double reduce = 0;    // Seconds of the gradient's sum over the ranks, beside the next tile's work.
    double streamed = 0;  // Those that are trained,
    double state = 0;     // and the bytes that they have besides their weights.
  };

  TileTimes(const Workload& w, const Machine& m, const Plan& plan, const Profile& profile, BatchMakeup makeup)
      : waves(plan.holds ? 1 : static_cast<double>(plan.waves)),
        from_sum(w.options.clip == 0 && waves == 1),
        weight_bytes(static_cast<double>(size_of(w.groups.type()))),
        gradient_bytes(waves > 1 ? 4 : weight_bytes),
        w_(&w),
        m_(&m),
        context_(attention_share(makeup, static_cast<double>(w.options.seq_len), m)) {
    const bool training = w.groups.training();
    const Index lowest = w.groups.lowest_trained_tile();
    const StreamingOptions streaming = w.streaming_options(plan);
    const auto all_waves = static_cast<double>(plan.waves);
    const double micro_batches = static_cast<double>(w.micro_batches(plan)) / all_waves;
    const double full =
        static_cast<double>(w.options.batch_size) / static_cast<double>(plan.micro_batch) / all_waves;
    for (Index i = 0; i < w.tiles(); ++i) {
      const TilePlan& tile = plan.tiles[static_cast<std::size_t>(i)];
      const TileCost& cost = profile.cost(i, tile.save_level);
      const bool is_head = i + 1 == w.tiles();
      const double filled = full / static_cast<double>(w.wave_size(plan));
      Stop stop{.in_segments = cost.has_stages,
                .forward = is_head && training ? 0
                                               : seconds(cost.forward, full, micro_batches) +
                                                     seconds(cost.second_stage_forward, filled, 1, 0),
                .backward = seconds(cost.backward, full, micro_batches) +
                            seconds(cost.second_stage_backward, filled, 1, 0)};
      if (is_head) stop.forward *= makeup.target_share, stop.backward *= makeup.target_share;
      if (tile.activations == Tier::host)
        stop.saved = static_cast<double>(cost.saved_bytes) * full +
                     static_cast<double>(cost.second_stage_saved_bytes) * filled;
      for (const Group& group : w.groups.of(i))
        add(stop, group, Route(group, streaming), i == 0 ? 0 : group.kind.segment > 0 ? 1 : micro_batches);
      if (const Group& table = w.groups.table(); is_head && w.tied) {
        stop.gather += exchange_seconds(static_cast<double>(table.size()) * weight_bytes);
        const auto sent = static_cast<double>(plan.tiles[0].tier != Tier::device ? table.shard_size() : 0);
        stop.upload += sent * weight_bytes;
        if (table.trained()) stop.streamed += sent;
      }
      if (i >= lowest && (!plan.holds || is_head))
        stop.upload_again = stop.upload, stop.gather_again = stop.gather;
      stops.push_back(stop);
    }
  }

  double waves;  // Those that use the link for weights and gradients.
  bool from_sum;
  double weight_bytes, gradient_bytes;
  double state_bytes = 0, resident_updates = 0, on_disk = 0, trained_on_disk = 0;
  std::vector<Stop> stops;

 private:
  /// A product starts and ends without overlap, so this share of its bytes shows beside its FLOPs.
  static constexpr double exposed_product_bytes = 0.4;
  /// An optimizer's products have element-wise work between them.
  static constexpr double update_product_share = 0.75;

  /// The time of attention on packed samples, over that on whole sequences.
  static double attention_share(const BatchMakeup& makeup, double length, const Machine& m) {
    if (makeup.sample_length <= 0 || makeup.sample_length >= length) return 1;
    // Long samples have more of the tokens, and ragged ones fill the kernels' blocks less well.
    const double seen = std::min(2 * makeup.sample_length, length);
    // Padded groups cost as many bytes as attending to 13 more tokens has FLOPs.
    const double copies =
        m.kernels.padded_attention ? 13 * m.attention_forward_flops / m.memory_bandwidth : 0;
    return (seen + copies) / length;
  }

  /// Of a gather or a reduce-scatter round a ring, in which each rank receives all shares but its own.
  [[nodiscard]] double exchange_seconds(double bytes) const {
    constexpr double hop_seconds = 5e-6;
    const double ranks = w_->groups.ranks();
    return (ranks - 1) * (hop_seconds + bytes / ranks / m_->peer_rate());
  }

  /// Enters the sum of a gradient over the ranks, and returns the seconds of it that the device waits for.
  double exchange(Stop& stop, const Group& group, const Route& route, double size) const {
    if (w_->groups.ranks() == 1) return 0;
    if (route.gradient == GradientPath::from_sum) return 2 * exchange_seconds(4 * size);
    stop.reduce += exchange_seconds(4 * size);
    if (group.format.per_tensor())
      stop.gather += exchange_seconds(
                         size * (gradient_bytes + static_cast<double>(group.format.state_beside_weight()))) /
                     waves;
    return 12 * size / m_->memory_bandwidth +
           2 * exchange_seconds(0);  // It is moved aside, and normed by all.
  }

  /// `additions` is how often its whole gradient is added to.
  void add(Stop& stop, const Group& group, const Route& route, double additions) {
    const auto size = static_cast<double>(group.size());
    const auto share = static_cast<double>(group.shard_size());
    // Text repeats itself: a quarter of a batch's tokens, at most, are taken to be distinct.
    const double used =
        route.by_rows ? std::min(size, static_cast<double>(w_->global_tokens() * w_->width()) / 4) : size;
    const double sent = route.by_rows ? used / w_->groups.ranks() : share;
    if (route.streamed()) stop.upload += sent * weight_bytes;
    stop.gather += exchange_seconds(used * weight_bytes);
    if (route.tier == Tier::disk) on_disk += share * m_->gpus_per_host;
    if (group.kind.segment > 0) {
      // Each of its tensors is at work on its own, on few rows: that shows in launches and in reading it.
      const double apart = static_cast<double>(group.layout.params().size()) * 3 * m_->launch_seconds +
                           size * weight_bytes / m_->memory_bandwidth;
      stop.forward += apart;
      stop.backward += (group.trained() ? 3 : 1) * apart;
    }
    if (!group.trained()) return;

    const auto state = static_cast<double>(group.format.bytes_per_parameter());
    state_bytes = std::max(state_bytes, state);
    // Each micro-batch adds to the fp32 sum, which the products hide in part; finishing it moves 10 bytes.
    const double finish = 10 * share / m_->memory_bandwidth +
                          exchange(stop, group, route, route.compact_gradient ? used : size);
    stop.backward += 4 * additions * size / m_->memory_bandwidth + finish;
    stop.finish += finish;
    // A tensor optimizer is taken to sweep the gradient and the weights three times each.
    const double update =
        (group.format.per_tensor() ? size * 3 * (weight_bytes + (from_sum ? 4 : gradient_bytes))
                                   : share * (2 * state + gradient_bytes)) /
            m_->memory_bandwidth +
        group.update_flops / (update_product_share * m_->bf16_flops);
    stop.update += update;
    if (!route.streamed()) resident_updates += update;
    if (!route.streamed()) return;
    stop.streamed += sent;
    stop.state += sent * (state - weight_bytes);
    if (route.tier == Tier::disk) trained_on_disk += share * m_->gpus_per_host;
    const UpdateSite site = route.tier == Tier::disk ? UpdateSite::host : route.update;
    stop.shares = site != UpdateSite::host;
    stop.host = site != UpdateSite::device;
  }

  /// Segments have an allowance of their own for what their products expose: see `add`.
  [[nodiscard]] double seconds(const Work& work, double full, double micro_batches,
                               double exposed = exposed_product_bytes) const {
    const double gemm = w_->groups.type() == DType::bf16 ? m_->bf16_flops : m_->fp32_flops;
    const double attention = work.attention_forward_flops / m_->attention_forward_flops +
                             work.attention_backward_flops / m_->attention_backward_flops;
    const double fp8 = work.fp8_flops > 0 ? work.fp8_flops / m_->fp8_flops : 0;
    const double bytes = work.bytes + exposed * work.gemm_bytes;
    return full * (work.gemm_flops / gemm + fp8 + context_ * attention + bytes / m_->memory_bandwidth) +
           micro_batches * work.launches * m_->launch_seconds;
  }

  const Workload* w_;
  const Machine* m_;
  double context_;
};

}  // namespace megatrain::detail
