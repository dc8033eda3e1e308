// Says what a given plan for generating costs in memory and time.
//
// The memory is counted by the engine's own allocation code. The times follow from these formulas:
//
//   (G1)  fetching  = the longer of the uploads and the reads from the disk. The uploads take this rank's
//                     bytes / the link's rate + the other ranks' bytes / the peers' rate
//   (G2)  computing = the layers' kernels (compute_time.hpp) + the expansions that a pass repeats
//   (G3)  pass      = the longest of fetching, computing and the host's launches, of which a graph has none.
//                     With one slot in each ring, fetching adds to the others
//   (G4)  step      = a pass that also reads the cache: each sequence's prompt and half of its answer
//   (G5)  all       = the passes of the prefill + rounds of a full batch * new tokens * step
//
// A decoding step leaves the tower out. In a prefill, the tower's tiles add a pass of their own.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

#include "megatrain/engine/planning/compute_time.hpp"
#include "megatrain/engine/step/generation_buffers.hpp"
#include "megatrain/memory/owned_buffers.hpp"

namespace megatrain::detail {

/// The most tokens of one sequence.
inline Index longest_sequence(const GenerationOptions& options) {
  return options.longest > 0 ? options.longest : options.prompt_tokens + options.new_tokens;
}

/// Forecasts plans for one piece of work, beside one plan for training. All arguments must outlive it.
class GenerationForecaster {
 public:
  GenerationForecaster(const Workload& workload, const Machine& machine, const Plan& training,
                       const GenerationOptions& options)
      : workload_(&workload),
        machine_(&machine),
        options_(&options),
        routes_(routes_of(workload.groups, workload.streaming_options(training))) {}

  /// The routes of the plan for training.
  [[nodiscard]] const PerGroup<Route>& routes() const { return routes_; }
  /// The answers that one rank generates.
  [[nodiscard]] Index own_sequences() const {
    return ceil_div(options_->sequences, workload_->groups.ranks());
  }
  /// The bytes a second that the link uploads while nothing is downloaded.
  [[nodiscard]] double link_bandwidth() const {
    return machine_->link_bandwidth * machine_->one_way_link_gain;
  }

  /// The value of `DecoderShape::images`.
  [[nodiscard]] std::optional<ImageLimits> image_limits() const {
    if (!options_->images || workload_->tower.empty()) return std::nullopt;
    return options_->images->within(longest_sequence(*options_));
  }
  /// The tokens of images in an average prompt.
  [[nodiscard]] Index image_tokens() const {
    const Index most =
        std::min(image_limits().value_or(ImageLimits{}).tokens_per_sequence, options_->prompt_tokens);
    return options_->image_tokens > 0 ? std::min(options_->image_tokens, most) : most;
  }

  /// Returns the forecast but for `fits`. The plan keeps its graphs only if it can have them.
  [[nodiscard]] GenerationForecast forecast(const GenerationPlan& plan, const DecoderCosts& costs) const {
    Sizers sizers;
    const GenerationBuffers buffers(sizers, *workload_, routes_, plan);
    const Index decoder_bytes = std::max(costs.device_bytes, buffers.staging_bytes);
    sizers.device.allocate<std::byte>("decoder", decoder_bytes);
    GenerationForecast forecast{.plan = plan,
                                .gpu_bytes = sizers.device.used_bytes(),
                                .host_bytes = sizers.host.used_bytes() + costs.host_bytes,
                                .cache_bytes = costs.cache_bytes,
                                .link_bandwidth = link_bandwidth()};
    const bool waits_for_device =
        std::ranges::any_of(costs.decode, [](const Work& work) { return work.looped_gemms > 0; });
    forecast.plan.graphs = plan.graphs && !buffers.streams() && !waits_for_device;
    count_weights(buffers, forecast);
    predict_times(buffers, costs, forecast);
    return forecast;
  }

 private:
  /// Decoding reads its cache at this share of the rate of other kernels. The value is an estimate.
  static constexpr double cache_efficiency = 0.9;

  /// The tiles of a pass fall into these two parts.
  enum class Part : std::uint8_t { text, tower };

  [[nodiscard]] Part part_of(Index tile) const {
    return workload_->tower.contains(tile) ? Part::tower : Part::text;
  }

  void count_weights(const GenerationBuffers& buffers, GenerationForecast& forecast) const {
    std::vector<bool> tile_stays(static_cast<std::size_t>(workload_->tiles()));
    for (const GenerationBuffers::Segment& segment : buffers.segments) {
      const auto tile = static_cast<std::size_t>(segment.groups.front().tile);
      if (segment.kind != SegmentKind::later) tile_stays[tile] = true;
      if (segment.kind != SegmentKind::tower) {
        for (const Group* group : segment.streamed) forecast.streamed_bytes += group->stored_bytes();
      }
      for (const Group& group : segment.groups) {
        if (segment.stay == Stay::streamed && routes_[group].binds_copy) {
          tile_stays[tile] = false;
        } else {
          const bool is_expanded = segment.stay == Stay::expanded && group.encoded();
          forecast.staying_bytes += is_expanded ? group.expanded_bytes() : group.stored_bytes();
        }
      }
    }
    forecast.staying_tiles = std::count(tile_stays.begin(), tile_stays.end(), true);
  }

  /// Computes formula (G1).
  [[nodiscard]] double fetching_seconds(const GenerationBuffers& buffers, Part part) const {
    double uploads = 0;
    double disk_reads = 0;
    for (const GenerationBuffers::Segment& segment : buffers.segments) {
      if (part_of(segment.groups.front().tile) != part) continue;
      for (const Group* group : segment.streamed) {
        const auto own = static_cast<double>(group->shard_bytes());
        const auto others = static_cast<double>(group->stored_bytes()) - own;
        if (routes_[*group].streamed()) uploads += own / link_bandwidth();
        if (others > 0) uploads += others / machine_->peer_rate();
        if (routes_[*group].tier == Tier::disk)
          disk_reads += own * machine_->gpus_per_host / machine_->disk_read_bandwidth;
      }
    }
    return std::max(uploads, disk_reads);
  }

  /// The expansions of one pass.
  [[nodiscard]] Work expansion_work(const GenerationBuffers& buffers, Part part) const {
    Work work;
    for (const GenerationBuffers::Segment& segment : buffers.segments) {
      for (const Group& group : segment.groups) {
        if (!group.encoded() || segment.stay == Stay::expanded || part_of(group.tile) != part) continue;
        work.bytes += static_cast<double>(group.stored_bytes() + group.expanded_bytes());
        work.launches += static_cast<double>(group.expansion_launches());
      }
    }
    return work;
  }

  /// Computes formula (G2), for calls that have this share of the tokens that `tiles` was measured with.
  [[nodiscard]] QueueTime computing(const GenerationBuffers& buffers, Part part,
                                    const std::vector<Work>& tiles, double share) const {
    const ComputeTime time(*workload_, *machine_, {});
    QueueTime total = time.seconds(expansion_work(buffers, part), {});
    for (Index tile = 0; tile < count(tiles); ++tile) {
      if (part_of(tile) != part) continue;
      const QueueTime own = time.seconds(view_of(tiles)[tile], {.count = 1, .full = share});
      total.device += own.device;
      total.host += own.host;
    }
    return total;
  }

  /// The bytes of the cache that an average step of a full batch reads.
  [[nodiscard]] double cache_traffic(const DecoderShape& shape, const DecoderCosts& costs) const {
    const Index state_bytes = costs.cache_bytes - shape.cache_tokens * costs.bytes_per_cached_token;
    const Index length = std::min(options_->prompt_tokens + options_->new_tokens / 2, shape.longest);
    return static_cast<double>(std::max<Index>(state_bytes, 0)) +
           static_cast<double>(shape.sequences * length) * static_cast<double>(costs.bytes_per_cached_token);
  }

  void predict_times(const GenerationBuffers& buffers, const DecoderCosts& costs,
                     GenerationForecast& forecast) const {
    const GenerationPlan& plan = forecast.plan;
    const auto pass_seconds = [&, this](Part part, double busy) {  // This is formula (G3).
      const double fetching = fetching_seconds(buffers, part);
      return plan.ring_depth > 1 ? std::max(fetching, busy) : fetching + busy;
    };

    // 1. Time a decoding step, by formula (G4).
    QueueTime step = computing(buffers, Part::text, costs.decode, 1);
    step.device += cache_traffic(plan.shape, costs) / (cache_efficiency * machine_->memory_bandwidth);
    forecast.step_seconds = pass_seconds(Part::text, plan.graphs ? step.device : step.longer());

    // 2. Time the prefill. The samples of one prompt share it.
    const auto prompts = static_cast<double>(ceil_div(own_sequences(), options_->samples_per_prompt));
    const double prompt_tokens = prompts * static_cast<double>(options_->prompt_tokens);
    const auto pass_tokens = static_cast<double>(std::max(plan.shape.pass_tokens, plan.shape.longest));
    const double passes = std::ceil(prompt_tokens / pass_tokens);
    const auto all_passes = [&, this](Part part, double full_passes) {
      return passes *
             pass_seconds(part, computing(buffers, part, costs.prefill, full_passes / passes).longer());
    };
    if (plan.shape.images) {
      const auto room = static_cast<double>(DecoderSizes::of(plan.shape).images.tokens);
      forecast.tower_seconds = all_passes(Part::tower, prompts * static_cast<double>(image_tokens()) / room);
    }
    const double prefill_seconds =
        all_passes(Part::text, prompt_tokens / pass_tokens) + forecast.tower_seconds;
    forecast.prefill_tokens_per_second = workload_->groups.ranks() * prompt_tokens / prefill_seconds;

    // 3. Add them up, by formula (G5). The prefill gives each answer's first token.
    const auto rounds = static_cast<double>(ceil_div(own_sequences(), plan.shape.sequences));
    const auto new_tokens = static_cast<double>(options_->new_tokens);
    forecast.seconds = prefill_seconds + (rounds * new_tokens - 1) * forecast.step_seconds;
    forecast.tokens_per_second = static_cast<double>(options_->sequences) * new_tokens / forecast.seconds;
  }

  const Workload* workload_;
  const Machine* machine_;
  const GenerationOptions* options_;
  PerGroup<Route> routes_;
};

}  // namespace megatrain::detail
