// The host's side of generating: it schedules a pass, queues it on the device, and tells the caller of the
// tokens that come back. None of it depends on the backend. Start reading at `GenerationLoop::run`.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <utility>
#include <vector>

#include "megatrain/core/clock.hpp"
#include "megatrain/engine/generation/pixel_source.hpp"
#include "megatrain/engine/generation/scheduler.hpp"
#include "megatrain/engine/step/batch_shard.hpp"
#include "megatrain/ops/sampling.hpp"

namespace megatrain::detail {

/// What one rank's pass has drawn, in the order of `ScheduledPass::turns`.
struct PassResults {
  std::vector<DrawnToken> drawn{};
  std::vector<float> logits{};  ///< If they were asked for, it has a row for each turn.
};

/// Runs the passes of one rank. It hides the backend and the scalar type, so all else is compiled once.
class DecoderDevice {
 public:
  virtual ~DecoderDevice() = default;

  /// Whether a pass may be queued before the results of the one before it are taken. No third may follow.
  [[nodiscard]] virtual bool runs_ahead() const = 0;
  virtual void queue(const ScheduledPass& pass, const SamplingRule& rule, bool returns_logits) = 0;
  /// Waits for the oldest pass whose results have not been taken.
  virtual PassResults take_results() = 0;
  /// Waits for all passes, and drops their results.
  virtual void abandon() = 0;
};

/// One call of `Decoder::generate`, on one rank. All arguments of the constructor must outlive it.
class GenerationLoop {
 public:
  GenerationLoop(DecoderDevice& device, Ranks* ranks, const GenerationForecast& forecast, Index vocabulary,
                 const PatchGrid& grid, const std::vector<Prompt>& prompts, const Sampling& sampling,
                 const GenerationCallbacks& callbacks)
      : device_(&device),
        ranks_(ranks),
        vocabulary_(vocabulary),
        sampling_(&sampling),
        callbacks_(&callbacks),
        scheduler_(prompts, sampling, DecoderSizes::of(forecast.plan.shape),
                   ranks != nullptr ? ranks->size() : 1, prompts_at_once(forecast), grid),
        pixels_(prompts, callbacks, ranks),
        progress_{.completions = count(scheduler_.completions())} {}

  std::vector<Completion> run() {
    const auto own_rank = static_cast<std::size_t>(ranks_ != nullptr ? ranks_->rank() : 0);
    std::vector<ScheduledPass> under_way;
    for (bool goes_on = true; goes_on;) {
      // 1. Queue the next pass. If the pass before it is still under way, the device goes from one to the
      //    other without waiting for the host. A rank without work runs filler, to gather the weights too.
      std::vector<ScheduledPass> next = scheduler_.next_pass();
      if (next.empty() && under_way.empty()) break;
      pixels_.fill(next);
      if (!next.empty()) device_->queue(next[own_rank], rule(), sampling_->return_logits);

      // 2. Report the older of the two, or else the only one.
      if (device_->runs_ahead()) std::swap(next, under_way);
      if (!next.empty()) goes_on = report(next);
    }
    device_->abandon();
    return std::move(scheduler_.completions());
  }

 private:
  /// A prefill reads all weights once more, however short it is. Where they are on the device, that takes as
  /// long as a whole decoding step, so a few places stay free until several prompts can start together.
  static Index prompts_at_once(const GenerationForecast& forecast) {
    return forecast.streamed_bytes == 0 ? ceil_div(forecast.plan.shape.sequences, 16) : 1;
  }

  [[nodiscard]] SamplingRule rule() const {
    const Index choices = sampling_->vocabulary > 0 ? sampling_->vocabulary : vocabulary_;
    return {.repetition_penalty = static_cast<float>(sampling_->repetition_penalty),
            .temperature = static_cast<float>(sampling_->temperature),
            .top_p = static_cast<float>(sampling_->top_p),
            .min_p = static_cast<float>(sampling_->min_p),
            .top_k = static_cast<Token>(sampling_->top_k < choices ? sampling_->top_k : 0),
            .vocabulary = static_cast<Token>(choices)};
  }

  /// Waits for this rank's oldest pass, and returns the results of all ranks.
  std::vector<PassResults> gather_results() {
    PassResults own = device_->take_results();
    std::vector<PassResults> all;
    if (ranks_ == nullptr) {
      all.push_back(std::move(own));
      return all;
    }
    for (std::vector<DrawnToken>& drawn : ranks_->exchange(own.drawn))
      all.push_back({.drawn = std::move(drawn)});
    if (!sampling_->return_logits) return all;
    std::vector<std::vector<float>> logits = ranks_->exchange(own.logits);
    for (std::size_t rank = 0; rank < all.size(); ++rank) all[rank].logits = std::move(logits[rank]);
    return all;
  }

  /// Takes the results of a pass of all ranks, and tells the caller. Returns whether the call goes on.
  bool report(const std::vector<ScheduledPass>& passes) {
    const std::vector<PassResults> results = gather_results();
    bool goes_on = true;
    const auto tell_caller = [&, this] {
      const Index tokens_before = progress_.new_tokens;
      Index prefill_tokens = 0;
      for (std::size_t rank = 0; rank < passes.size(); ++rank) {
        report_turns(passes[rank].turns(), results[rank]);
        prefill_tokens += passes[rank].prefill_tokens();
      }
      count_pass(prefill_tokens, progress_.new_tokens - tokens_before);
      if (callbacks_->on_progress) goes_on = callbacks_->on_progress(progress_);
    };
    // A rank that left alone would leave the others waiting, so all throw or stop if one does.
    if (ranks_ != nullptr) {
      ranks_->together(tell_caller);
    } else {
      tell_caller();
    }
    return sum_over_ranks(ranks_, goes_on ? 0 : 1) == 0;
  }

  void report_turns(const std::vector<SequenceTurn>& turns, const PassResults& results) {
    for (Index i = 0; i < count(turns); ++i) {
      const DrawnToken drawn = view_of(results.drawn)[i];
      Completion* const completion = scheduler_.report(view_of(turns)[i], drawn.token, drawn.log_probability);
      if (completion == nullptr) continue;
      require<NumericError>(std::isfinite(drawn.log_probability), "the model's logits for new token ",
                            completion->tokens.size(), " of prompt ", completion->prompt,
                            " are not finite; check its weights");
      if (sampling_->return_logits) {
        const HostView<const float> row = view_of(results.logits).slice(i * vocabulary_, vocabulary_);
        completion->logits.insert(completion->logits.end(), row.begin(), row.end());
      }
      ++progress_.new_tokens;
      if (callbacks_->on_token) callbacks_->on_token(*completion);
      if (completion->finish_reason == FinishReason::unfinished) continue;
      ++progress_.finished;
      if (callbacks_->on_finish) callbacks_->on_finish(*completion);
    }
  }

  void count_pass(Index prefill_tokens, Index new_tokens) {
    const double previous_time = std::exchange(last_report_time_, now());
    const double seconds = last_report_time_ - previous_time;
    if (prefill_tokens > 0) {
      progress_.prefill_tokens += prefill_tokens;
      progress_.prefill_seconds += seconds;
    } else {
      progress_.decode_tokens += new_tokens;
      progress_.decode_seconds += seconds;
    }
    ++progress_.passes;
    progress_.running = scheduler_.running();
    progress_.preemptions = scheduler_.preemptions();
  }

  DecoderDevice* device_;
  Ranks* ranks_;
  Index vocabulary_;
  const Sampling* sampling_;
  const GenerationCallbacks* callbacks_;
  Scheduler scheduler_;
  PixelSource pixels_;
  GenerationProgress progress_;
  double last_report_time_ = now();
};

}  // namespace megatrain::detail
