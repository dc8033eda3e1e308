// Chooses how tokens are sampled, from the options and from the model's generation_config.json.
#pragma once

#include <vector>

#include "megatrain/engine/generation/prompts.hpp"
#include "megatrain/io/models/chat_settings.hpp"
#include "training/events/listener.hpp"
#include "training/model/model_source.hpp"
#include "training/options/options.hpp"

namespace command {

/// Returns `defaults`, with each option that was typed in the place of its default.
megatrain::Sampling sampling_with(const SamplingOptions& typed, megatrain::Sampling defaults);

/// Returns the tokens on which a completion ends. Those are the ones that generation_config.json names, or
/// else config.json; those that the model's training data ends with; and those `of_prompts`, which
/// `Prompts::chat` has from the tokenizer and the chat template.
std::vector<megatrain::Token> stop_tokens(const ModelSource& model,
                                          const megatrain::ChatSettings& of_prompts);

/// How a model answers when a user asks it.
struct AnswerSettings {
  megatrain::Sampling sampling{};  ///< Has neither a seed nor stop tokens yet.
  Index max_new_tokens = 0;
};

/// Takes what was not typed from the model's generation_config.json, and warns of each of its keys that would
/// change the answers and that is not applied.
///
/// As in transformers, decoding is greedy unless that file has `do_sample`. Typing a filter, or asking for
/// several `samples` of a prompt, asks for sampling too.
AnswerSettings answer_settings(const SamplingOptions& typed, Index samples, const ModelSource& model,
                               Listener& listener);

}  // namespace command
