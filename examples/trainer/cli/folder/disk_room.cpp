#include "cli/folder/disk_room.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <string>
#include <system_error>
#include <thread>

#include "cli/folder/run_folder.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

dev_t disk_of(const std::filesystem::path& path) {
  struct stat status{};
  return ::stat(nearest_existing(path).c_str(), &status) == 0 ? status.st_dev : 0;
}

/// Empty where the file system does not tell, as some network ones do not.
std::optional<Index> available_bytes(const std::filesystem::path& place) {
  std::error_code unknown;
  const std::filesystem::space_info space = std::filesystem::space(place, unknown);
  if (unknown || space.capacity == 0) return std::nullopt;
  return static_cast<Index>(space.available);
}

struct CheckpointCounts {
  Index most;  ///< At any moment. An old checkpoint goes only when the new one is complete.
  Index last;  ///< When the run exports.
};

CheckpointCounts count_checkpoints(const Options& options, const Writes& writes) {
  const Index keep = options.keep.value_or(1);
  const Index asked = writes.existing + writes.saves;
  CheckpointCounts counts{.most = asked, .last = asked};
  if (writes.saves > 0)
    counts = {.most = std::clamp(keep + 1, writes.existing + 1, asked), .last = std::min(keep, asked)};
  if (writes.timed_saves == 0) return counts;
  // One timed checkpoint is kept. It counts towards --keep only in a run without --save-every.
  if (options.save_every) return {.most = counts.most + 1, .last = counts.last};
  const Index kept = std::min(keep, writes.existing + 1);
  const bool saves_again = writes.timed_saves + writes.saves > 1;
  return {.most = std::max(writes.existing + 1, kept + (saves_again ? 1 : 0)), .last = kept};
}

}  // namespace

void check_disk_room(const Options& options, const std::filesystem::path& checkpoints, const Writes& writes) {
  const std::filesystem::path place = nearest_existing(checkpoints);
  const std::optional<Index> available = available_bytes(place);
  if (!available) return;

  const Index tier = writes.tier_bytes > 0 && disk_of(options.disk) == disk_of(place) ? writes.tier_bytes : 0;
  // What runs have left there is either among the checkpoints counted, or goes before the first save.
  Index room = *available - tier;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(checkpoints, missing)) {
    if (entry.path().filename().string().starts_with("step-")) room += bytes_in(entry);
  }
  const auto describe_room = [&](const std::filesystem::path& folder, Index bytes) {
    return text("the disk of ", folder.string(), " has room for ", format_bytes(std::max<Index>(bytes, 0)),
                tier > 0 ? " besides the run's state in --disk" : "");
  };
  const std::string has = describe_room(place, room);
  const auto size_of = [&](Index count) {
    return std::min(count, (Index{1} << 61) / writes.checkpoint_bytes) * writes.checkpoint_bytes;
  };

  const auto [most, last] = count_checkpoints(options, writes);
  const bool saves = writes.saves + writes.timed_saves > 0;
  const char* without_clock =
      writes.timed_saves > 0 ? "give up saving by the clock with --save-minutes 0, " : "";
  if (saves && size_of(most) > room) {
    throw megatrain::IoError(
        text("the run needs ", format_bytes(size_of(most)), " for ", counted(most, "checkpoint"),
             most > last ? " (those kept, and the one being saved)" : "", ", but ", has, "; make room, ",
             most > 2 ? "lower --keep, " : "", without_clock, "or choose another --out"));
  }
  // The folder of the checkpoints may be a link to another disk.
  const std::filesystem::path run = nearest_existing(checkpoints.parent_path());
  const bool shares_disk = disk_of(run) == disk_of(place);
  const Index needed = writes.export_bytes + (shares_disk ? size_of(last) : 0);
  const Index export_room = shares_disk ? room : available_bytes(run).value_or(needed);
  if (writes.export_bytes > 0 && needed > export_room) {
    const bool has_snapshots = options.export_every || options.keep_best;
    throw megatrain::IoError(text("the run needs ", format_bytes(needed),
                                  has_snapshots ? " for its exports" : " for the export",
                                  shares_disk && last > 0 ? " and " + counted(last, "checkpoint") : "",
                                  ", but ", describe_room(run, export_room), "; make room, ",
                                  options.export_every ? "raise --export-every, " : "add --export none, ",
                                  without_clock, "or choose another --out"));
  }
  if (!saves && size_of(last + 1) > room) {
    warn(text("a signal could not save this run: ", counted(last + 1, "checkpoint"), " would need ",
              format_bytes(size_of(last + 1)), ", but ", has));
  }
}

void require_room_besides(const std::filesystem::path& folder, Index bytes, Index reserved) {
  const std::optional<Index> available = available_bytes(nearest_existing(folder));
  if (!available || bytes <= 0 || bytes + reserved <= *available) return;
  throw megatrain::DiskFull(text("it needs ", format_bytes(bytes), ", but the disk has ",
                                 format_bytes(*available), " free, and the final export needs ",
                                 format_bytes(reserved), " of that"));
}

void WaitForRoom::operator()(const std::function<void()>& write) {
  constexpr double most_seconds = 300;
  for (double pause = 0.25;; pause = std::min(2 * pause, 10.0)) {
    try {
      return write();
    } catch (const megatrain::DiskFull& error) {
      if (waited_seconds_ >= most_seconds) throw;
      if (pause == 0.25)
        warn(text(error.what(), ". The run waits up to ", duration(most_seconds - waited_seconds_),
                  " for room"));
    }
    std::this_thread::sleep_for(std::chrono::duration<double>(pause));
    waited_seconds_ += pause;
  }
}

Index bytes_in(const std::filesystem::path& folder) {
  Index total = 0;
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    std::error_code no_file;
    if (const auto size = entry->file_size(no_file); !no_file) total += static_cast<Index>(size);
  }
  return total;
}

}  // namespace command
