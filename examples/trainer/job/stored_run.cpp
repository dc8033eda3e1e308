#include "job/stored_run.hpp"

#include <charconv>

#include "megatrain/io/checkpoints/checkpoint_folder.hpp"
#include "run/run_folder.hpp"

namespace command {

std::optional<Index> StoredRun::integer(const std::string& option) const {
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
