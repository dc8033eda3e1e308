// Reads PEFT's adapter_config.json. This header needs nlohmann/json.
#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <regex>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "megatrain/io/models/folder_files.hpp"
#include "megatrain/memory/tuning.hpp"

namespace megatrain::detail {

/// The names that PEFT may have for one of the model's modules or tensors: the text model's own, and those
/// within a vision-language model of transformers 5 and of transformers 4. Transformers 5 renames Nemotron's
/// "backbone" too, and has dropped a level from Gemma 3's tower.
inline std::vector<std::string> peft_spellings(const std::string& name) {
  std::vector<std::string> names{name, "language_model." + name};
  constexpr std::string_view tower = "model.vision_tower.";
  if (name.starts_with(tower)) return {name, concat(tower, "vision_model.", name.substr(tower.size()))};
  if (name.starts_with("model.")) {
    for (const char* text : {"model.language_model.", "model.text_model."})
      names.push_back(text + name.substr(6));
  }
  if (name.starts_with("backbone.")) names.push_back("model." + name.substr(9));
  return names;
}

/// A `rank_pattern` or an `alpha_pattern`. Its keys are regular expressions for the end of a module's name,
/// and the first one in the file that matches counts.
class ModulePatterns {
 public:
  /// `text` is the whole file, because the parsed object has lost the order of its keys.
  ModulePatterns(const std::string& text, const ConfigKeys& keys, const std::string& section) {
    constexpr Index most_characters = 1024;  // std::regex recurses on each.
    if (!is_set(keys[section])) return;
    keys.check(keys[section].is_object(), section, "it must be an object or null");
    bool inside = false;
    const auto note_key = [&](int depth, Json::parse_event_t event, const Json& key) {
      if (event != Json::parse_event_t::key) return true;
      if (depth == 1) inside = key == section;
      if (depth != 2 || !inside) return true;
      const std::string pattern = key.get<std::string>();
      keys.check(count(pattern) <= most_characters, section, "one of its patterns is too long");
      try {
        patterns_.emplace_back(pattern, std::regex(R"((?:.*\.)?(?:)" + pattern + ')'));
      } catch (const std::regex_error&) {
        keys.check(false, section, "the regular expression " + excerpt(key) + " cannot be read");
      }
      return true;
    };
    [[maybe_unused]] const Json parsed = Json::parse(text, note_key);
  }

  /// The key that applies to a module, if any does.
  [[nodiscard]] std::optional<std::string> key_for(const std::string& module) const {
    const std::vector<std::string> names = peft_spellings(module);
    for (const auto& [key, pattern] : patterns_) {
      for (const std::string& name : names) {
        if (std::regex_match(name, pattern)) return key;
      }
    }
    return std::nullopt;
  }

 private:
  std::vector<std::pair<std::string, std::regex>> patterns_;
};

/// All methods take the model's own names, and try each of `peft_spellings`.
class AdapterConfig {
 public:
  /// Refuses an option that is not implemented.
  explicit AdapterConfig(const std::filesystem::path& folder)
      : text_(read_text(folder)),
        json_(parse_json_object(text_, (folder / adapter_config_name).string(), RepeatedKeys::last_wins)),
        keys_(json_, (folder / adapter_config_name).string() + ": "),
        ranks_(text_, keys_, "rank_pattern"),
        alphas_(text_, keys_, "alpha_pattern") {
    refuse_other_adapters();
    for (const char* key : {"target_modules", "target_parameters", "modules_to_save"}) {
      auto& entries = lists_[key];
      if (!keys_[key].is_array()) continue;
      for (const Json& entry : keys_[key]) {
        if (entry.is_string()) entries.insert(entry.get<std::string>());
      }
    }
  }
  AdapterConfig(const AdapterConfig&) = delete;  // `keys_` points into it.
  AdapterConfig& operator=(const AdapterConfig&) = delete;

  [[nodiscard]] const ConfigKeys& keys() const { return keys_; }

  /// The rank and the alpha of the modules that no pattern names. It has no targets.
  [[nodiscard]] Lora general() const {
    return {.rank = keys_.integer("r", 8),
            .alpha = keys_.positive("lora_alpha", 8),
            .rank_stabilized = keys_.flag("use_rslora", false)};
  }

  /// The rank and the alpha of one module, or of one of `target_parameters`.
  [[nodiscard]] Lora of(const std::string& name) const {
    Lora own = general();
    if (const auto key = ranks_.key_for(name))
      own.rank = keys_.section("rank_pattern").integer(*key, own.rank);
    if (const auto key = alphas_.key_for(name))
      own.alpha = keys_.section("alpha_pattern").positive(*key, own.alpha);
    return own;
  }

  /// Whether the list under `key` has this name, or the end of it.
  [[nodiscard]] bool lists(const std::string& key, const std::string& name) const {
    const auto& entries = lists_.at(key);
    if (entries.empty()) return false;
    for (const std::string& spelling : peft_spellings(name)) {
      for (std::size_t at = 0; at < spelling.size(); ++at) {
        const bool starts_word = at == 0 || spelling[at - 1] == '.';
        if (starts_word && entries.contains(std::string_view(spelling).substr(at))) return true;
      }
    }
    return false;
  }

  /// Whether `modules_to_save` has the tensor's module, or a module around that one.
  [[nodiscard]] bool saves(std::string tensor) const {
    while (tensor.find('.') != std::string::npos) {
      tensor = module_of(tensor);
      if (lists("modules_to_save", tensor)) return true;
    }
    return false;
  }

  /// A plain list of targets says which tensors there must be. Where a pattern or a choice of layers narrows
  /// the targets, the tensors in the file say what that came to.
  [[nodiscard]] bool lists_all_targets() const {
    return keys_["target_modules"].is_array() && !is_set(keys_["exclude_modules"]) &&
           keys_["layers_to_transform"].is_null();
  }

  /// `trainable_token_indices` is a list for the embedding, or an object with a list for each table.
  [[nodiscard]] TokenRows token_rows(const std::string& embedding, const std::string& head) const {
    const std::string key = "trainable_token_indices";
    const auto tokens_in = [&](const Json& list) {
      const auto is_token = [](const Json& id) { return id.is_number_unsigned() && id < most_table_rows; };
      keys_.check(list.is_array() && std::ranges::all_of(list, is_token), key, "it must list token ids");
      return list.get<std::vector<Token>>();
    };
    TokenRows rows;
    if (!is_set(keys_[key])) return rows;
    if (!keys_[key].is_object()) return {.embedding = tokens_in(keys_[key])};
    for (const auto& entry : keys_[key].items()) {
      const bool is_head = names(entry.key(), module_of(head));
      keys_.check(is_head || names(entry.key(), module_of(embedding)), key,
                  "only the token embedding and the head have rows that can be trained");
      (is_head ? rows.head : rows.embedding) = tokens_in(entry.value());
    }
    return rows;
  }

 private:
  static std::string read_text(const std::filesystem::path& folder) {
    require<IoError>(is_present(folder / adapter_config_name), folder.string(), " has no ",
                     adapter_config_name);
    return read_whole_file(folder / adapter_config_name, most_config_bytes);
  }

  static bool names(const std::string& entry, const std::string& name) {
    return std::ranges::any_of(peft_spellings(name),
                               [&](const std::string& spelling) { return is_target(spelling, entry); });
  }

  /// PEFT keeps adding variants, each behind a key that is unset by default. So every key that is set is
  /// refused, unless it is known to be read here or to leave the mathematics alone. Unsloth's keys are notes
  /// on how it loaded the base.
  void refuse_other_adapters() const {
    static const std::set<std::string, std::less<>> understood{
        "alpha_pattern",       "auto_mapping",      "base_model_name_or_path", "bias",
        "ensure_weight_tying", "eva_config",        "exclude_modules",         "fan_in_fan_out",
        "inference_mode",      "init_lora_weights", "layers_pattern",          "layers_to_transform",
        "lora_alpha",          "lora_dropout",      "megatron_core",           "modules_to_save",
        "peft_type",           "peft_version",      "qalora_group_size",       "r",
        "rank_pattern",        "revision",          "runtime_config",          "target_modules",
        "target_parameters",   "task_type",         "trainable_token_indices", "use_rslora"};
    keys_.check(keys_["peft_type"] == "LORA", "peft_type", "only LORA is implemented");
    for (const auto& entry : json_.items()) {
      const bool known = understood.contains(entry.key()) || entry.key().starts_with("unsloth_");
      keys_.check(known || !is_set(entry.value()), entry.key(), "that is not implemented");
    }
    const std::string bias = keys_.text("bias", "none");
    keys_.check(bias == "none" || bias == "all" || bias == "lora_only", "bias",
                "it must be none, all or lora_only");
    keys_.check(keys_.text("task_type", "CAUSAL_LM") == "CAUSAL_LM", "task_type",
                "only CAUSAL_LM is implemented");
    const Json& start = keys_["init_lora_weights"];
    keys_.check(!start.is_string() || start == "gaussian" || start == "eva" || start == "orthogonal",
                "init_lora_weights",
                "such an adapter changes its base weights, so let PEFT convert it to a plain one first");
  }

  std::string text_;
  Json json_;
  ConfigKeys keys_;
  ModulePatterns ranks_;
  ModulePatterns alphas_;
  // A list may name every module in full, so its entries are looked up.
  std::map<std::string, std::set<std::string, std::less<>>> lists_;
};

}  // namespace megatrain::detail
