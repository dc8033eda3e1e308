// What goes into generation and what comes out of it: prompts, the way to sample, and completions. All of it
// is plain data. engine/generation/decoder.hpp has the class that generates.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "megatrain/core/image.hpp"
#include "megatrain/core/types.hpp"

namespace megatrain {

/// A text to continue.
struct Prompt {
  std::vector<Token> tokens{};
  /// The most tokens of each completion. A completion also ends where the model's positions do.
  Index max_new_tokens = 256;
  /// So many completions are drawn. They share the work on the prompt, and its memory.
  Index samples = 1;
  /// Keys the noise of its samples, so that a prompt can be drawn again in another call with the same result.
  /// The default is the prompt's place in its list.
  std::optional<Index> number{};
  /// The number of its first sample. A call that asks only for the later samples of a prompt sets it.
  Index first_sample = 0;
  /// They are in the order of their tokens, for which `tokens` has any ids. An image may lack its pixels if
  /// `GenerationCallbacks::fetch_pixels` gives them.
  std::vector<Image> images{};
};

/// How each token is chosen. The steps apply in the order of the members, and mean what they do in Hugging
/// Face's transformers. The defaults draw from the model's own distribution.
struct Sampling {
  /// Divides the positive logits, and multiplies the negative ones, of the tokens that the prompt or the
  /// completion has already.
  double repetition_penalty = 1;
  double temperature = 1;  ///< Divides the logits. With 0 the likeliest token is taken, which is greedy.
  Index top_k = 0;         ///< Keeps so many of the likeliest tokens, and those that tie. 0 keeps all.
  double top_p = 1;        ///< Keeps the fewest likeliest tokens that have so much probability together.
  double min_p = 0;        ///< Keeps the tokens that have this fraction of the likeliest one's probability.
  /// The noise is a function of this, the prompt's number, the sample's number and the position alone.
  std::uint64_t seed = 0;
  std::vector<Token> stop_tokens{};  ///< Any of these ends a completion, and is its last token.
  Index vocabulary = 0;              ///< Only ids below this are chosen. 0 allows all of the model's.
  /// Fills `Completion::logits`. That is slow, and meant for checking a model.
  bool return_logits = false;
};

enum class FinishReason : std::uint8_t {
  unfinished,  ///< The completion is still growing, or the caller stopped before it ended.
  stop,        ///< Its last token is a stop token.
  length,      ///< It has `max_new_tokens` tokens, or the model has no more positions.
};

/// One continuation of a prompt.
struct Completion {
  Index prompt = 0;             ///< Its prompt's place in the list.
  Index sample = 0;             ///< Its number among that prompt's samples, counted from `first_sample`.
  std::vector<Token> tokens{};  ///< The new tokens, without the prompt.
  /// For each of them, its log-probability under the model itself, before any step of `Sampling`.
  std::vector<float> log_probabilities{};
  FinishReason finish_reason = FinishReason::unfinished;
  /// If `Sampling::return_logits` is set, this has a row of the model's logits for each token.
  std::vector<float> logits{};
};

/// What a call has done so far, on all ranks together.
struct GenerationProgress {
  Index completions = 0;  ///< So many are asked for.
  Index finished = 0;
  Index running = 0;  ///< These have a place in the cache now. The others that are unfinished wait for one.
  /// The tokens that went through prefill. Samples that start together count their prompt once.
  Index prefill_tokens = 0;
  Index new_tokens = 0;
  Index passes = 0;  ///< The passes through the model. Each gives every running sequence one token.
  /// The time of the passes that had a prefill in them, and that of the others.
  double prefill_seconds = 0;
  double decode_seconds = 0;
  Index decode_tokens = 0;  ///< The new tokens of the passes that `decode_seconds` counts.
  /// So often a sequence gave up its place in a full cache. It lost no token, and went on later.
  Index preemptions = 0;
};

/// Any of these may be empty. They are called on the caller's thread, and on every rank alike. The device
/// goes on computing meanwhile. An exception from one ends the call, and leaves the trainer usable.
struct GenerationCallbacks {
  /// Is called when a completion has gained a token, which is `tokens.back()`.
  std::function<void(const Completion&)> on_token{};
  /// Is called when a completion has ended, after `on_token` for its last token.
  std::function<void(const Completion&)> on_finish{};
  /// Is called after each pass through the model. If it returns false on any rank, the call ends early.
  std::function<bool(const GenerationProgress&)> on_progress{};
  /// Fills in the pixels of a copy of a prompt's images, if the prompt lacks some. They are dropped after its
  /// prefill, so memory does not grow with the number of prompts. Prompts come in their order, but one comes
  /// again whenever it is prefilled again. Only rank 0 calls this, and sends the pixels where they are
  /// needed.
  std::function<void(Index prompt, std::vector<Image>& images)> fetch_pixels{};
};

}  // namespace megatrain
