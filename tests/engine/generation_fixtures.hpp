// Prompts, random placements for generating, and comparisons of completions with whole forward passes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "engine/tower_fixtures.hpp"

namespace megatrain::test {

/// One prompt of each length, with other tokens in each.
inline std::vector<Prompt> random_prompts(const std::vector<Index>& lengths, Index new_tokens,
                                          Index samples = 1) {
  std::vector<Prompt> prompts;
  for (const Index length : lengths) {
    prompts.push_back({.tokens = random_tokens(length, mixed_vocabulary, 40 + prompts.size()),
                       .max_new_tokens = new_tokens,
                       .samples = samples});
  }
  return prompts;
}

/// They have up to 22 tokens, of which up to 10 are those of images. The first has two images of odd sizes,
/// the second has none, the third is all image, and the fourth has two that touch.
inline std::vector<Prompt> prompts_with_images(Index new_tokens, Index samples = 1) {
  std::vector<Prompt> prompts = random_prompts({22, 5, 6, 9}, new_tokens, samples);
  prompts[0].images = {random_image(2, 2, 3, 1), random_image(15, 4, 1, 2)};
  prompts[2].images = {random_image(0, 3, 2, 3)};
  prompts[3].images = {random_image(1, 1, 1, 4), random_image(2, 2, 2, 5)};
  return prompts;
}

inline std::vector<Prompt> without_pixels(std::vector<Prompt> prompts) {
  for (Prompt& prompt : prompts) {
    for (Image& image : prompt.images) image.pixels.clear();
  }
  return prompts;
}

/// The cache and the batch may be as small as one sequence, so that sequences wait.
inline GenerationOptions random_generation(const Random& random, Index longest) {
  Index draws = 0;
  const auto below = [&](Index bound) { return random.below(draws++, bound); };
  GenerationOptions options{.sequences = 8, .longest = longest};
  options.choices = {.sequences = 1 + below(7),
                     .pass_tokens = 1 + below(3 * longest),
                     .cache_tokens = 1 + below(4 * longest),
                     .ring_depth = 1 + static_cast<int>(below(3)),
                     .segment_slots = 1 + static_cast<int>(below(4))};
  const bool all_stay = below(3) == 0;
  for (int i = 0; i < 5; ++i)
    options.choices.segments.push_back(static_cast<Stay>(all_stay ? 1 + below(2) : below(3)));
  options.choices.graphs = all_stay;
  return options;
}

/// The prompt with the first `new_tokens` of a completion.
inline std::vector<Token> text_of(const std::vector<Prompt>& prompts, const Completion& completion,
                                  Index new_tokens) {
  std::vector<Token> text = view_of(prompts)[completion.prompt].tokens;
  text.insert(text.end(), completion.tokens.begin(), completion.tokens.begin() + new_tokens);
  return text;
}

/// Checks each completion's log-probabilities against a forward pass of its whole text, which has no cache.
/// The trainer takes sequences of `seq_len` tokens.
template <class AnyTrainer>
void check_against_whole_pass(AnyTrainer& trainer, Index seq_len, const std::vector<Prompt>& prompts,
                              const std::vector<Completion>& completions, double tolerance = 2e-5) {
  REQUIRE_FALSE(completions.empty());
  for (const Completion& completion : completions) {
    CAPTURE(completion.prompt);
    CAPTURE(completion.sample);
    const Index new_tokens = detail::count(completion.tokens);
    const std::vector<Token> text = text_of(prompts, completion, new_tokens);
    const Index inputs = detail::count(text) - 1;
    Batch batch{.sequences = 1, .length = seq_len};
    batch.images = view_of(prompts)[completion.prompt].images;
    for (Index i = 0; i < seq_len; ++i) {
      batch.tokens.push_back(i < inputs ? view_of(text)[i] : 0);
      batch.targets.push_back(i < inputs ? view_of(text)[i + 1] : no_target);
      batch.positions.push_back(static_cast<Token>(i < inputs ? i : i - inputs));
    }
    const std::vector<float> all = trainer.token_log_probabilities(batch);
    const std::vector<float> expected(all.begin() + inputs - new_tokens, all.begin() + inputs);
    CHECK(relative_error(completion.log_probabilities, expected) <= tolerance);
  }
}

/// Checks the logits of each new token against a forward pass of all tokens before it, which has no cache.
/// The completions must have been made with `return_logits`, and must have their full lengths.
template <class AnyTrainer>
void check_logits_against_whole_passes(AnyTrainer& trainer, const std::vector<Prompt>& prompts,
                                       const std::vector<Completion>& completions) {
  REQUIRE(completions.size() == prompts.size());
  for (const Completion& completion : completions) {
    CAPTURE(completion.prompt);
    const Prompt& prompt = view_of(prompts)[completion.prompt];
    const Index new_tokens = prompt.max_new_tokens;
    REQUIRE(detail::count(completion.logits) == new_tokens * mixed_vocabulary);
    for (Index i = 0; i < new_tokens; ++i) {
      CAPTURE(i);
      const auto row = completion.logits.begin() + i * mixed_vocabulary;
      const std::vector<float> cached(row, row + mixed_vocabulary);
      CHECK(relative_error(cached, trainer.predict(text_of(prompts, completion, i), {}, prompt.images)) <=
            2e-5);
    }
  }
}

inline void check_same_completions(const std::vector<Completion>& actual,
                                   const std::vector<Completion>& expected) {
  REQUIRE(actual.size() == expected.size());
  for (std::size_t i = 0; i < expected.size(); ++i) {
    CAPTURE(i);
    CHECK(actual[i].tokens == expected[i].tokens);
    CHECK(actual[i].finish_reason == expected[i].finish_reason);
    CHECK(relative_error(actual[i].log_probabilities, expected[i].log_probabilities) <= 2e-5);
  }
}

/// Callbacks that leave the last progress in `last`.
inline GenerationCallbacks keeping_progress(GenerationProgress& last) {
  return {.on_progress = [&last](const GenerationProgress& progress) {
    last = progress;
    return true;
  }};
}

}  // namespace megatrain::test
