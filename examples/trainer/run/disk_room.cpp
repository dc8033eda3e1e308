#include "run/disk_room.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <string>
#include <system_error>

#include "reports/text.hpp"
#include "run/run_folder.hpp"

namespace command {
namespace {

dev_t disk_of(const std::filesystem::path& path) {
  struct stat status{};
  return ::stat(nearest_existing(path).c_str(), &status) == 0 ? status.st_dev : 0;
}

}  // namespace

void check_disk_room(const Options& options, const std::filesystem::path& checkpoints, const Writes& writes) {
  const std::filesystem::path place = nearest_existing(checkpoints);
  std::error_code unknown;
  const std::filesystem::space_info space = std::filesystem::space(place, unknown);
  if (unknown || space.capacity == 0) return;  // Some network file systems do not tell.

  const Index tier = writes.tier_bytes > 0 && disk_of(options.disk) == disk_of(place) ? writes.tier_bytes : 0;
  // What runs have left there is either among the checkpoints counted, or goes before the first save.
  Index room = static_cast<Index>(space.available) - tier;
  for (const auto& entry : std::filesystem::directory_iterator(checkpoints, unknown)) {
    if (entry.path().filename().string().starts_with("step-")) room += bytes_in(entry);
  }
  const std::string has =
      text("the disk of ", place.string(), " has room for ", format_bytes(std::max<Index>(room, 0)),
           tier > 0 ? " besides the run's state in --disk" : "");
  const auto size_of = [&](Index count) {
    return std::min(count, (Index{1} << 61) / writes.checkpoint_bytes) * writes.checkpoint_bytes;
  };

  // The oldest one goes only when the new one is complete.
  const Index all = writes.existing + writes.saves;
  const Index most = writes.saves == 0 ? all : std::clamp(*options.keep + 1, writes.existing + 1, all);
  const Index last = writes.saves == 0 ? all : std::min(*options.keep, all);
  const Index exported = disk_of(checkpoints.parent_path()) == disk_of(place) ? writes.export_bytes : 0;
  if (writes.saves > 0 && size_of(most) > room) {
    throw megatrain::IoError(
        text("the run needs ", format_bytes(size_of(most)), " for ", counted(most, "checkpoint"),
             most > *options.keep ? " (those kept, and the one being saved)" : "", ", but ", has,
             "; make room, ", most > 2 ? "lower --keep, " : "", "or choose another --out"));
  }
  if ((writes.saves > 0 || tier > 0) && exported > 0 && size_of(last) + exported > room) {
    throw megatrain::IoError(text("the run needs ", format_bytes(size_of(last) + exported), " for the export",
                                  last > 0 ? " and " + counted(last, "checkpoint") : "", ", but ", has,
                                  "; make room, add --export none, or choose another --out"));
  }
  if (writes.saves == 0 && size_of(all + 1) > room) {
    warn(text("a signal could not save this run: ", counted(all + 1, "checkpoint"), " would need ",
              format_bytes(size_of(all + 1)), ", but ", has));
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
