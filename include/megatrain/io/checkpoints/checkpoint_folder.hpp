// Saves a run, and resumes it. This header needs nlohmann/json. See docs/checkpoints.md.
//
//   CheckpointFolder checkpoints("run/checkpoints");
//   for (Index step = checkpoints.resume(trainer.parameters()).step + 1; step <= steps; ++step) {
//     trainer.step(data.batch(step), schedule(step));
//     if (step % 100 == 0) checkpoints.save(trainer.parameters(), {.step = step});
//   }
#pragma once

#include <algorithm>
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

#include "megatrain/io/checkpoints/checkpoint_removal.hpp"
#include "megatrain/io/checkpoints/checkpoint_writer.hpp"
#include "megatrain/io/staged_folder.hpp"

namespace megatrain {

struct CheckpointOptions {
  /// How many stay. While one is saved, the disk holds one more. With 1, damage leaves none to fall back on.
  Index keep = 2;
  int threads = 0;  ///< 0 means all that are available.
};

/// The checkpoints of one run, each in a folder such as step-00000100. Only one process may save in it.
/// What others have put there, or into a checkpoint, is never removed.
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

  /// The folders of the complete checkpoints.
  [[nodiscard]] std::vector<std::filesystem::path> newest_first() const {
    std::vector<std::filesystem::path> result;
    for (const auto& entry : scan().complete) result.push_back(entry.second);
    std::ranges::reverse(result);
    return result;
  }

  /// What has the name of a checkpoint after `step` and is none, so that it may be in the way of a save.
  [[nodiscard]] std::vector<std::filesystem::path> foreign(Index step = -1) const {
    std::vector<std::filesystem::path> result;
    for (const auto& entry : scan().foreign) {
      if (entry.first > step) result.push_back(entry.second);
    }
    return result;
  }

  /// Loads the newest sound checkpoint, as `use_newest` finds it. With none yet, it changes nothing and
  /// returns step 0. Several ranks all call it, and all must see the folder.
  RunState resume(ParameterStore& store) {
    if (Ranks* ranks = store.ranks()) {
      const auto seen = ranks->exchange(steps());
      detail::require<IoError>(std::ranges::count(seen, seen.front()) == ranks->size(),
                               "the ranks see different checkpoints in ", path_.string(),
                               "; use a folder that all machines share");
    }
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
  /// Several ranks all call it, and rank 0 writes.
  std::filesystem::path save(const ParameterStore& store, const RunState& state) {
    store.on_first_rank([&] { write(store, state); });
    return folder_of(state.step);
  }

  /// Removes the checkpoint of `step`, if there is one. A failure only costs space, and gets a warning.
  void remove(Index step) {
    const Contents contents = scan();
    if (const auto found = contents.complete.find(step); found != contents.complete.end())
      detail::remove_checkpoint(found->second, folder_of(step), {});
  }

  /// Removes every checkpoint, the oldest first, and nothing else. Where a manifest is lost, the names of
  /// `files` tell what else was the checkpoint's.
  void clear(const std::map<std::string, std::string>& files = {}) { tidy(0, files); }

 private:
  struct Contents {
    std::map<Index, std::filesystem::path> complete;
    std::multimap<Index, std::filesystem::path> leftovers;
    std::multimap<Index, std::filesystem::path> foreign;
  };

  [[nodiscard]] std::filesystem::path folder_of(Index step) const {
    return path_ / detail::concat("step-", std::setfill('0'), std::setw(8), step);
  }

  void write(const ParameterStore& store, const RunState& state) {
    detail::CheckpointWriter writer(store, state);
    const std::vector<Index> before = steps();
    detail::require(before.empty() || before.back() <= state.step, "cannot save step ", state.step, ": ",
                    path_.string(), " holds a later checkpoint; resume from it, or save to another folder");
    const std::filesystem::path path = folder_of(state.step);
    const std::vector<std::filesystem::path> others = foreign();
    detail::require<IoError>(std::ranges::count(others, path) == 0, "cannot save step ", state.step, ": ",
                             path.string(), " is no checkpoint; move it away");
    tidy(detail::most_checkpoint_step, state.files);
    detail::StagedFolder staged(std::filesystem::absolute(path));
    writer.write(staged.path(), options_.threads);
    static_cast<void>(staged.commit());  // One that it replaces is now a leftover.
    tidy(options_.keep, state.files);
  }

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
      if (suffix.empty() && detail::is_checkpoint(entry)) {
        contents.complete[step] = entry;
      } else if (suffix.empty() &&
                 !(std::filesystem::is_directory(entry, error) && std::filesystem::is_empty(entry, error))) {
        contents.foreign.emplace(step, entry);
      }
      if (entry.stem() != folder_of(step).filename()) continue;
      if (detail::is_numbered(suffix, detail::StagedFolder::being_replaced)) replaced.emplace(step, entry);
      if (detail::is_numbered(suffix, detail::StagedFolder::partial) || suffix == ".removed")
        contents.leftovers.emplace(step, entry);
    }
    // Where folders cannot be exchanged, a step that is saved again has only this name for a moment.
    for (const auto& [step, entry] : replaced) {
      if (!contents.complete.emplace(step, entry).second) contents.leftovers.emplace(step, entry);
    }
    return contents;
  }

  /// Removes leftovers, damaged checkpoints, and all but the newest `keep`.
  void tidy(Index keep, const std::map<std::string, std::string>& usual_files) {
    const auto discard = [&](const auto& entry) {
      return detail::remove_checkpoint(entry.second, folder_of(entry.first), usual_files);
    };
    Contents contents = scan();
    for (const auto& leftover : contents.leftovers) discard(leftover);
    for (const Index step : std::exchange(damaged_, {})) {
      const auto entry = contents.complete.find(step);
      if (entry == contents.complete.end()) continue;
      if (!discard(*entry)) damaged_.insert(step);
      contents.complete.erase(entry);
    }
    for (; detail::count(contents.complete) > keep; contents.complete.erase(contents.complete.begin()))
      discard(*contents.complete.begin());
  }

  std::filesystem::path path_;
  CheckpointOptions options_;
  std::set<Index> damaged_;
};

}  // namespace megatrain
