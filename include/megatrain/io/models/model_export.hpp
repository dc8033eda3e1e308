// Writes a model as a folder that transformers loads.
#pragma once

#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <system_error>
#include <variant>
#include <vector>

#include "megatrain/io/models/byte_tokenizer.hpp"
#include "megatrain/io/models/chat_files.hpp"
#include "megatrain/io/models/config_writer.hpp"
#include "megatrain/io/models/model_weights.hpp"
#include "megatrain/io/safetensors_writer.hpp"
#include "megatrain/io/staged_folder.hpp"

namespace megatrain {

struct ExportOptions {
  DType type = DType::bf16;
  /// The folder that the model came from, if any. Its tokenizer, chat templates, generation config and the
  /// rest of its config.json come along.
  std::filesystem::path source{};
  /// The model's tokens are bytes, so it gets a tokenizer that says so. A vocabulary of 256 implies it. The
  /// source's own tokenizer comes first.
  bool byte_level = false;
  Index shard_bytes = 5'000'000'000;
  int threads = 0;
  /// The chat template and the stop tokens that the model was trained with, where the source's may differ.
  ChatSettings chat{};
};

namespace detail {

inline constexpr const char* config_name = "config.json";
inline constexpr const char* chat_templates_folder = "additional_chat_templates";
inline constexpr Index most_companion_bytes = 256 * MiB;

inline constexpr std::array companion_names{
    "added_tokens.json",       "chat_template.jinja", "chat_template.json",
    "generation_config.json",  "merges.txt",          "tekken.json",
    "special_tokens_map.json", "tokenizer.json",      "tokenizer.model",
    "tokenizer_config.json",   "vocab.json",          "vocab.txt"};

inline bool has_tokenizer(const std::filesystem::path& folder) {
  return std::ranges::any_of(
      std::array{"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json"},
      [&](const char* name) { return is_present(folder / name); });
}

inline Json read_config_file(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / config_name;
  require(is_present(file) || !is_present(folder / "adapter_config.json"), folder.string(),
          " holds an adapter; merge it into its base model first");
  require<IoError>(is_present(file), folder.string(), " has no ", config_name, download_advice(folder));
  return parse_json_object(read_whole_file(file, most_config_bytes), file.string(), RepeatedKeys::last_wins);
}

/// Whether an export could have written an entry of this name.
inline bool belongs_to_export(std::string_view name) {
  return name == config_name || name == chat_templates_folder || name == weights_index_name ||
         name == single_weights_name ||
         ::fnmatch("model-[0-9]*-of-*[0-9].safetensors", std::string(name).c_str(), 0) == 0 ||
         std::ranges::find(companion_names, name) != companion_names.end();
}

}  // namespace detail

/// An export, prepared. Make it before training: it refuses a model that cannot be exported, knows its size,
/// and keeps what it needs of the source folder, which may then change or go.
class ModelExport {
 public:
  explicit ModelExport(const ModelConfig& config, const ExportOptions& options = {})
      : tensors_(detail::model_tensors(config)),
        weights_(tensors_, options.type, options.shard_bytes),
        threads_(options.threads) {
    detail::Json original;
    if (!options.source.empty()) {
      original = detail::read_config_file(options.source);
      keep_companions(options.source);
    }
    const Index vocabulary = std::visit([](const auto& c) { return c.vocabulary; }, config);
    const bool has_tokenizer = !options.source.empty() && detail::has_tokenizer(options.source);
    if (!has_tokenizer && (options.byte_level || vocabulary == 256)) {
      for (const auto& [name, content] : detail::byte_tokenizer_files()) files_[name] = content;
    }
    files_[detail::config_name] = detail::write_config(config, options.type, original).dump(2) + '\n';
    detail::write_chat_settings(options.chat, files_);
  }

  /// Of all files together, exactly.
  [[nodiscard]] Index bytes() const {
    Index total = weights_.bytes();
    for (const auto& file : files_) total += detail::count(file.second);
    return total;
  }

  /// All but the weights: content by name. A checkpoint that holds them can serve as `ExportOptions::source`.
  [[nodiscard]] const std::map<std::string, std::string>& files() const { return files_; }

  /// Throws if `write` would refuse the folder, or if its disk lacks the space now. Changes nothing.
  void check(const std::filesystem::path& folder) const {
    namespace fs = std::filesystem;
    const fs::path destination = resolve(folder);
    std::error_code error;
    detail::StagedFolder::check_replaceable(destination);
    if (detail::is_present(destination)) {
      detail::require<IoError>(
          detail::entries_of(destination).empty() || detail::is_present(destination / detail::config_name),
          folder.string(), " is neither empty nor a model folder; export to another one");
    }
    fs::path parent = destination.parent_path();
    while (!detail::is_present(parent) && parent.has_relative_path()) parent = parent.parent_path();
    if (::access((parent / ".").c_str(), W_OK) != 0) detail::fail_io("write in", parent);
    const auto free = static_cast<Index>(fs::space(parent, error).available);
    detail::require<IoError>(error || bytes() <= free, "the export needs ", format_bytes(bytes()),
                             ", but the disk of ", parent.string(), " has ", format_bytes(free),
                             " free; make room or export elsewhere");
  }

  /// Creates `folder`, or replaces the model in it; its other files stay. After a failure it is as it was.
  void write(const ParameterStore& store, const std::filesystem::path& folder) const {
    const auto same = [](const Param& a, const Param& b) { return a.name == b.name && a.shape == b.shape; };
    detail::require(std::ranges::equal(store.tensors(), tensors_, same),
                    "the store holds another model than the export");
    write([&](const Param& tensor, Index offset,
              HostView<float> values) { store.read(tensor.name, offset, values); },
          folder);
  }

  /// The same, with weights from elsewhere, such as `Checkpoint::read`.
  void write(const SafetensorsWriter::Source& weights, const std::filesystem::path& folder) const {
    check(folder);
    const std::filesystem::path destination = resolve(folder);
    detail::StagedFolder staged(destination);
    detail::write_new_files(staged.path(), files_);
    weights_.write(staged.path(), weights, threads_);
    if (const auto previous = staged.commit(); !previous.empty()) retire(previous, destination);
  }

  /// Removes what killed exports to `folder` have left beside it, and puts back what they had moved out of
  /// it. No other process may be exporting there.
  static void remove_leftovers(const std::filesystem::path& folder) {
    const std::filesystem::path destination = resolve(folder);
    if (!detail::is_present(destination.parent_path())) return;
    for (const auto& previous : leftovers(destination, detail::StagedFolder::being_replaced)) {
      if (detail::is_present(destination)) {
        retire(previous, destination);
      } else if (std::rename(previous.c_str(), destination.c_str()) != 0) {
        detail::fail_io("put back", previous);
      }
    }
    for (const auto& partial : leftovers(destination, detail::StagedFolder::partial))
      retire(partial, destination);
  }

 private:
  static std::vector<std::filesystem::path> leftovers(const std::filesystem::path& destination,
                                                      std::string_view kind) {
    const std::string prefix = detail::concat(destination.string(), kind);
    std::vector<std::filesystem::path> entries = detail::entries_of(destination.parent_path());
    std::erase_if(entries, [&](const auto& entry) { return !detail::is_numbered(entry.string(), prefix); });
    return entries;
  }

  static std::filesystem::path resolve(const std::filesystem::path& folder) {
    std::error_code error;
    std::filesystem::path path = std::filesystem::absolute(folder, error);
    if (!error) path = std::filesystem::weakly_canonical(path, error);
    if (error) detail::fail_io("export to", folder, error.value());
    return path.has_filename() ? path : path.parent_path();
  }

  /// Removes the replaced model, and moves all else that lay beside it back, unless its name is taken.
  static void retire(const std::filesystem::path& previous, const std::filesystem::path& destination) {
    std::error_code error;
    for (const std::filesystem::path& entry : detail::entries_of(previous)) {
      if (detail::belongs_to_export(entry.filename().string())) {
        std::filesystem::remove_all(entry, error);
      } else if (!detail::is_present(destination / entry.filename())) {
        std::filesystem::rename(entry, destination / entry.filename(), error);
      }
    }
    if (!std::filesystem::remove(previous, error))
      detail::warn("some files of the replaced model are left in " + previous.string());
  }

  void keep_companions(const std::filesystem::path& source) {
    const auto keep = [&](const std::filesystem::path& name) {
      files_[name.string()] = detail::read_whole_file(source / name, detail::most_companion_bytes);
    };
    for (const char* name : detail::companion_names) {
      if (detail::is_present(source / name)) keep(name);
    }
    if (!detail::is_present(source / detail::chat_templates_folder)) return;
    for (const std::filesystem::path& entry : detail::entries_of(source / detail::chat_templates_folder)) {
      if (entry.extension() == ".jinja") keep(detail::chat_templates_folder / entry.filename());
    }
  }

  std::vector<Param> tensors_;
  SafetensorsWriter weights_;
  int threads_;
  std::map<std::string, std::string> files_;
};

}  // namespace megatrain
