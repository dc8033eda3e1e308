// Reads how a model's makers want it to generate, from the generation_config.json of its folder.
#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "megatrain/io/models/config_keys.hpp"
#include "megatrain/io/models/folder_files.hpp"

namespace megatrain {

/// The members are named after their keys. A key that the file lacks has the value that changes nothing.
struct GenerationConfig {
  bool do_sample = false;  ///< Without it, transformers takes the likeliest token, whatever the temperature.
  double temperature = 1;
  Index top_k = 0;
  double top_p = 1;
  double min_p = 0;
  double repetition_penalty = 1;
  std::optional<Index> max_new_tokens{};
  std::optional<Index> max_length{};  ///< It counts the prompt too, and `max_new_tokens` overrides it.
  std::set<Index> stop_tokens{};      ///< The file's `eos_token_id`, or else that of config.json.
  /// The file's other keys that make transformers generate differently, such as `num_beams`.
  std::vector<std::string> other_keys{};
};

namespace detail {

/// Returns those keys of `file` that are set to a value with an effect, and that `GenerationConfig` lacks.
inline std::vector<std::string> other_generation_keys(const Json& file) {
  constexpr std::array inactive_at_one{"num_beams", "num_return_sequences", "typical_p", "guidance_scale",
                                       "encoder_repetition_penalty"};
  constexpr std::array inactive_unless_set{"min_length",
                                           "min_new_tokens",
                                           "top_h",
                                           "epsilon_cutoff",
                                           "eta_cutoff",
                                           "penalty_alpha",
                                           "presence_penalty",
                                           "frequency_penalty",
                                           "no_repeat_ngram_size",
                                           "bad_words_ids",
                                           "sequence_bias",
                                           "suppress_tokens",
                                           "begin_suppress_tokens",
                                           "forced_bos_token_id",
                                           "forced_eos_token_id",
                                           "stop_strings",
                                           "exponential_decay_length_penalty",
                                           "dola_layers",
                                           "watermarking_config",
                                           "token_healing"};
  std::vector<std::string> keys;
  for (const char* key : inactive_at_one) {
    if (!member(file, key).is_null() && member(file, key) != 1) keys.emplace_back(key);
  }
  for (const char* key : inactive_unless_set) {
    if (is_set(member(file, key))) keys.emplace_back(key);
  }
  return keys;
}

inline std::set<Index> read_stop_tokens(const ConfigKeys& keys) {
  std::set<Index> tokens;
  for (const Json& token : keys["eos_token_id"]) {  // A single number is iterated as a list of one.
    keys.check(token.is_number_integer(), "eos_token_id", "it must be a token's number, or a list of those");
    tokens.insert(token.get<Index>());
  }
  return tokens;
}

/// Returns the stop tokens of config.json. A vision-language model may have them among its text model's keys.
inline std::set<Index> stop_tokens_of_config(const std::filesystem::path& folder) {
  if (!is_present(folder / config_name)) return {};
  const Json config = read_config_file(folder);
  const ConfigKeys keys(config, (folder / config_name).string() + ": ");
  return read_stop_tokens(keys["eos_token_id"].is_null() ? keys.section("text_config") : keys);
}

}  // namespace detail

/// The folder need not have the file. A value that means nothing throws an `InvalidArgument` with its key.
inline GenerationConfig read_generation_config(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "generation_config.json";
  detail::Json file = detail::Json::object();
  if (detail::is_present(path)) {
    const std::string text = detail::read_whole_file(path, detail::most_config_bytes);
    file = detail::parse_json_object(detail::with_python_numbers_as_json(text), path.string(),
                                     detail::RepeatedKeys::last_wins);
  }
  const ConfigKeys keys(file, path.string() + ": ");
  const auto positive_or_zero = [&](const char* key, double fallback) {
    return keys[key] == 0 ? 0 : keys.positive(key, fallback);
  };
  const auto length = [&](const char* key) -> std::optional<Index> {
    if (keys[key].is_null()) return std::nullopt;
    return keys.integer(key, 0, detail::most_positions);
  };

  GenerationConfig config{
      .do_sample = keys.flag("do_sample", false),
      .temperature = positive_or_zero("temperature", 1),
      // Files that were written for vLLM have -1 for no limit.
      .top_k = keys["top_k"] == -1 ? 0 : keys.integer("top_k", 0, detail::most_positions, 0),
      .top_p = keys.positive("top_p", 1),
      .min_p = positive_or_zero("min_p", 0),
      .repetition_penalty = keys.positive("repetition_penalty", 1),
      .max_new_tokens = length("max_new_tokens"),
      .max_length = length("max_length"),
      .stop_tokens = detail::read_stop_tokens(keys),
      .other_keys = detail::other_generation_keys(file)};
  keys.check(config.top_p <= 1, "top_p", "it must be above 0 and at most 1");
  keys.check(config.min_p <= 1, "min_p", "it must be from 0 to 1");
  if (keys["eos_token_id"].is_null()) config.stop_tokens = detail::stop_tokens_of_config(folder);
  return config;
}

}  // namespace megatrain
