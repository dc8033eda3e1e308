// Refuses a call that a decoder cannot take. These checks run on the host before any work is queued, so a
// refused call generates nothing.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "megatrain/core/random.hpp"
#include "megatrain/core/ranks.hpp"
#include "megatrain/engine/generation/prompts.hpp"
#include "megatrain/engine/step/decoder_sizes.hpp"
#include "megatrain/engine/step/image_checks.hpp"
#include "megatrain/engine/step/workload.hpp"

namespace megatrain::detail {

/// Whether a number is one that the device can multiply and divide a logit by, in fp32.
inline bool is_usable_factor(double factor) { return factor >= 1e-20 && factor <= 1e20; }

inline void check_sampling(const Sampling& sampling, Index vocabulary) {
  require(sampling.temperature == 0 || is_usable_factor(sampling.temperature),
          "the temperature must be positive, or 0 for greedy choices, not ", sampling.temperature);
  require(is_usable_factor(sampling.repetition_penalty),
          "the repetition penalty must be positive, and is 1 for none, not ", sampling.repetition_penalty);
  require(sampling.top_k >= 0, "top_k must be positive, or 0 to keep all tokens, not ", sampling.top_k);
  require(sampling.top_p >= 0 && sampling.top_p <= 1, "top_p must lie from 0 to 1, not ", sampling.top_p);
  require(sampling.min_p >= 0 && sampling.min_p <= 1, "min_p must lie from 0 to 1, not ", sampling.min_p);
  require(sampling.vocabulary >= 0 && sampling.vocabulary <= vocabulary, "tokens cannot be chosen among ",
          sampling.vocabulary, ", because the model's vocabulary has ", vocabulary);
  for (const Token token : sampling.stop_tokens) {
    require(token >= 0 && token < vocabulary, "the stop token ", token, " is outside the vocabulary of ",
            vocabulary);
  }
}

/// A sequence can have `longest` tokens.
inline void check_prompts(const std::vector<Prompt>& prompts, Index vocabulary, Index longest) {
  for (Index place = 0; place < count(prompts); ++place) {
    const Prompt& prompt = view_of(prompts)[place];
    require(!prompt.tokens.empty(), "prompt ", place, " has no tokens; give it at least one to start from");
    require(count(prompt.tokens) < longest, "prompt ", place, " has ", prompt.tokens.size(),
            " tokens, which leaves no room for a new one among ", longest, " positions");
    require(prompt.max_new_tokens >= 1, "prompt ", place, " must allow at least one new token, not ",
            prompt.max_new_tokens);
    require(prompt.samples >= 1 && prompt.samples <= std::numeric_limits<Token>::max(), "prompt ", place,
            " cannot have ", prompt.samples, " samples");
    for (const Token token : prompt.tokens) {
      require(token >= 0 && token < vocabulary, "token ", token, " of prompt ", place,
              " is outside the vocabulary of ", vocabulary);
    }
  }
}

inline std::string name_of_image(Index number, Index prompt) {
  return concat("image ", number, " of prompt ", prompt);
}

/// Checks the images of the prompt at that `place` in its list, and returns the least limits that allow them.
/// Pixels that are missing are not its concern.
inline ImageLimits check_images_of(const Prompt& prompt, Index place, const TowerTiles& tower) {
  ImageLimits needed;
  Index previous_end = 0;
  for (Index number = 0; number < count(prompt.images); ++number) {
    const Image& image = view_of(prompt.images)[number];
    const std::string name = name_of_image(number, place);
    check_image_size(image, name, tower);
    if (!image.pixels.empty()) check_pixels(image, name);
    const Index tokens = tower.shape.grid.tokens(image);
    require(image.first_token >= previous_end && image.first_token <= count(prompt.tokens) - tokens, name,
            " has ", tokens, " tokens from index ", image.first_token,
            " on, but must lie within the prompt and behind the image before it");
    previous_end = image.first_token + tokens;
    needed.tokens_per_sequence += tokens;
    needed.tokens_per_image = std::max(needed.tokens_per_image, tokens);
  }
  return needed;
}

/// `limits` are those of `DecoderShape::images`.
inline void check_prompt_images(const std::vector<Prompt>& prompts, const TowerTiles& tower,
                                const std::optional<ImageLimits>& limits) {
  for (Index place = 0; place < count(prompts); ++place) {
    const ImageLimits needed = check_images_of(view_of(prompts)[place], place, tower);
    if (needed.tokens_per_sequence == 0) continue;
    if (!limits) {
      throw InvalidArgument(
          concat("prompt ", place,
                 " has images, but the decoder was planned for none; set GenerationOptions::images"));
    }
    require(needed.tokens_per_sequence <= limits->tokens_per_sequence &&
                needed.tokens_per_image <= limits->tokens_per_image,
            "the images of prompt ", place, " have ", needed.tokens_per_sequence,
            " tokens, and the largest has ", needed.tokens_per_image,
            ", but GenerationOptions::images has room for ", limits->tokens_per_sequence, " and ",
            limits->tokens_per_image);
  }
}

/// Sets `images` and `image_tokens` for just these prompts, whose images it checks.
inline void make_room_for_images(GenerationOptions& options, const std::vector<Prompt>& prompts,
                                 const TowerTiles& tower) {
  ImageLimits most;
  Index tokens = 0;
  for (Index place = 0; place < count(prompts); ++place) {
    const ImageLimits needed = check_images_of(view_of(prompts)[place], place, tower);
    most.tokens_per_sequence = std::max(most.tokens_per_sequence, needed.tokens_per_sequence);
    most.tokens_per_image = std::max(most.tokens_per_image, needed.tokens_per_image);
    tokens += needed.tokens_per_sequence;
  }
  if (tokens > 0) options.images = most;
  options.image_tokens = ceil_div(tokens, count(prompts));
}

/// Returns the options of a decoder for just these prompts, which it checks. There is at least one.
inline GenerationOptions options_for_prompts(const std::vector<Prompt>& prompts, const Workload& workload) {
  Index positions = DecoderSizes::limit - 1;
  for (Index tile = workload.tower.layers + 1; tile < workload.tiles(); ++tile) {
    const LayerTraits& layer = view_of(workload.traits)[tile];
    if (layer.max_positions > 0) positions = std::min(positions, layer.max_positions);
  }
  check_prompts(prompts, workload.vocabulary(), positions);

  GenerationOptions options{.sequences = 0};
  Index prompt_tokens = 0;
  for (const Prompt& prompt : prompts) {
    const Index new_tokens = std::min(prompt.max_new_tokens, positions - count(prompt.tokens));
    options.sequences += prompt.samples;
    options.new_tokens = std::max(options.new_tokens, new_tokens);
    options.longest = std::max(options.longest, count(prompt.tokens) + new_tokens);
    prompt_tokens += count(prompt.tokens);
  }
  options.prompt_tokens = prompt_tokens / count(prompts);
  options.new_tokens = std::min(options.new_tokens, options.longest - options.prompt_tokens);
  options.samples_per_prompt = options.sequences / count(prompts);
  make_room_for_images(options, prompts, workload.tower);
  return options;
}

/// All ranks call it, and all throw unless their arguments are the same. Ranks that differ would schedule
/// different passes, and wait for each other for ever.
inline void require_same_prompts(Ranks& ranks, const std::vector<Prompt>& prompts, const Sampling& sampling) {
  Random hash(sampling.seed);
  const auto add_tokens = [&](const std::vector<Token>& tokens) {
    hash = hash.fork(count(tokens));
    for (const Token token : tokens) hash = hash.fork(token);
  };
  for (const double number :
       {sampling.repetition_penalty, sampling.temperature, sampling.top_p, sampling.min_p}) {
    hash = hash.fork(bit_cast<Index>(number));
  }
  hash = hash.fork(sampling.top_k).fork(sampling.vocabulary).fork(sampling.return_logits ? 1 : 0);
  add_tokens(sampling.stop_tokens);
  for (const Prompt& prompt : prompts) {
    add_tokens(prompt.tokens);
    hash = hash.fork(prompt.max_new_tokens).fork(prompt.samples);
    hash = hash.fork(prompt.number.value_or(-1)).fork(prompt.first_sample);
    for (const Image& image : prompt.images)
      hash = hash.fork(image.height).fork(image.width).fork(image.first_token).fork(count(image.pixels));
  }
  const std::vector<std::vector<std::uint64_t>> hashes = ranks.exchange(std::vector{hash.bits(0)});
  require(std::ranges::count(hashes, hashes.front()) == count(hashes),
          "the ranks were given different prompts or sampling; give each all prompts, which they share out");
}

}  // namespace megatrain::detail
