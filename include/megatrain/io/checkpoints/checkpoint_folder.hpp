// Saves a run, and resumes it. This header needs nlohmann/json. See docs/checkpoints.md.
//
//   CheckpointFolder checkpoints("run/checkpoints");
//   for (Index step = checkpoints.resume(trainer.parameters()).step + 1; step <= steps; ++step) {
//     trainer.step(data.batch(step), schedule(step));
//     if (step % 100 == 0) checkpoints.save(trainer.parameters(), {.step = step});
//   }
#pragma once

#include <charconv>
#include <filesystem>
#include <functional>
#include <iomanip>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "megatrain/io/checkpoints/checkpoint_writer.hpp"
#include "megatrain/io/staged_folder.hpp"

namespace megatrain {

struct CheckpointOptions {
  /// How many stay. While one is saved, the disk holds one more. With 1, damage leaves none to fall back on.
  Index keep = 2;
  int threads = 0;  ///< 0 means all that are available.
};

/// The checkpoints of one run, each in a folder such as step-00000100. Only one process may save in it.
class CheckpointFolder {
 public:
  /// Touches nothing. The folder need not exist.
  explicit CheckpointFolder(std::filesystem::path path, const CheckpointOptions& options = {})
      : path_(std::move(path)), options_(options) {
    detail::require(!path_.empty(), "checkpoints need the name of a folder");
    detail::require(options.keep >= 1, "at least one checkpoint must be kept, not ", options.keep);
  }

  /// Of the complete checkpoints that are not known to be damaged, in rising order.
  [[nodiscard]] std::vector<Index> steps() const {
    std::vector<Index> result;
    for (const auto& entry : scan().complete) {
      if (!damaged_.contains(entry.first)) result.push_back(entry.first);
    }
    return result;
  }

  /// Loads the newest sound checkpoint, as `use_newest` finds it. With none yet, it changes nothing and
  /// returns step 0.
  RunState resume(ParameterStore& store) {
    RunState state;
    use_newest([&](const Checkpoint& checkpoint) {
      checkpoint.load(store, options_.threads);
      state = checkpoint.state();
    });
    return state;
  }

  /// Calls `use` with the newest checkpoint. If that turns out damaged, it warns and goes on to the one
  /// before. Returns false if there are none, and throws `DamagedCheckpoint` if all are. Changes no file.
  bool use_newest(const std::function<void(const Checkpoint&)>& use) {
    const Contents contents = scan();
    for (auto entry = contents.complete.rbegin(); entry != contents.complete.rend(); ++entry) {
      const auto& [step, path] = *entry;
      if (damaged_.contains(step)) continue;
      try {
        const Checkpoint checkpoint(path);
        detail::require<DamagedCheckpoint>(checkpoint.state().step == step, path.string(), " holds step ",
                                           checkpoint.state().step);
        use(checkpoint);
        return true;
      } catch (const DamagedCheckpoint& error) {
        damaged_.insert(step);
        detail::warn(detail::concat("the checkpoint of step ", step, " is damaged: ", error.what()));
      }
    }
    detail::require<DamagedCheckpoint>(
        contents.complete.empty(), "every checkpoint in ", path_.string(),
        " is damaged; restore one from a copy, or remove them to start afresh");
    return false;
  }

  /// Returns the checkpoint's folder once it is durable. Only then do older ones go, so a failure or a kill
  /// at any moment loses none. What killed saves left, and checkpoints found damaged, go first to make room.
  std::filesystem::path save(const ParameterStore& store, const RunState& state) {
    detail::CheckpointWriter writer(store, state);
    const std::vector<Index> before = steps();
    detail::require(before.empty() || before.back() <= state.step, "cannot save step ", state.step, ": ",
                    path_.string(), " holds a later checkpoint; resume from it, or save to another folder");
    tidy();
    std::filesystem::path path = path_ / detail::concat("step-", std::setfill('0'), std::setw(8), state.step);
    detail::StagedFolder staged(std::filesystem::absolute(path));
    writer.write(staged.path(), options_.threads);
    static_cast<void>(staged.commit());  // One that it replaces is now a leftover.
    tidy(options_.keep);
    return path;
  }

  /// Removes every checkpoint, the oldest first, and nothing else.
  void clear() { tidy(0); }

 private:
  struct Contents {
    std::map<Index, std::filesystem::path> complete;
    std::vector<std::filesystem::path> leftovers;
  };

  [[nodiscard]] Contents scan() const {
    Contents contents;
    std::error_code error;
    if (!std::filesystem::exists(path_, error) && !error && !detail::is_present(path_)) return contents;
    std::multimap<Index, std::filesystem::path> replaced;
    for (const std::filesystem::path& entry : detail::entries_of(path_)) {
      const std::string name = entry.filename().string();
      if (!name.starts_with("step-")) continue;
      Index step = 0;
      const auto number = std::from_chars(name.data() + 5, name.data() + name.size(), step);
      if (number.ec != std::errc{} || step < 0) continue;
      const std::string_view suffix = number.ptr;
      if (suffix.empty()) contents.complete[step] = entry;
      if (detail::is_numbered(suffix, detail::StagedFolder::being_replaced)) replaced.emplace(step, entry);
      if (detail::is_numbered(suffix, detail::StagedFolder::partial) || suffix == ".removed")
        contents.leftovers.push_back(entry);
    }
    // Where folders cannot be exchanged, a step that is saved again has only this name for a moment.
    for (const auto& [step, entry] : replaced) {
      if (!contents.complete.emplace(step, entry).second) contents.leftovers.push_back(entry);
    }
    return contents;
  }

  /// Removes leftovers, damaged checkpoints, and all but the newest `keep`. A failure only costs space.
  void tidy(Index keep = detail::most_checkpoint_step) {
    const auto remove = [](const std::filesystem::path& path) {
      std::error_code error;
      std::filesystem::path doomed = path;  // Renamed first, so that half of one is never taken for one.
      if (doomed.replace_extension(".removed") != path) {
        std::filesystem::remove_all(doomed, error);
        std::filesystem::rename(path, doomed, error);
      }
      if (!error) std::filesystem::remove_all(doomed, error);
      if (error) detail::warn("cannot remove " + path.string() + ": " + error.message());
      return !error;
    };
    Contents contents = scan();
    for (const std::filesystem::path& leftover : contents.leftovers) remove(leftover);
    for (const Index step : std::exchange(damaged_, {})) {
      if (const auto entry = contents.complete.extract(step); entry && !remove(entry.mapped()))
        damaged_.insert(step);
    }
    for (; detail::count(contents.complete) > keep; contents.complete.erase(contents.complete.begin()))
      remove(contents.complete.begin()->second);
  }

  std::filesystem::path path_;
  CheckpointOptions options_;
  std::set<Index> damaged_;
};

}  // namespace megatrain
