#include "training/generation/sampling.hpp"

#include <set>

#include "megatrain/io/models/generation_config.hpp"

namespace command {
namespace {

constexpr Index usual_max_new_tokens = 1024;

megatrain::GenerationConfig generation_config_of(const ModelSource& model) {
  return model.folder().empty() ? megatrain::GenerationConfig()
                                : megatrain::read_generation_config(model.folder());
}

void warn_of_unapplied_keys(const megatrain::GenerationConfig& config, const SamplingOptions& typed,
                            const ModelSource& model, Listener& listener) {
  Words keys = config.other_keys;
  const bool limits_length = config.max_length && *config.max_length < model.shape().positions;
  if (limits_length && !typed.max_new_tokens && !config.max_new_tokens) keys.emplace_back("max_length");
  if (keys.empty()) return;
  listener.on_warning(text("the generation_config.json of ", model.name(), " sets ", join(keys, ", "),
                           ", which megatrain does not apply, so transformers may answer otherwise"));
}

}  // namespace

megatrain::Sampling sampling_with(const SamplingOptions& typed, megatrain::Sampling defaults) {
  defaults.repetition_penalty = typed.repetition_penalty.value_or(defaults.repetition_penalty);
  defaults.temperature = typed.temperature.value_or(defaults.temperature);
  defaults.top_k = typed.top_k.value_or(defaults.top_k);
  defaults.top_p = typed.top_p.value_or(defaults.top_p);
  defaults.min_p = typed.min_p.value_or(defaults.min_p);
  return defaults;
}

std::vector<megatrain::Token> stop_tokens(const ModelSource& model,
                                          const megatrain::ChatSettings& of_prompts) {
  std::set<Index> all = generation_config_of(model).stop_tokens;
  all.insert(model.chat().stop_tokens.begin(), model.chat().stop_tokens.end());
  all.insert(of_prompts.stop_tokens.begin(), of_prompts.stop_tokens.end());
  // A model can never draw a token that it does not have.
  std::erase_if(all, [&](Index token) { return token < 0 || token >= model.shape().vocabulary; });
  return {all.begin(), all.end()};
}

AnswerSettings answer_settings(const SamplingOptions& typed, Index samples, const ModelSource& model,
                               Listener& listener) {
  const megatrain::GenerationConfig config = generation_config_of(model);
  warn_of_unapplied_keys(config, typed, model, listener);
  const bool draws = config.do_sample || samples > 1 || typed.top_k || typed.top_p || typed.min_p;
  const megatrain::Sampling defaults{.repetition_penalty = config.repetition_penalty,
                                     .temperature = draws ? config.temperature : 0,
                                     .top_k = config.top_k,
                                     .top_p = config.top_p,
                                     .min_p = config.min_p};
  return {
      .sampling = sampling_with(typed, defaults),
      .max_new_tokens = typed.max_new_tokens.value_or(config.max_new_tokens.value_or(usual_max_new_tokens))};
}

}  // namespace command
