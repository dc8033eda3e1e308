#include "training/stored/stored_run.hpp"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

#include "megatrain/io/checkpoints/checkpoint_folder.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

}  // namespace

std::string RunRecord::to_json() const {
  const nlohmann::json root{
      {"identity", identity}, {"model_config", config}, {"finished", finished}, {"exported", exported}};
  return root.dump(1) + '\n';
}

std::optional<RunRecord> read_run_record(const fs::path& run) {
  constexpr auto most_bytes = 8 * megatrain::MiB;
  const fs::path file = run / RunRecord::file_name;
  std::error_code missing;
  if (fs::file_size(file, missing) > most_bytes || missing) return std::nullopt;
  try {
    const auto root = nlohmann::json::parse(std::ifstream(file));
    return RunRecord{.identity = root.at("identity"),
                     .config = root.value("model_config", ""),
                     .finished = root.at("finished"),
                     .exported = root.at("exported")};
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

std::optional<Index> integer_note(const Notes& notes, const std::string& name) {
  const auto note = notes.find(name);
  if (note == notes.end()) return std::nullopt;
  const std::string& digits = note->second;
  Index value = 0;
  if (std::from_chars(digits.data(), digits.data() + digits.size(), value).ec != std::errc{})
    return std::nullopt;
  return value;
}

std::shared_ptr<const StoredRun> find_stored_run(const fs::path& run) {
  std::error_code missing;
  if (!fs::is_directory(run, missing)) return nullptr;
  if (fs::is_directory(run / "checkpoints", missing)) {
    for (const fs::path& path : megatrain::CheckpointFolder(run / "checkpoints").newest_first()) {
      try {
        const megatrain::Checkpoint checkpoint(path);
        return std::make_shared<StoredRun>(StoredRun{
            .notes = checkpoint.state().notes, .checkpoint = path, .files = checkpoint.state().files});
      } catch (const megatrain::DamagedCheckpoint&) {
        continue;  // The user is told of the damage later, when the run loads a checkpoint.
      }
    }
  }
  const std::optional<RunRecord> record = read_run_record(run);
  if (!record || !record->finished) return nullptr;
  return std::make_shared<StoredRun>(StoredRun{.notes = record->identity});
}

bool began_in_version_0_1(const StoredRun* resumed) {
  if (resumed == nullptr) return false;
  const auto note = resumed->notes.find(defaults_note);
  return note == resumed->notes.end() || note->second == "0.1";
}

Paths export_folders(const fs::path& run) {
  Paths folders;
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(run / "exports", missing)) {
    // A name with an extension is what a killed export has left.
    if (entry.path().filename().string().starts_with("step-") && !entry.path().has_extension())
      folders.push_back(entry.path());
  }
  std::ranges::sort(folders);
  folders.insert(folders.begin(), {run / "model", run / "adapter", run / "best"});
  return folders;
}

bool use_checkpoint(const fs::path& path, const std::function<void(const megatrain::Checkpoint&)>& use) {
  if (!fs::is_directory(path)) return false;
  if (fs::exists(path / "model.safetensors") || fs::exists(path / "model.safetensors.index.json"))
    return false;
  if (fs::exists(path / "manifest.json")) {
    use(megatrain::Checkpoint(path));
    return true;
  }
  const fs::path checkpoints = fs::exists(path / "checkpoints") ? path / "checkpoints" : path;
  return megatrain::CheckpointFolder(checkpoints).use_newest(use);
}

}  // namespace command
