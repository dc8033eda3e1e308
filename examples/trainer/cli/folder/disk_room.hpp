// Whether a disk can hold what a run will write, and what the run does when it cannot.
#pragma once

#include <filesystem>
#include <functional>

#include "training/options/options.hpp"

namespace command {

/// What a run will add to its folder.
struct Writes {
  Index checkpoint_bytes = 0;  ///< Of each.
  Index existing = 0;          ///< Sound checkpoints that the run goes on from.
  Index saves = 0;             ///< Those that --save-every and --stop-after ask for.
  Index timed_saves = 0;       ///< Those that are predicted to come by the clock.
  Index export_bytes = 0;      ///< With the snapshots, and less those of a run that this one replaces.
  Index tier_bytes = 0;        ///< In --disk, which may be the same disk.
};

/// Throws unless the disk holds it all. Where no checkpoint is expected, it warns if a signal could save
/// none.
void check_disk_room(const Options& options, const std::filesystem::path& checkpoints, const Writes& writes);

/// Throws `DiskFull` if writing `bytes` into `folder` would leave less than `reserved` for the final export.
void require_room_besides(const std::filesystem::path& folder, Index bytes, Index reserved);

/// Of all files below `folder`, which need not exist.
Index bytes_in(const std::filesystem::path& folder);

/// For the writes whose failure would lose the run's work.
class WaitForRoom {
 public:
  /// Calls `write` again while it throws `DiskFull`. All calls together wait for five minutes at most.
  void operator()(const std::function<void()>& write);

 private:
  double waited_seconds_ = 0;
};

}  // namespace command
