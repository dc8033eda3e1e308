// Searches for the fastest plan for generating that fits into a given room.
//
// The cache and the weights compete for that room. A larger batch shares each streamed byte among more
// tokens, but its cache leaves less room for weights to stay. So the search is a nest of three loops:
//
//   run               ever smaller batches
//   with_batch        ever longer passes of prefill; or ever shorter ones, if the first does not fit
//   with_shape        as many weights as then fit, in the order of staying_order.hpp
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <vector>

#include "megatrain/engine/planning/generation_time.hpp"
#include "megatrain/engine/planning/staying_order.hpp"

namespace megatrain::detail {

/// The memory that one rank's generation may take, in bytes.
struct GenerationRoom {
  static constexpr Index unbounded = Index{1} << 56;

  Index device = 0;
  Index host = unbounded;
  Index both = unbounded;  ///< A device without memory of its own takes the host's.

  [[nodiscard]] bool holds(const GenerationForecast& forecast) const {
    return forecast.gpu_bytes <= device && forecast.host_bytes <= host &&
           forecast.gpu_bytes + forecast.host_bytes <= both;
  }
};

/// Throws InvalidArgument if no plan could follow these options.
inline void check_generation(const GenerationOptions& options) {
  constexpr Index limit = Index{1} << 30;
  const auto require_count = [](const char* what, Index value, Index most) {
    require(value >= 1 && value <= most, what, " must be from 1 to ", most, ", not ", value);
  };
  require_count("the number of sequences to generate", options.sequences, limit);
  require_count("the length of a prompt", options.prompt_tokens, limit);
  require_count("the number of new tokens", options.new_tokens, limit);
  require_count("the length of the longest sequence", options.longest == 0 ? 1 : options.longest, limit);
  require_count("the number of samples of a prompt", options.samples_per_prompt, limit);
  require(options.rounds_per_step >= 0, "a step cannot have ", options.rounds_per_step,
          " rounds of generation");
  const ImageLimits images = options.images.value_or(ImageLimits{});
  require(images.tokens_per_sequence >= 0 && images.tokens_per_image >= 0 && options.image_tokens >= 0,
          "the tokens of a prompt's images cannot be negative");

  const GenerationChoices& choices = options.choices;
  require_count("the batch of generation", choices.sequences.value_or(1), limit);
  require_count("the number of tokens in a pass", choices.pass_tokens.value_or(1), limit);
  require_count("the number of tokens in the cache", choices.cache_tokens.value_or(1), limit);
  require_count("the ring depth", choices.ring_depth.value_or(1), StreamingOptions::most_segment_slots);
  require_count("the number of slots for segments", choices.segment_slots.value_or(1),
                StreamingOptions::most_segment_slots);
}

/// Plans one piece of work beside one plan for training. It allocates no model, and runs the model dry for up
/// to a few dozen shapes. All arguments must outlive it.
class GenerationSearch {
 public:
  /// Throws InvalidArgument for impossible options, and for a model that cannot generate.
  GenerationSearch(const Workload& workload, const Machine& machine, const Plan& training,
                   const GenerationOptions& options)
      : workload_(&workload),
        machine_(&machine),
        options_(&options),
        forecaster_(workload, machine, training, options),
        order_(workload, forecaster_.routes(), forecaster_.image_limits().has_value()) {
    check_generation(options);
    require(static_cast<bool>(workload.decoder_costs), "this workload has no decoder");
    smallest_costs_ = workload.decoder_costs(smallest_shape());
  }

  /// Returns the fastest plan that fits or, if none does, the `leanest`.
  [[nodiscard]] GenerationForecast run(const GenerationRoom& room) const {
    GenerationForecast best = leanest();
    best.fits = room.holds(best);
    if (!best.fits) return best;

    // A smaller batch wins a near tie, since it leaves memory unused and finishes its first answers sooner.
    double fastest = best.seconds;
    int slower_in_a_row = 0;
    const bool must_stream = with_shape(smallest_shape(), room).value_or(best).streamed_bytes > 0;
    for (const Index sequences : batches(room, must_stream)) {
      const std::optional<GenerationForecast> tried = with_batch(sequences, room, must_stream);
      if (!tried) continue;
      if (tried->seconds <= near_tie * fastest) {
        best = *tried;
        fastest = std::min(fastest, tried->seconds);
        slower_in_a_row = 0;
      } else if (++slower_in_a_row == 2) {
        break;
      }
    }
    return with_roomier_cache(best, room);
  }

  /// Returns the plan that needs the least of the device. Its `fits` is false.
  [[nodiscard]] GenerationForecast leanest() const {
    std::optional<GenerationForecast> least;
    for (const Index moves : order_.stage_ends()) {
      const GenerationPlan plan = plan_of(smallest_shape(), /*overlaps=*/false, moves);
      GenerationForecast tried = forecaster_.forecast(plan, smallest_costs_);
      if (!least || tried.gpu_bytes < least->gpu_bytes) least = std::move(tried);
    }
    return least.value_or(GenerationForecast{});
  }

 private:
  /// A plan that needs less memory wins if it takes at most so many times as long.
  static constexpr double near_tie = 1.02;
  /// Steps are taken to gain nothing from more sequences than these.
  static constexpr Index most_sequences = 4096;
  /// The first pass that is tried has so many tokens. Others have 4, 16 or 64 times as many, or as few.
  static constexpr Index usual_pass_tokens = 4096;
  static constexpr Index most_pass_tokens = 65536;
  static constexpr Index pass_ratio = 4;

  [[nodiscard]] const GenerationChoices& choices() const { return options_->choices; }

  [[nodiscard]] DecoderShape smallest_shape() const {
    DecoderShape shape{.sequences = choices().sequences.value_or(1),
                       .pass_tokens = choices().pass_tokens.value_or(1),
                       .cache_tokens = choices().cache_tokens.value_or(1),
                       .longest = longest_sequence(*options_),
                       .images = forecaster_.image_limits()};
    if (shape.images)
      shape.image_share =
          static_cast<double>(forecaster_.image_tokens()) / static_cast<double>(options_->prompt_tokens);
    return shape;
  }

  /// The tokens that so many whole sequences take of the cache. Each has a last page that is partly empty,
  /// and each sample of a shared prompt has a copy of the prompt's last page.
  ///
  /// Where sequences wait for a place, they start at different times, and are seldom all at their full
  /// length. If they are, the youngest is prefilled again later. That costs nothing while steps wait for the
  /// link, so the cache then has room for only three quarters of each answer, and the batch is larger.
  [[nodiscard]] Index cache_tokens(Index sequences, bool must_stream) const {
    if (choices().cache_tokens) return *choices().cache_tokens;
    const Index longest = longest_sequence(*options_);
    const Index prompt = std::min(options_->prompt_tokens, longest);
    Index answer = std::min(options_->new_tokens, longest - prompt);
    if (must_stream && sequences < forecaster_.own_sequences()) answer -= answer / 4;
    const Index spare_pages = options_->samples_per_prompt > 1 ? 2 : 1;
    const Index usual = ceil_div(sequences, options_->samples_per_prompt) * prompt +
                        sequences * (answer + spare_pages * smallest_costs_.page_tokens);
    return std::min(usual, most_cache_tokens(sequences));
  }

  [[nodiscard]] Index most_cache_tokens(Index sequences) const {
    return sequences * round_up(longest_sequence(*options_), smallest_costs_.page_tokens);
  }

  /// Returns the batches to try, from the largest down. Each is the smallest that needs no more rounds.
  [[nodiscard]] std::vector<Index> batches(const GenerationRoom& room, bool must_stream) const {
    if (choices().sequences) return {*choices().sequences};
    const Index wanted = forecaster_.own_sequences();
    std::vector<Index> sizes;
    for (Index rounds = ceil_div(wanted, most_sequences); sizes.empty() || sizes.back() > 1;
         rounds += std::max<Index>(rounds / 3, 1)) {
      const Index size = ceil_div(wanted, rounds);
      // A dry run takes long, so no batch gets one whose pages alone are too much.
      const Index tokens = cache_tokens(size, must_stream);
      const Index bytes_per_token = std::max<Index>(smallest_costs_.bytes_per_cached_token, 1);
      const bool is_hopeless = size > 1 && tokens > std::min(room.device, room.both) / bytes_per_token;
      if (!is_hopeless && (sizes.empty() || sizes.back() != size)) sizes.push_back(size);
    }
    return sizes;
  }

  [[nodiscard]] std::optional<GenerationForecast> with_batch(Index sequences, const GenerationRoom& room,
                                                             bool must_stream) const {
    const Index all_prompt_tokens =
        ceil_div(sequences, options_->samples_per_prompt) * options_->prompt_tokens;
    DecoderShape shape = smallest_shape();
    shape.sequences = sequences;
    shape.pass_tokens = choices().pass_tokens.value_or(std::min(usual_pass_tokens, all_prompt_tokens));
    shape.cache_tokens = cache_tokens(sequences, must_stream);
    std::optional<GenerationForecast> best = with_shape(shape, room);
    if (choices().pass_tokens) return best;

    // A pass always has room for the longest sequence, so a shorter one would save nothing.
    if (!best) {
      while (!best && shape.pass_tokens > shape.longest) {
        shape.pass_tokens = std::max(shape.pass_tokens / pass_ratio, shape.longest);
        best = with_shape(shape, room);
      }
      return best;
    }

    // Only streamed or encoded weights cost a pass the same however long it is.
    const Index most = std::min(most_pass_tokens, all_prompt_tokens);
    while (shape.pass_tokens < most) {
      shape.pass_tokens = std::min(shape.pass_tokens * pass_ratio, most);
      if (shape.pass_tokens <= shape.longest) continue;
      const std::optional<GenerationForecast> tried = with_shape(shape, room);
      if (!tried || near_tie * tried->seconds > best->seconds) break;
      best = tried;
    }
    return best;
  }

  /// With a single slot a ring, no upload overlaps the computing, so that is a last resort.
  [[nodiscard]] std::optional<GenerationForecast> with_shape(const DecoderShape& shape,
                                                             const GenerationRoom& room) const {
    const DecoderCosts costs = workload_->decoder_costs(shape);
    for (const bool overlaps : {true, false}) {
      const auto after = [&, this](Index moves) {
        return forecaster_.forecast(plan_of(shape, overlaps, moves), costs);
      };
      const Index moves = order_.most_that_fit([&](Index tried) { return room.holds(after(tried)); });
      if (moves < 0) continue;
      GenerationForecast forecast = after(moves);
      forecast.fits = true;
      return forecast;
    }
    return std::nullopt;
  }

  [[nodiscard]] GenerationPlan plan_of(const DecoderShape& shape, bool overlaps, Index moves) const {
    GenerationPlan plan{.shape = shape,
                        .segments = order_.after(moves),
                        .ring_depth = choices().ring_depth.value_or(overlaps ? 2 : 1),
                        .segment_slots = choices().segment_slots.value_or(overlaps ? segment_slots() : 1),
                        .graphs = choices().graphs.value_or(machine_->is_gpu)};
    const std::vector<Stay>& chosen = choices().segments;
    for (std::size_t i = 0; !chosen.empty() && i < plan.segments.size(); ++i)
      plan.segments[i] = chosen[i % chosen.size()];
    return plan;
  }

  /// The link should stay busy while the device needs no segment: while a mixer computes, and from the head
  /// of one step to the first experts of the next.
  [[nodiscard]] int segment_slots() const {
    constexpr double longest_pause_seconds = 0.015;
    constexpr Index fewest = 3;
    constexpr Index most = 32;
    Index largest = 1;
    for (const Group& group : workload_->groups.all()) {
      if (group.segment() > 0) largest = std::max(largest, group.stored_bytes());
    }
    if (!machine_->is_gpu) return fewest;
    const auto bytes = static_cast<Index>(longest_pause_seconds * forecaster_.link_bandwidth());
    return static_cast<int>(std::clamp(1 + ceil_div(bytes, largest), fewest, most));
  }

  /// The prompts of one batch may be longer than the mean, so memory that the weights have left goes to the
  /// cache.
  [[nodiscard]] GenerationForecast with_roomier_cache(const GenerationForecast& best,
                                                      const GenerationRoom& room) const {
    if (choices().cache_tokens) return best;
    GenerationPlan plan = best.plan;
    const Index tokens = plan.shape.cache_tokens;
    plan.shape.cache_tokens = std::min(tokens + tokens / 2, most_cache_tokens(plan.shape.sequences));
    GenerationForecast roomier = forecaster_.forecast(plan, workload_->decoder_costs(plan.shape));
    roomier.fits = room.holds(roomier);
    return roomier.fits ? roomier : best;
  }

  const Workload* workload_;
  const Machine* machine_;
  const GenerationOptions* options_;
  GenerationForecaster forecaster_;
  StayingOrder order_;
  DecoderCosts smallest_costs_;
};

}  // namespace megatrain::detail
