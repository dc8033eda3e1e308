// Continuous batching: decides which sequences take part in each pass, on which rank, and where they lie in
// that rank's cache. It is host code, and touches no device. Start reading at `next_pass`.
#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "megatrain/core/random.hpp"
#include "megatrain/engine/generation/cache_book.hpp"
#include "megatrain/engine/generation/prompts.hpp"
#include "megatrain/engine/generation/scheduled_pass.hpp"
#include "megatrain/engine/step/decoder_sizes.hpp"
#include "megatrain/engine/step/image_feed.hpp"

namespace megatrain::detail {

/// Schedules one call of a decoder, and owns its completions. Prompts start in their order. Every rank has
/// the same scheduler and reports the same tokens to it, so all ranks know each other's passes.
///
/// The scheduler may run one pass ahead: a pass can be scheduled before the tokens of the pass before it are
/// reported. A sequence that has drawn a stop token then takes part once more, and that token is ignored.
///
/// A sequence takes its pages as it grows, since most end long before their limit. If none is left, the
/// youngest sequence is *preempted*: it gives up its place, waits, and is then prefilled with all its tokens.
class Scheduler {
 public:
  /// The arguments must have passed the checks of prompt_checks.hpp, and must outlive the scheduler. A pass
  /// has a prefill only if `prompts_at_once` can start in it, or else all that are waiting.
  Scheduler(const std::vector<Prompt>& prompts, const Sampling& sampling, const DecoderSizes& sizes,
            int ranks = 1, Index prompts_at_once = 1, PatchGrid grid = {})
      : prompts_(&prompts),
        sampling_(&sampling),
        sizes_(sizes),
        prompts_at_once_(prompts_at_once),
        grid_(grid),
        ranks_(static_cast<std::size_t>(ranks), Rank{.cache = CacheBook(sizes.sequences, sizes.pages)}) {
    for (Index place = 0; place < count(prompts); ++place) {
      const Prompt& prompt = view_of(prompts)[place];
      waiting_.push_back({.first_completion = count(completions_), .samples = prompt.samples});
      for (Index sample = 0; sample < prompt.samples; ++sample)
        completions_.push_back({.prompt = place, .sample = prompt.first_sample + sample});
    }
  }

  /// Returns the next pass of each rank, or an empty list if no rank has work left.
  std::vector<ScheduledPass> next_pass() {
    // 1. Sequences that have ended give up their places. The others each need a page for their last token.
    const Index preemptions_before = preemptions_;
    std::vector<ScheduledPass> passes;
    for (Rank& rank : ranks_) {
      retire(rank);
      grow(rank);
      ScheduledPass& pass = passes.emplace_back();
      for (Sequence& sequence : rank.running) pass.decoding.push_back(take_turn(sequence));
    }

    // 2. Waiting sequences take the room that is left. One that was preempted just now may still lack the
    //    report of its last token, and it is first in line, so then none starts.
    if (preemptions_ == preemptions_before) admit(passes);
    if (running() == 0) passes.clear();
    const bool has_images =
        std::ranges::any_of(passes, [](const ScheduledPass& pass) { return pass.image_tokens > 0; });
    for (ScheduledPass& pass : passes) pass.visits_tower = has_images;
    return passes;
  }

  /// Reports the token that a turn has drawn. Returns its completion, or null if that had ended already.
  Completion* report(const SequenceTurn& turn, Token token, float log_probability) {
    Completion& completion = view_of(completions_)[turn.completion];
    if (has_ended(turn.completion)) return nullptr;
    completion.tokens.push_back(token);
    completion.log_probabilities.push_back(log_probability);
    if (std::ranges::count(sampling_->stop_tokens, token) > 0) {
      completion.finish_reason = FinishReason::stop;
    } else if (known_length(turn.completion) == final_length(turn.completion)) {
      completion.finish_reason = FinishReason::length;
    }
    return &completion;
  }

  /// The sequences that have a place in a cache and have not ended.
  [[nodiscard]] Index running() const {
    Index total = 0;
    for (const Rank& rank : ranks_) {
      for (const Sequence& sequence : rank.running) total += has_ended(sequence.completion) ? 0 : 1;
    }
    return total;
  }

  [[nodiscard]] Index preemptions() const { return preemptions_; }
  [[nodiscard]] std::vector<Completion>& completions() { return completions_; }

 private:
  /// A sequence is admitted only if all can then grow by half of what is left to them, or by so many tokens.
  static constexpr Index most_reserved_tokens = 256;

  struct Sequence {
    Index completion = 0;
    Index length = 0;  // This counts the tokens of all its scheduled turns, reported or not.
    CachePlace place{};
  };

  struct Rank {
    CacheBook cache;
    std::vector<Sequence> running{};  // The oldest comes first.
    Index reserved_pages = 0;         // The running sequences are expected to take so many more.
  };

  /// Consecutive completions that have the same tokens so far: a prompt's samples, or one that was preempted.
  struct Waiting {
    Index first_completion = 0;
    Index samples = 0;
  };

  [[nodiscard]] const Completion& completion_at(Index place) const { return view_of(completions_)[place]; }
  [[nodiscard]] const Prompt& prompt_of(Index completion) const {
    return view_of(*prompts_)[completion_at(completion).prompt];
  }
  [[nodiscard]] bool has_ended(Index completion) const {
    return completion_at(completion).finish_reason != FinishReason::unfinished;
  }
  [[nodiscard]] Index known_length(Index completion) const {
    return count(prompt_of(completion).tokens) + count(completion_at(completion).tokens);
  }
  [[nodiscard]] Index final_length(Index completion) const {
    const Prompt& prompt = prompt_of(completion);
    return count(prompt.tokens) + std::min(prompt.max_new_tokens, sizes_.longest - count(prompt.tokens));
  }

  [[nodiscard]] Index image_tokens(Index completion) const {
    Index tokens = 0;
    for (const Image& image : prompt_of(completion).images) tokens += grid_.tokens(image);
    return tokens;
  }

  /// The pages that a sequence of this length is expected to reach. Its very last token needs none.
  [[nodiscard]] Index expected_pages(Index completion, Index length) const {
    const Index left = final_length(completion) - 1 - length;
    return sizes_.pages_for(length + std::min(ceil_div(left, 2), most_reserved_tokens));
  }

  void retire(Rank& rank) const {
    const auto is_done = [this](const Sequence& sequence) {
      return has_ended(sequence.completion) || sequence.length == final_length(sequence.completion);
    };
    for (const Sequence& sequence : rank.running) {
      if (is_done(sequence)) rank.cache.release(sequence.place);
    }
    std::erase_if(rank.running, is_done);
  }

  /// The cache has room for any one sequence, so the oldest is never preempted, and the call always ends.
  void grow(Rank& rank) {
    rank.reserved_pages = 0;
    for (std::size_t i = 0; i < rank.running.size();) {
      Sequence& sequence = rank.running[i];
      const Index pages = sizes_.pages_for(sequence.length);
      if (pages - count(sequence.place.pages) > rank.cache.free_pages()) {
        preempt_youngest(rank);
        continue;
      }
      rank.cache.grow(sequence.place, pages);
      rank.reserved_pages += expected_pages(sequence.completion, sequence.length) - pages;
      ++i;
    }
  }

  void preempt_youngest(Rank& rank) {
    rank.cache.release(rank.running.back().place);
    waiting_.push_front({.first_completion = rank.running.back().completion, .samples = 1});
    rank.running.pop_back();
    ++preemptions_;
  }

  SequenceTurn take_turn(Sequence& sequence) const {
    const Completion& completion = completion_at(sequence.completion);
    const Prompt& prompt = prompt_of(sequence.completion);
    const Index new_tokens = sequence.length - count(prompt.tokens);
    const bool is_reported = new_tokens > 0 && new_tokens == count(completion.tokens);
    const Random noise =
        Random(sampling_->seed).fork(prompt.number.value_or(completion.prompt)).fork(completion.sample);
    const Index position = sequence.length++ - 1;
    Index grid_position = position;
    for (const Image& image : prompt.images) grid_position -= unused_positions(image, grid_);
    return {.completion = sequence.completion,
            .slot = sequence.place.slot,
            .position = static_cast<Token>(position),
            .page = sequence.place.pages.back(),
            .last_token = is_reported ? completion.tokens.back() : 0,
            .noise_key = noise.bits(new_tokens),
            .grid_position = static_cast<Token>(grid_position)};
  }

  /// Starts waiting sequences in their order, each on the least busy rank that has room, until one has none.
  void admit(std::vector<ScheduledPass>& passes) {
    const Index fewest_slots = std::min({prompts_at_once_, count(waiting_), sizes_.sequences});
    while (!waiting_.empty()) {
      Waiting& next = waiting_.front();
      if (next.samples == 0 || has_ended(next.first_completion)) {
        waiting_.pop_front();
        continue;
      }
      std::optional<std::size_t> chosen;
      for (std::size_t i = 0; i < ranks_.size(); ++i) {
        const bool is_better = !chosen || ranks_[i].running.size() < ranks_[*chosen].running.size();
        const bool is_worth_a_prefill =
            !passes[i].rows.empty() || ranks_[i].cache.free_slots() >= fewest_slots;
        if (is_better && is_worth_a_prefill && samples_to_start(ranks_[i], next) > 0 &&
            row_for(passes[i], next))
          chosen = i;
      }
      if (!chosen) return;
      start(ranks_[*chosen], passes[*chosen], next);
    }
  }

  /// How many of the waiting samples should start on this rank now.
  [[nodiscard]] Index samples_to_start(const Rank& rank, const Waiting& next) const {
    const Index length = known_length(next.first_completion);
    const Index shared_pages = length / sizes_.page_tokens;
    const Index own_pages = expected_pages(next.first_completion, length) - shared_pages;
    const Index spare_pages = rank.cache.free_pages() - rank.reserved_pages - shared_pages;
    if (spare_pages < own_pages) return 0;
    Index samples = std::min(next.samples, rank.cache.free_slots());
    if (own_pages > 0) samples = std::min(samples, spare_pages / own_pages);

    // Samples that start apart each pay for the prefill, so a few wait for the rest.
    const Index fewest = rank.running.empty() ? 1 : std::min(next.samples, ceil_div(sizes_.sequences, 4));
    return samples >= fewest ? samples : 0;
  }

  /// Returns the number of the first row that can take the prefill, which may be a new one.
  [[nodiscard]] std::optional<std::size_t> row_for(const ScheduledPass& pass, const Waiting& next) const {
    if (pass.image_tokens + image_tokens(next.first_completion) > sizes_.images.tokens) return std::nullopt;
    const Index length = known_length(next.first_completion);
    const Index most_packed = std::min(sizes_.longest_row, DecoderSizes::packed_row);
    Index room = sizes_.prefill_tokens;
    for (const PrefillRow& row : pass.rows) room -= sizes_.row_length(row.tokens);
    for (std::size_t i = 0; i < pass.rows.size(); ++i) {
      const Index tokens = pass.rows[i].tokens;
      if (tokens + length > most_packed) continue;
      if (sizes_.row_length(tokens + length) - sizes_.row_length(tokens) <= room) return i;
    }
    if (sizes_.row_length(length) <= room) return pass.rows.size();
    return std::nullopt;
  }

  void start(Rank& rank, ScheduledPass& pass, Waiting& next) {
    const Index samples = samples_to_start(rank, next);
    const Index first = next.first_completion;
    const Index length = known_length(first);
    Prefill prefill{.tokens = prompt_of(first).tokens,
                    .final_length = static_cast<Token>(final_length(first) - 1),
                    .prompt = completion_at(first).prompt};
    const std::vector<Token>& new_tokens = completion_at(first).tokens;
    prefill.tokens.insert(prefill.tokens.end(), new_tokens.begin(), new_tokens.end());

    // The samples share the pages that are full. Each has its own copy of one that it will write to.
    const std::size_t leader = rank.running.size();
    for (Index i = 0; i < samples; ++i) {
      CachePlace place = i == 0 ? rank.cache.open()
                                : rank.cache.fork(rank.running[leader].place, length / sizes_.page_tokens);
      rank.cache.grow(place, sizes_.pages_for(length));
      rank.reserved_pages += expected_pages(first, length) - count(place.pages);
      rank.running.push_back({.completion = first + i, .length = length, .place = std::move(place)});
      prefill.samples.push_back(take_turn(rank.running.back()));
    }
    prefill.pages = rank.running[leader].place.pages;

    const std::size_t row = row_for(pass, next).value_or(0);
    if (row == pass.rows.size()) pass.rows.emplace_back();
    pass.rows[row].tokens += length;
    pass.image_tokens += image_tokens(first);
    pass.rows[row].prefills.push_back(std::move(prefill));
    next = {.first_completion = first + samples, .samples = next.samples - samples};
  }

  const std::vector<Prompt>* prompts_;
  const Sampling* sampling_;
  DecoderSizes sizes_;
  Index prompts_at_once_;
  PatchGrid grid_;
  std::vector<Rank> ranks_;
  std::vector<Completion> completions_;  // They are ordered by prompt, and then by sample.
  std::deque<Waiting> waiting_;
  Index preemptions_ = 0;
};

}  // namespace megatrain::detail
