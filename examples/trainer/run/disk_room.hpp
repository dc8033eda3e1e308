// Whether a disk can hold what a run will write.
#pragma once

#include <filesystem>

#include "options/options.hpp"

namespace command {

/// What a run will add to its folder.
struct Writes {
  Index checkpoint_bytes = 0;  ///< Of each.
  Index existing = 0;          ///< Sound checkpoints that the run goes on from.
  Index saves = 0;
  Index export_bytes = 0;
  Index tier_bytes = 0;  ///< In --disk, which may be the same disk.
};

/// Throws unless the disk holds it all. Where no checkpoint is asked for, it warns if a signal could save
/// none.
void check_disk_room(const Options& options, const std::filesystem::path& checkpoints, const Writes& writes);

/// Of all files below `folder`, which need not exist.
Index bytes_in(const std::filesystem::path& folder);

}  // namespace command
