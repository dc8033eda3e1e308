// Divides a machine's cores among the ranks on it.
#pragma once

#include <sched.h>

#include <algorithm>
#include <cstddef>
#include <fstream>
#include <iterator>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/core/ranks.hpp"
#include "megatrain/core/system.hpp"
#include "megatrain/ranks/launcher_binding.hpp"

namespace megatrain {
namespace detail {

using Cores = std::vector<int>;

/// Reads a list such as "0-15,32-47". Empty if there is no such file.
inline Cores read_cores(const std::string& path) {
  std::ifstream file(path);
  Cores cores;
  for (int first = 0; file >> first; file.ignore()) {
    int last = first;
    if (file.peek() == '-') file.ignore() >> last;
    for (; first <= last; ++first) cores.push_back(first);
  }
  return cores;
}

/// Those that the calling thread may use, with the hardware threads of one core side by side.
inline Cores allowed_cores() {
  cpu_set_t mask{};
  sched_getaffinity(0, sizeof(mask), &mask);
  std::vector<std::pair<Index, int>> by_core;
  for (std::size_t cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &mask)) continue;
    const std::string siblings = concat("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list");
    by_core.emplace_back(read_number(siblings).value_or(0), static_cast<int>(cpu));
  }
  std::ranges::sort(by_core);
  Cores cores;
  for (const auto& entry : by_core) cores.push_back(entry.second);
  return cores;
}

/// Those of `allowed` that are `near`, or all if none is.
inline Cores prefer(const Cores& allowed, const Cores& near) {
  Cores both;
  std::ranges::copy_if(allowed, std::back_inserter(both),
                       [&](int core) { return std::ranges::count(near, core) > 0; });
  return both.empty() ? allowed : both;
}

/// Ranks that want the same cores divide them evenly. Each gets at least one.
inline Cores share_of_cores(const std::vector<Cores>& wanted, Index own) {
  const Cores& all = view_of(wanted)[own];
  if (all.empty()) return all;
  const Index rivals = std::ranges::count(wanted, all);
  const Index place = std::count(wanted.begin(), wanted.begin() + own, all);
  const Index first = place * count(all) / rivals;
  return {all.begin() + first, all.begin() + std::max((place + 1) * count(all) / rivals, first + 1)};
}

}  // namespace detail

/// All ranks call it, before they start threads or allocate. It binds the calling thread, and so those that
/// it starts, to a share of the cores: of those near the device at `pci_address`, if one is named. Memory
/// that they touch first then lies near too. Returns how many threads suit that share and a container's
/// quota. It begins with `undo_default_binding`.
inline int take_cores(Ranks& ranks, const std::string& pci_address = "") {
  undo_default_binding(&ranks);
  const auto all = ranks.exchange(detail::prefer(
      detail::allowed_cores(), detail::read_cores("/sys/bus/pci/devices/" + pci_address + "/local_cpulist")));
  std::vector<detail::Cores> wanted;
  for (const int neighbour : ranks.neighbours()) wanted.push_back(view_of(all)[neighbour]);
  cpu_set_t mask{};
  for (const int core : detail::share_of_cores(wanted, ranks.local_rank()))
    CPU_SET(static_cast<std::size_t>(core), &mask);
  sched_setaffinity(0, sizeof(mask), &mask);  // Where that is refused, the ranks only run slower.
  return std::clamp(detail::cpu_quota("") / static_cast<int>(wanted.size()), 1, available_threads());
}

}  // namespace megatrain
