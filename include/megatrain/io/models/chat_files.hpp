// Makes the files of an export say how its run tokenized and conversed: the tokenizer's rules, and the
// `ChatSettings`. A file that already says the same stays as it is.
#pragma once

#include <algorithm>
#include <cctype>
#include <map>
#include <string>

#include "megatrain/io/json.hpp"
#include "megatrain/io/models/chat_settings.hpp"

namespace megatrain::detail {

/// Content by name.
using ExportFiles = std::map<std::string, std::string>;

/// Null if there is no such file. Python's, unlike JSON's, may have repeated keys.
inline Json parse_export_file(const ExportFiles& files, const std::string& name) {
  return files.contains(name) ? parse_json_object(files.at(name), name, RepeatedKeys::last_wins) : Json();
}

/// The same, but also null for a file that is not JSON, such as one with Python's Infinity in it.
inline Json try_parse_export_file(const ExportFiles& files, const std::string& name) {
  try {
    return parse_export_file(files, name);
  } catch (const InvalidArgument&) {
    return nullptr;
  }
}

inline std::string template_file_name(const std::string& name) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-'; };
  require(!name.empty() && std::ranges::all_of(name, is_plain), "a chat template cannot be named ",
          excerpt(name), "; use letters, digits, _ and -");
  return name == "default" ? "chat_template.jinja" : "additional_chat_templates/" + name + ".jinja";
}

inline void write_templates(const std::map<std::string, std::string>& templates, ExportFiles& files) {
  const auto is_template = [](const auto& file) { return file.first.ends_with(".jinja"); };
  ExportFiles wanted;
  for (const auto& [name, source] : templates) wanted[template_file_name(name)] = source;

  // transformers looks in tokenizer_config.json only if there is no such file. So a config that cannot be
  // parsed may stay as it is.
  Json config = try_parse_export_file(files, "tokenizer_config.json");
  ExportFiles present = files;
  std::erase_if(present, [&](const auto& file) { return !is_template(file); });
  if (const Json& inside = member(config, "chat_template"); present.empty() && inside.is_string())
    present[template_file_name("default")] = inside;
  if (present == wanted) return;

  std::erase_if(files, is_template);
  files.erase("chat_template.json");
  files.merge(wanted);
  if (config.is_object() && config.erase("chat_template") > 0)
    files["tokenizer_config.json"] = config.dump(2) + '\n';
}

inline void write_stop_tokens(const std::set<Index>& tokens, ExportFiles& files) {
  const Json config = parse_export_file(files, "config.json");
  Json generation = parse_export_file(files, "generation_config.json");
  // Without the file, transformers takes these from config.json.
  if (generation.is_null()) {
    for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
      if (!member(config, key).is_null()) generation[key] = config[key];
    }
  }
  const Json before = member(generation, "eos_token_id");
  Json stops = before.is_null() ? member(config, "eos_token_id") : before;
  if (!stops.is_array()) stops = stops.is_null() ? Json::array() : Json::array({stops});
  for (const Index token : tokens) {
    if (std::find(stops.begin(), stops.end(), token) == stops.end()) stops.push_back(token);
  }
  if (stops == before || stops == Json::array({before})) return;

  generation["eos_token_id"] = stops;
  generation.erase("_from_model_config");  // It lets transformers 4 prefer config.json.
  files["generation_config.json"] = generation.dump(2) + '\n';
}

/// Transformers 5 saves the image processor's keys within processor_config.json, and prefers those.
inline void write_image_settings(const Json& settings, ExportFiles& files) {
  if (settings.empty()) return;
  if (Json keys = parse_export_file(files, "preprocessor_config.json"); keys.is_object()) {
    keys.update(settings);
    files["preprocessor_config.json"] = keys.dump(2) + '\n';
  }
  if (Json keys = parse_export_file(files, "processor_config.json");
      member(keys, "image_processor").is_object()) {
    keys["image_processor"].update(settings);
    files["processor_config.json"] = keys.dump(2) + '\n';
  }
}

/// Names the BOS and the EOS in `settings`, by their ids in config.json. Returns whether it found the EOS.
inline bool name_special_tokens(const ExportFiles& files, Json& settings) {
  const Json config = parse_export_file(files, "config.json");
  const Json tokenizer = try_parse_export_file(files, "tokenizer.json");
  for (const Json& token : member(tokenizer, "added_tokens")) {
    for (const std::string name : {"bos_token", "eos_token"}) {
      const Json& id = member(config, name + "_id");
      if (!id.is_null() && member(token, "id") == id && member(settings, name).is_null())
        settings[name] = member(token, "content");
    }
  }
  return !member(settings, "eos_token").is_null();
}

/// A run tokenizes by the rules in tokenizer.json. transformers 5 replaces these with the rules of the class
/// that tokenizer_config.json or the model's type names, and so splits some text otherwise. The export
/// therefore names the class that follows the file, and spells out the defaults of the class that it had.
inline void pin_tokenizer_rules(ExportFiles& files) {
  const std::string name = "tokenizer_config.json";
  const std::string follows_file = "PreTrainedTokenizerFast";
  Json settings = files.contains(name) ? try_parse_export_file(files, name) : Json::object();
  if (!files.contains("tokenizer.json") || settings.is_null()) return;
  const Json named = member(settings, "tokenizer_class");
  const std::string own_class = named.is_string() ? named.get<std::string>() : "";
  if (own_class == follows_file) return;

  // GPT-2's files name no special token. Where config.json does not either, only the class knows them.
  const bool names_eos =
      settings.contains("eos_token") ||
      !member(try_parse_export_file(files, "special_tokens_map.json"), "eos_token").is_null();
  if (!names_eos && !name_special_tokens(files, settings)) return;

  settings["tokenizer_class"] = follows_file;
  settings.erase("auto_map");  // It would name another class.
  settings.emplace("model_input_names", Json::array({"input_ids", "attention_mask"}));
  if (own_class.starts_with("Llama") || own_class.starts_with("Gemma"))
    settings.emplace("padding_side", "left");
  files[name] = settings.dump(2) + '\n';
}

/// `files` must have its config.json.
inline void write_chat_settings(const ChatSettings& chat, ExportFiles& files) {
  pin_tokenizer_rules(files);
  if (!chat.templates.empty()) write_templates(chat.templates, files);
  if (!chat.stop_tokens.empty()) write_stop_tokens(chat.stop_tokens, files);
  if (!chat.image_settings.empty())
    write_image_settings(
        parse_json_object(chat.image_settings, "the image settings", RepeatedKeys::last_wins), files);
}

}  // namespace megatrain::detail
