// The scheduler and the cache's bookkeeping, without a model. A cache of plain tokens stands in for the
// device.
#include "megatrain/engine/generation/scheduler.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "support/numbers.hpp"

namespace megatrain::test {
namespace {

/// Stores each token where a layer would store its keys, and draws a token that depends on all that a
/// sequence finds in its pages. So a page that is lost, shared wrongly or overwritten changes the result.
class TokenCache {
 public:
  explicit TokenCache(const detail::DecoderSizes& sizes) : sizes_(sizes) {}

  std::vector<Token> run(const detail::ScheduledPass& pass) {
    for (const detail::SequenceTurn& turn : pass.decoding) {
      std::vector<Token>& table = tables_.at(turn.slot);
      table.resize(static_cast<std::size_t>(sizes_.pages_for(turn.position + 1)));
      table.back() = turn.page;
      at(turn.slot, turn.position) = last_tokens_.at(turn.slot);
    }
    Index prefill_tokens = 0;
    for (const detail::PrefillRow& row : pass.rows) {
      REQUIRE(row.tokens <= sizes_.row_length(row.tokens));
      prefill_tokens += sizes_.row_length(row.tokens);
      for (const detail::Prefill& prefill : row.prefills) store(prefill);
    }
    REQUIRE(prefill_tokens <= sizes_.prefill_tokens);

    std::vector<Token> drawn;
    for (const detail::SequenceTurn& turn : pass.turns()) {
      Random hash(turn.noise_key);
      for (Index position = 0; position <= turn.position; ++position)
        hash = hash.fork(at(turn.slot, position));
      drawn.push_back(static_cast<Token>(hash.below(0, 30)));
      last_tokens_[turn.slot] = drawn.back();
    }
    return drawn;
  }

 private:
  Token& at(Token slot, Index position) {
    const Token page = view_of(tables_.at(slot))[position / sizes_.page_tokens];
    return view_of(tokens_)[page * sizes_.page_tokens + position % sizes_.page_tokens];
  }

  void store(const detail::Prefill& prefill) {
    for (const detail::SequenceTurn& turn : prefill.samples) {
      REQUIRE(turn.slot < sizes_.sequences);
      tables_[turn.slot] = prefill.pages;
      tables_[turn.slot].back() = turn.page;
      for (Index i = 0; i <= turn.position; ++i) at(turn.slot, i) = view_of(prefill.tokens)[i];
    }
  }

  detail::DecoderSizes sizes_;
  std::vector<Token> tokens_ =
      std::vector<Token>(static_cast<std::size_t>(sizes_.pages * sizes_.page_tokens));
  std::map<Token, std::vector<Token>> tables_;  // For each slot.
  std::map<Token, Token> last_tokens_;
};

struct ScheduledCall {
  std::vector<std::vector<Token>> completions{};
  Index passes = 0;
  Index prefill_tokens = 0;
  Index preemptions = 0;
};

/// Reports each pass only when the next has been scheduled, as a decoder does.
ScheduledCall run_schedule(const std::vector<Prompt>& prompts, const Sampling& sampling,
                           const DecoderShape& shape, int ranks = 1, Index prompts_at_once = 1) {
  const auto sizes = detail::DecoderSizes::of(shape);
  detail::Scheduler scheduler(prompts, sampling, sizes, ranks, prompts_at_once);
  std::vector<TokenCache> caches(static_cast<std::size_t>(ranks), TokenCache(sizes));
  ScheduledCall schedule;
  std::vector<std::pair<detail::SequenceTurn, Token>> unreported;
  while (true) {
    const std::vector<detail::ScheduledPass> passes = scheduler.next_pass();
    if (passes.empty() && unreported.empty()) break;
    for (const auto& [turn, token] : std::exchange(unreported, {})) scheduler.report(turn, token, 0);
    for (std::size_t rank = 0; rank < passes.size(); ++rank) {
      const std::vector<detail::SequenceTurn> turns = passes[rank].turns();
      const std::vector<Token> drawn = caches[rank].run(passes[rank]);
      for (std::size_t i = 0; i < turns.size(); ++i) unreported.emplace_back(turns[i], drawn[i]);
      schedule.prefill_tokens += passes[rank].prefill_tokens();
    }
    schedule.passes += passes.empty() ? 0 : 1;
  }
  for (const Completion& completion : scheduler.completions()) {
    CHECK(completion.finish_reason != FinishReason::unfinished);
    schedule.completions.push_back(completion.tokens);
  }
  schedule.preemptions = scheduler.preemptions();
  return schedule;
}

TEST_CASE("every schedule gives each sequence what it gets alone") {
  constexpr Index longest = 70;
  Index preemptions = 0;
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    CAPTURE(seed);
    Index draws = 0;
    const auto below = [&](Index bound) { return Random(seed).below(draws++, bound); };
    std::vector<Prompt> prompts;
    for (std::uint64_t i = 0; i < 5; ++i) {
      const Index length = below(3) == 0 ? 16 * (1 + below(4)) : 1 + below(longest - 1);
      prompts.push_back({random_tokens(length, 30, seed + i), 1 + below(60), 1 + below(4)});
    }
    const Sampling sampling{.seed = seed, .stop_tokens = std::vector<Token>(seed % 2, 0)};
    const DecoderShape shape{1 + below(9), 1 + below(200), 1 + below(250), longest};
    const ScheduledCall schedule =
        run_schedule(prompts, sampling, shape, 1 + static_cast<int>(seed % 3), 1 + below(3));
    CHECK(schedule.completions == run_schedule(prompts, sampling, {.longest = longest}).completions);
    preemptions += schedule.preemptions;
  }
  CHECK(preemptions > 0);
}

TEST_CASE("the samples of a prompt share its prefill and its full pages") {
  // The prompt has four full pages. Eight samples then need one more each, and not five.
  const std::vector<Prompt> prompts{{.tokens = random_tokens(70, 30, 1), .max_new_tokens = 10, .samples = 8}};
  const ScheduledCall schedule =
      run_schedule(prompts, {}, {.sequences = 8, .cache_tokens = 12 * 16, .longest = 80});
  CHECK(schedule.prefill_tokens == 70);
  CHECK(schedule.passes == 10);
}

TEST_CASE("a finished sequence gives its place to the next at once") {
  std::vector<Prompt> prompts(4, {.tokens = {1, 2}, .max_new_tokens = 3});
  prompts[0].max_new_tokens = 9;
  CHECK(run_schedule(prompts, {}, {.sequences = 2, .cache_tokens = 32, .longest = 16}).passes == 9);
}

TEST_CASE("prompts that should start together wait for enough places, but the last one does not") {
  std::vector<Prompt> prompts(3, {.tokens = {1, 2}, .max_new_tokens = 2});
  prompts[0].max_new_tokens = 6;
  const DecoderShape shape{.sequences = 2, .cache_tokens = 32, .longest = 16};
  CHECK(run_schedule(prompts, {}, shape, 1, 2).passes == 6);
  prompts.push_back(prompts.back());
  CHECK(run_schedule(prompts, {}, shape, 1, 2).passes == 8);
}

TEST_CASE("one pass prefills many rows") {
  const std::vector<Prompt> prompts(9, {.tokens = std::vector<Token>(1024), .max_new_tokens = 1});
  const DecoderShape shape{.sequences = 9, .pass_tokens = 9216, .cache_tokens = 9216, .longest = 1025};
  CHECK(run_schedule(prompts, {}, shape).passes == 1);
}

TEST_CASE("a page is free again when the last sequence that shares it has gone") {
  detail::CacheBook book(2, 3);
  detail::CachePlace first = book.open();
  book.grow(first, 2);
  detail::CachePlace second = book.fork(first, 1);
  book.grow(second, 2);
  CHECK(second.pages == std::vector<Token>{0, 2});
  CHECK_THROWS_AS(book.open(), OutOfMemory);
  book.release(first);
  CHECK(book.free_pages() == 1);
  book.release(second);
  CHECK(book.free_pages() == 3);
  CHECK(book.free_slots() == 2);
}

}  // namespace
}  // namespace megatrain::test
