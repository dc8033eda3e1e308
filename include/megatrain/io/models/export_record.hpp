// megatrain.json, in which every export says what it is and which files it has. See docs/formats.md. This
// header needs nlohmann/json.
#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "megatrain/io/checkpoints/checkpoint_manifest.hpp"
#include "megatrain/io/file_checksum.hpp"

namespace megatrain {

struct ExportRecord {
  static constexpr const char* file_name = "megatrain.json";

  /// What the writer had to say of the weights. The command notes their run, step, base and evaluation.
  nlohmann::json about = nlohmann::json::object();
  /// Every other file of the export, by name.
  std::map<std::string, FileChecksum> files{};

  /// Empty if the folder has no record, or one that is damaged or of a later version.
  static std::optional<ExportRecord> read(const std::filesystem::path& folder) {
    if (!detail::is_present(folder / file_name)) return std::nullopt;
    try {
      const std::string text = detail::read_whole_file(folder / file_name, MiB);
      detail::check_manifest_seal(text, file_name);
      const detail::Json root = detail::parse_json_object(text, file_name, detail::RepeatedKeys::refused);
      if (root.at("format") != format || root.at("version") != version) return std::nullopt;
      ExportRecord record;
      record.about = root.at("about");
      for (const auto& entry : root.at("files").items()) {
        if (!detail::is_checkpoint_file_name(entry.key())) return std::nullopt;
        const auto checksum = [&](const char* key) {
          return static_cast<std::uint32_t>(
              std::stoul(entry.value().at(key).get<std::string>(), nullptr, 16));
        };
        record.files[entry.key()] = {entry.value().at("bytes"), checksum("crc32c"), checksum("start_crc32c")};
      }
      return record;
    } catch (const std::exception&) {
      return std::nullopt;
    }
  }

  /// The file's content. Like a checkpoint's manifest, it begins with the checksum of all that follows.
  [[nodiscard]] std::string text() const {
    detail::Json root{{"format", format}, {"version", version}, {"about", about}};
    for (const auto& [name, file] : files) {
      root["files"][name] = {{"bytes", file.bytes},
                             {"crc32c", detail::checksums_text({file.crc32c})},
                             {"start_crc32c", detail::checksums_text({file.start_crc32c})}};
    }
    const std::string rest =
        root.dump(1, ' ', false, detail::Json::error_handler_t::replace).substr(2) + '\n';
    return detail::manifest_seal(rest) + rest;
  }

  /// Whether `folder` has all the files, and the weights are as they were written. It reads all weights.
  /// Users may edit the other files, such as generation_config.json.
  [[nodiscard]] bool describes(const std::filesystem::path& folder, int threads = 0) const {
    return std::ranges::all_of(files, [&](const auto& entry) {
      const std::filesystem::path file = folder / entry.first;
      std::error_code missing;
      if (!std::filesystem::is_regular_file(file, missing)) return false;
      return entry.first.find(".safetensors") == std::string::npos ||
             FileChecksum::of_file(file, threads) == entry.second;
    });
  }

 private:
  static constexpr const char* format = "megatrain export";
  static constexpr int version = 1;
};

}  // namespace megatrain
