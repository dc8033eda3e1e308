// What the operating system lets this process use, inside a container too.
#pragma once

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "megatrain/core/types.hpp"

namespace megatrain {

/// How much more memory the process can take, and what sets that limit.
struct HostMemory {
  Index available = std::numeric_limits<Index>::max();
  std::string limited_by = "nothing known";
};

namespace detail {

/// The number at the start of a file, or after the word `key` in it.
inline std::optional<Index> read_number(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  Index number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

/// The folders of this process's cgroup and of all above it, for version 2 and for version 1's `controller`.
/// `root` is prefixed to every path, so that tests can stand in for the system.
inline std::vector<std::string> cgroup_folders(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, path);) {
    const bool version1 = ("," + controllers + ",").find("," + controller + ",") != std::string::npos;
    if (!version1 && !controllers.empty()) continue;
    const std::string mount = root + "/sys/fs/cgroup" + (version1 ? "/" + controller : "");
    for (; path.size() > 1 && path.front() == '/'; path.erase(path.rfind('/'))) {
      folders.push_back(mount + path + "/");
    }
    folders.push_back(mount + "/");
  }
  return folders;
}

inline int cpu_quota(const std::string& root) {
  Index cores = std::numeric_limits<int>::max();
  for (const std::string& folder : cgroup_folders(root, "cpu")) {
    Index quota = 0;
    Index period = 0;
    if (!(std::ifstream(folder + "cpu.max") >> quota >> period)) {
      quota = read_number(folder + "cpu.cfs_quota_us").value_or(0);
      period = read_number(folder + "cpu.cfs_period_us").value_or(0);
    }
    if (quota > 0 && period > 0) cores = std::min(cores, ceil_div(quota, period));
  }
  return static_cast<int>(cores);
}

inline HostMemory host_memory(const std::string& root) {
  HostMemory memory;
  if (const auto free = read_number(root + "/proc/meminfo", "MemAvailable:"))
    memory = {*free * KiB, "free RAM"};
  for (const std::string& folder : cgroup_folders(root, "memory")) {
    const auto consider = [&](const char* limit_file, const char* used_file, const std::string& prefix) {
      const auto limit = read_number(folder + limit_file);
      if (!limit) return;
      // The page cache counts as used, but gives way.
      const Index cache = read_number(folder + "memory.stat", prefix + "inactive_file").value_or(0) +
                          read_number(folder + "memory.stat", prefix + "active_file").value_or(0);
      const Index used = std::max<Index>(read_number(folder + used_file).value_or(0) - cache, 0);
      const Index left = std::max<Index>(*limit - used, 0);
      if (left < memory.available) memory = {left, "the cgroup limit in " + folder + limit_file};
    };
    consider("memory.max", "memory.current", "");
    consider("memory.high", "memory.current", "");  // Above it, the kernel all but stops the process.
    consider("memory.limit_in_bytes", "memory.usage_in_bytes", "total_");
  }
  return memory;
}

/// What `ulimit -v` and `ulimit -d` leave. They count all that the process has mapped, used or not.
inline HostMemory unmapped_memory() {
  HostMemory memory;
  const auto consider = [&](auto resource, const char* mapped_key, const char* name) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur >= rlim_t{1} << 62U) return;
    const Index mapped = read_number("/proc/self/status", mapped_key).value_or(0) * KiB;
    const Index left = std::max<Index>(static_cast<Index>(limit.rlim_cur) - mapped, 0);
    if (left < memory.available) memory = {left, name};
  };
  consider(RLIMIT_AS, "VmSize:", "the limit on address space (ulimit -v)");
  consider(RLIMIT_DATA, "VmData:", "the limit on data (ulimit -d)");
  return memory;
}

}  // namespace detail

/// The cores that the affinity mask and the CPU quota allow.
inline int available_threads() {
  cpu_set_t mask;
  const int cores = sched_getaffinity(0, sizeof(mask), &mask) == 0
                        ? CPU_COUNT(&mask)
                        : static_cast<int>(std::thread::hardware_concurrency());
  return std::max(1, std::min(cores, detail::cpu_quota("")));
}

/// The least of free RAM, what the cgroups (version 1 or 2) have left, and what `ulimit` leaves.
inline HostMemory host_memory() {
  return std::ranges::min({detail::host_memory(""), detail::unmapped_memory()}, {}, &HostMemory::available);
}

/// The most RAM that the process has held so far.
inline Index peak_host_bytes() {
  return detail::read_number("/proc/self/status", "VmHWM:").value_or(0) * KiB;
}

}  // namespace megatrain
