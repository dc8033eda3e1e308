// Writes `ChatSettings` into the files of an export. A file that already says the same stays as it is.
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

  // transformers looks in tokenizer_config.json only if there is no such file.
  Json config;
  try {
    config = parse_export_file(files, "tokenizer_config.json");
  } catch (const InvalidArgument&) {
    config =
        nullptr;  // Python also reads Infinity. The file can stay as it is, since the new ones come first.
  }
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

/// `files` must have its config.json.
inline void write_chat_settings(const ChatSettings& chat, ExportFiles& files) {
  if (!chat.templates.empty()) write_templates(chat.templates, files);
  if (!chat.stop_tokens.empty()) write_stop_tokens(chat.stop_tokens, files);
}

}  // namespace megatrain::detail
