// The files that a Hugging Face folder holds beside its weights, be it a model's or an adapter's.
#pragma once

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "megatrain/core/file.hpp"
#include "megatrain/io/models/config_keys.hpp"
#include "megatrain/io/models/export_record.hpp"
#include "megatrain/io/models/hub_cache.hpp"
#include "megatrain/io/safetensors.hpp"

namespace megatrain::detail {

inline constexpr const char* config_name = "config.json";
inline constexpr const char* adapter_config_name = "adapter_config.json";
inline constexpr const char* adapter_weights_name = "adapter_model.safetensors";
inline constexpr const char* chat_templates_folder = "additional_chat_templates";
inline constexpr Index most_companion_bytes = 256 * MiB;

inline constexpr std::array companion_names{"added_tokens.json",
                                            "chat_template.jinja",
                                            "chat_template.json",
                                            "generation_config.json",
                                            "merges.txt",
                                            "tekken.json",
                                            "special_tokens_map.json",
                                            "tokenizer.json",
                                            "tokenizer.model",
                                            "tokenizer_config.json",
                                            "vocab.json",
                                            "vocab.txt",
                                            "preprocessor_config.json",
                                            "processor_config.json",
                                            "video_preprocessor_config.json"};

inline bool has_tokenizer(const std::filesystem::path& folder) {
  return std::ranges::any_of(
      std::array{"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json"},
      [&](const char* name) { return is_present(folder / name); });
}

inline bool holds_adapter(const std::filesystem::path& folder) {
  return is_present(folder / adapter_config_name) && !is_present(folder / config_name);
}

inline Json read_config_file(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / config_name;
  require(!holds_adapter(folder), folder.string(),
          " holds an adapter; name its base model as the model, and this folder as the adapter");
  require<IoError>(is_present(file), folder.string(), " has no ", config_name, download_advice(folder));
  return parse_json_object(read_whole_file(file, most_config_bytes), file.string(), RepeatedKeys::last_wins);
}

/// The entries of a folder that an export could have written.
inline std::vector<std::filesystem::path> export_entries(const std::filesystem::path& folder) {
  const bool adapter = holds_adapter(folder);
  std::vector<std::filesystem::path> entries = entries_of(folder);
  std::erase_if(entries, [&](const std::filesystem::path& entry) {
    const std::string name = entry.filename().string();
    if (name == chat_templates_folder || std::ranges::count(companion_names, name) > 0) return false;
    if (name == ExportRecord::file_name) return false;
    if (adapter) return name != adapter_config_name && name != adapter_weights_name;
    return name != config_name && name != weights_index_name && name != single_weights_name &&
           ::fnmatch("model-[0-9]*-of-*[0-9].safetensors", name.c_str(), 0) != 0;
  });
  return entries;
}

/// The tokenizer, the chat templates and their kin: content by name.
inline std::map<std::string, std::string> read_companions(const std::filesystem::path& source) {
  std::map<std::string, std::string> files;
  const auto keep = [&](const std::filesystem::path& name) {
    files[name.string()] = read_whole_file(source / name, most_companion_bytes);
  };
  for (const char* name : companion_names) {
    if (is_present(source / name)) keep(name);
  }
  if (!is_present(source / chat_templates_folder)) return files;
  for (const std::filesystem::path& entry : entries_of(source / chat_templates_folder)) {
    if (entry.extension() == ".jinja") keep(chat_templates_folder / entry.filename());
  }
  return files;
}

}  // namespace megatrain::detail
