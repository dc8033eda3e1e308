// Saves a run, and resumes it. This header needs nlohmann/json. See docs/library.md.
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
  /// How many checkpoints stay. During a save the disk holds one more. With 1, a damaged checkpoint leaves
  /// none to fall back on.
  Index keep = 2;
  int threads = 0;  ///< 0 means all that are available.
};

/// The checkpoints of one run, each in a folder such as step-00000100:
///
///     CheckpointFolder checkpoints("run/checkpoints");
///     for (Index step = checkpoints.resume(trainer.parameters()).step + 1; step <= steps; ++step) {
///       trainer.step(data.batch(step), schedule(step));
///       if (step % 100 == 0) checkpoints.save(trainer.parameters(), {.step = step});
///     }
///
/// Only one process may save in the folder. Files that others have put there, or into a checkpoint, are never
/// removed.
class CheckpointFolder {
 public:
  /// The folder need not exist. The constructor neither reads nor creates it.
  explicit CheckpointFolder(std::filesystem::path path, const CheckpointOptions& options = {})
      : path_(std::move(path)), options_(options) {
    detail::require(!path_.empty(), "checkpoints need the name of a folder");
    detail::require(options.keep >= 1, "at least one checkpoint must be kept, not ", options.keep);
  }

  /// The steps of the complete checkpoints that are not known to be damaged, in rising order.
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

  /// The files and folders that are named like a checkpoint after `step` but are none. They would be in the
  /// way of a save.
  [[nodiscard]] std::vector<std::filesystem::path> foreign(Index step = -1) const {
    std::vector<std::filesystem::path> result;
    for (const auto& entry : scan().foreign) {
      if (entry.first > step) result.push_back(entry.second);
    }
    return result;
  }

  /// Loads the newest checkpoint that is not damaged. If there are no checkpoints yet, it changes nothing and
  /// returns step 0. With several ranks, all call it, and all must see the same folder.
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
  /// before. It returns false if there are no checkpoints, and throws `DamagedCheckpoint` if all are
  /// damaged. It changes no file.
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

  /// Returns the checkpoint's folder once it is durable. Older checkpoints are removed only then, so a
  /// failure or a kill at any moment loses none. With several ranks, all call it, and rank 0 writes.
  std::filesystem::path save(const ParameterStore& store, const RunState& state) {
    store.on_first_rank([&, this] { write(store, state); });
    return folder_of(state.step);
  }

  /// Removes the checkpoint of `step`, if there is one. A failure only costs space, and gets a warning.
  void remove(Index step) {
    const Contents contents = scan();
    if (const auto found = contents.complete.find(step); found != contents.complete.end())
      detail::remove_checkpoint(found->second, folder_of(step), {});
  }

  /// Removes every checkpoint, the oldest first, and nothing else. If a checkpoint has lost its manifest,
  /// the names in `files` tell its attached files from those of others.
  void clear(const std::map<std::string, std::string>& files = {}) { tidy(0, files); }

 private:
  /// The folder's entries, by the step in their names.
  struct Contents {
    std::map<Index, std::filesystem::path> complete;
    std::multimap<Index, std::filesystem::path> leftovers;  // A killed save or removal left these behind.
    std::multimap<Index, std::filesystem::path> foreign;    // These only have the name of a checkpoint.
  };

  [[nodiscard]] std::filesystem::path folder_of(Index step) const {
    return path_ / detail::concat("step-", std::setfill('0'), std::setw(8), step);
  }

  void write(const ParameterStore& store, const RunState& state) {
    // 1. Everything that can refuse the save comes before the first change.
    detail::CheckpointWriter writer(store, state);
    const std::vector<Index> before = steps();
    detail::require(before.empty() || before.back() <= state.step, "cannot save step ", state.step, ": ",
                    path_.string(), " holds a later checkpoint; resume from it, or save to another folder");
    const std::filesystem::path path = folder_of(state.step);
    const std::vector<std::filesystem::path> others = foreign();
    detail::require<IoError>(std::ranges::count(others, path) == 0, "cannot save step ", state.step, ": ",
                             path.string(), " is no checkpoint; move it away");

    // 2. Leftovers and damaged checkpoints make room. All sound checkpoints stay.
    tidy(detail::most_checkpoint_step, state.files);

    // 3. The files are written under another name, and one rename makes them a checkpoint.
    detail::StagedFolder staged(std::filesystem::absolute(path));
    writer.write(staged.path(), options_.threads);
    static_cast<void>(staged.commit());  // An earlier checkpoint of this step is now a leftover.

    // 4. Only now are older checkpoints removed.
    tidy(options_.keep, state.files);
  }

  static bool is_empty_folder(const std::filesystem::path& path) {
    std::error_code error;
    return std::filesystem::is_directory(path, error) && std::filesystem::is_empty(path, error);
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
      } else if (suffix.empty() && !is_empty_folder(entry)) {
        contents.foreign.emplace(step, entry);
      }
      // A leftover has exactly the name that this class gives, followed by one of three suffixes.
      if (entry.stem() != folder_of(step).filename()) continue;
      if (detail::is_numbered(suffix, detail::StagedFolder::being_replaced)) replaced.emplace(step, entry);
      if (detail::is_numbered(suffix, detail::StagedFolder::partial) || suffix == ".removed")
        contents.leftovers.emplace(step, entry);
    }
    // Some file systems cannot exchange two folders. There, a checkpoint that is being saved again has only
    // its temporary name for a moment, and counts as complete under that name.
    for (const auto& [step, entry] : replaced) {
      if (!contents.complete.emplace(step, entry).second) contents.leftovers.emplace(step, entry);
    }
    return contents;
  }

  /// Removes leftovers, damaged checkpoints, and all but the newest `keep`.
  void tidy(Index keep, const std::map<std::string, std::string>& usual_files) {
    const auto discard = [&, this](const auto& entry) {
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
    while (detail::count(contents.complete) > keep) {
      const auto oldest = contents.complete.begin();
      discard(*oldest);
      contents.complete.erase(oldest);
    }
  }

  std::filesystem::path path_;
  CheckpointOptions options_;
  std::set<Index> damaged_;  // The steps whose checkpoints `use_newest` has found damaged.
};

}  // namespace megatrain
