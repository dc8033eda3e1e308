// Undoes the binding to cores that Open MPI gives a rank by default.
//
// Unless it is told otherwise, Open MPI binds each of one or two ranks to a single core, and each of more
// ranks to a NUMA node. That suits a program with one thread, but it starves the optimizer's threads.
#pragma once

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "megatrain/core/ranks.hpp"

namespace megatrain {
namespace detail {

/// The entries of a file in /proc/PID, each of which ends with `separator`.
inline std::vector<std::string> read_process_file(pid_t process, const char* name, char separator) {
  std::ifstream file(concat("/proc/", process, '/', name));
  std::vector<std::string> entries;
  for (std::string entry; std::getline(file, entry, separator);) entries.push_back(entry);
  return entries;
}

/// The value of a line in /proc/PID/status. It is empty if there is none.
inline std::string process_status(pid_t process, const std::string& key) {
  for (const std::string& line : read_process_file(process, "status", '\n')) {
    if (line.starts_with(key + ":\t")) return line.substr(key.size() + 2);
  }
  return "";
}

/// The program of Open MPI 4 or 5 that has started this process, perhaps through scripts.
inline std::optional<pid_t> find_open_mpi_launcher() {
  if (std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr) return std::nullopt;  // NOLINT(concurrency-mt-unsafe)
  constexpr std::array<std::string_view, 4> prefixes{"mpirun", "mpiexec", "orte", "prte"};
  for (pid_t ancestor = ::getppid(); ancestor > 0;) {
    const std::string name = process_status(ancestor, "Name");
    if (std::ranges::any_of(prefixes, [&](std::string_view prefix) { return name.starts_with(prefix); }))
      return ancestor;
    ancestor = std::stoi("0" + process_status(ancestor, "PPid"));
  }
  return std::nullopt;
}

/// Whether a word on mpirun's command line, or the setting of an MCA parameter, chooses cores.
inline bool chooses_cores(std::string word) {
  for (char& c : word) c = c == '_' ? '-' : static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  constexpr std::array<std::string_view, 12> marks{"-bind-to",  "binding-policy", "cpu-list", "cpu-set",
                                                   "cpus-per-", ":pe=",           "pe-list=", "rankfile",
                                                   "rank-file", "taskset",        "numactl",  "hwloc-bind"};
  return word == "-rf" ||
         std::ranges::any_of(marks, [&](std::string_view mark) { return word.find(mark) != word.npos; });
}

/// Open MPI 5 does not tell a rank whether its binding was asked for, so this reads the launcher's own line.
inline bool binding_was_asked_for(pid_t launcher) {
  const std::vector<std::string> own_words = read_process_file(::getpid(), "cmdline", '\0');
  for (const std::string& word : read_process_file(launcher, "cmdline", '\0')) {
    if (chooses_cores(word) && std::ranges::count(own_words, word) == 0) return true;
  }
  return std::ranges::any_of(read_process_file(::getpid(), "environ", '\0'), [](const std::string& setting) {
    return (setting.starts_with("OMPI_MCA_") || setting.starts_with("PRTE_MCA_")) && chooses_cores(setting);
  });
}

}  // namespace detail

/// Gives the calling thread, and so those that it starts, all the cores that Open MPI's launcher may use
/// itself, unless the user has asked for a binding. Under any other launcher it does nothing.
///
/// With `ranks`, all of them call it. They then also know of a request that only mpirun's machine can see.
inline void undo_default_binding(Ranks* ranks = nullptr) {
  const std::optional<pid_t> launcher = detail::find_open_mpi_launcher();
  bool asked = launcher && detail::binding_was_asked_for(*launcher);
  if (ranks != nullptr) asked = std::ranges::count(ranks->exchange(std::string(asked ? "y" : "n")), "y") > 0;
  if (!launcher || asked) return;
  cpu_set_t mask{};
  if (::sched_getaffinity(*launcher, sizeof(mask), &mask) == 0) ::sched_setaffinity(0, sizeof(mask), &mask);
}

}  // namespace megatrain
