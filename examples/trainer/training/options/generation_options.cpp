#include "training/options/generation_options.hpp"

#include "training/options/declarations.hpp"

namespace command {

void declare_sampling_section(OptionSet& set, SamplingOptions& sampling) {
  set.section("Sampling", OnResume::asks);
  set.integer("max-new-tokens", sampling.max_new_tokens, 1, "The most tokens of a completion");
  set.real("temperature", sampling.temperature, zero_or_more,
           "Divides the logits; 0 takes the likeliest token");
  set.integer("top-k", sampling.top_k, 0, "Draw among the N likeliest tokens; 0 among all");
  set.real("top-p", sampling.top_p, above_zero_up_to_one,
           "Draw among the likeliest tokens that have this probability together");
  set.real("min-p", sampling.min_p, zero_to_one,
           "Draw among the tokens with this fraction of the likeliest one's probability");
  set.real("repetition-penalty", sampling.repetition_penalty, above_zero,
           "Above 1, makes the tokens that have occurred less likely");
}

void declare_decoder_section(OptionSet& set, DecoderOptions& decoder) {
  set.section("Overrides of the planner");
  set.integer("batch-size", decoder.batch_size, 1, "The most completions that a GPU works on at once");
  set.integer("cache-tokens", decoder.cache_tokens, 1,
              "Tokens that the cache has room for, in all sequences");
  set.integer("pass-tokens", decoder.pass_tokens, 1, "The most tokens in one pass through the model");
  set.flag("stream-weights", decoder.stream_weights,
           "Stream all weights, although some could stay on the GPU");
  set.flag("no-graphs", decoder.no_graphs, "Launch each kernel by itself, and replay no CUDA graph");
}

}  // namespace command
