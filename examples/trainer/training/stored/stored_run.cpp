#include "training/stored/stored_run.hpp"

#include <charconv>
#include <fstream>
#include <nlohmann/json.hpp>

#include "megatrain/io/checkpoints/checkpoint_folder.hpp"

namespace command {

std::string RunRecord::to_json() const {
  const nlohmann::json root{
      {"identity", identity}, {"model_config", config}, {"finished", finished}, {"exported", exported}};
  return root.dump(1) + '\n';
}

std::optional<RunRecord> read_run_record(const std::filesystem::path& run) {
  const std::filesystem::path file = run / RunRecord::file_name;
  std::error_code missing;
  if (std::filesystem::file_size(file, missing) > 8 * megatrain::MiB) return std::nullopt;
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

std::optional<Provenance> provenance_in(const std::map<std::string, std::string>& notes) {
  const auto note = notes.find(provenance_note);
  return note != notes.end() ? Provenance::from_json(note->second) : std::nullopt;
}

std::optional<Index> integer_note(const std::map<std::string, std::string>& notes,
                                  const std::string& option) {
  const auto note = notes.find(option);
  if (note == notes.end()) return std::nullopt;
  Index value = 0;
  const std::string& digits = note->second;
  if (std::from_chars(digits.data(), digits.data() + digits.size(), value).ec != std::errc{})
    return std::nullopt;
  return value;
}

std::shared_ptr<const StoredRun> find_stored_run(const Options& options) {
  if (!options.resume || options.out.empty()) return nullptr;
  const std::filesystem::path run = options.out;
  std::error_code missing;
  if (!std::filesystem::is_directory(run, missing)) return nullptr;
  if (std::filesystem::is_directory(run / "checkpoints", missing)) {
    for (const std::filesystem::path& path :
         megatrain::CheckpointFolder(run / "checkpoints").newest_first()) {
      try {
        const megatrain::Checkpoint checkpoint(path);
        return std::make_shared<StoredRun>(StoredRun{
            .notes = checkpoint.state().notes, .checkpoint = path, .files = checkpoint.state().files});
      } catch (const megatrain::DamagedCheckpoint&) {
        continue;  // The resume itself tells the user of the damage.
      }
    }
  }
  const std::optional<RunRecord> record = read_run_record(run);
  if (!record || !record->finished) return nullptr;
  return std::make_shared<StoredRun>(StoredRun{.notes = record->identity, .checkpoint = {}, .files = {}});
}

bool began_in_version_0_1(const Options& options) {
  if (!options.resumed) return false;
  const auto note = options.resumed->notes.find(defaults_note);
  return note == options.resumed->notes.end() || note->second == "0.1";
}

}  // namespace command
