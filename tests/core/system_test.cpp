#include <doctest/doctest.h>
#include <sched.h>

#include <limits>
#include <thread>

#include "megatrain/core/system.hpp"
#include "support/temp_dir.hpp"

namespace megatrain::test {
namespace {

/// A system with 8 GiB of free RAM, whose process is in `cgroups`.
struct FakeSystem : TempDir {
  explicit FakeSystem(const char* cgroups) {
    write("proc/meminfo", "MemTotal: 16777216 kB\nMemFree: 1024 kB\nMemAvailable: 8388608 kB\n");
    write("proc/self/cgroup", cgroups);
  }

  void set(const char* file, const char* text) const {
    write(std::filesystem::path("sys/fs/cgroup") / file, text);
  }
  [[nodiscard]] HostMemory memory() const { return detail::host_memory(path()); }
  [[nodiscard]] int cores() const { return detail::cpu_quota(path()); }
};

TEST_CASE("cgroup v2: the tightest memory limit above the process counts, less what is not page cache") {
  const FakeSystem system("0::/jobs/one\n");
  system.set("jobs/one/memory.max", "max\n");
  CHECK(system.memory().available == 8 * GiB);
  CHECK(system.memory().limited_by == "free RAM");

  system.set("jobs/memory.max", "5368709120\n");
  system.set("jobs/memory.current", "1000\n");
  system.set("jobs/memory.stat", "anon 700\ninactive_file 100\nactive_file 200\n");
  system.set("memory.max", "6442450944\n");
  CHECK(system.memory().available == 5 * GiB - 700);
  CHECK(system.memory().limited_by.ends_with("/sys/fs/cgroup/jobs/memory.max"));

  system.set("jobs/memory.high", "max\n");
  CHECK(system.memory().available == 5 * GiB - 700);
  system.set("jobs/memory.high", "2147483648\n");
  CHECK(system.memory().available == 2 * GiB - 700);
  CHECK(system.memory().limited_by.ends_with("/jobs/memory.high"));

  system.set("jobs/memory.current", "6000000000\n");
  CHECK(system.memory().available == 0);
}

TEST_CASE("cgroup v1: the limit is found where a container sees only its own group") {
  const FakeSystem system("5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n1:name=systemd:/\n");
  system.set("memory/memory.limit_in_bytes", "9223372036854771712\n");
  CHECK(system.memory().available == 8 * GiB);

  system.set("memory/memory.limit_in_bytes", "1073741824\n");
  system.set("memory/memory.usage_in_bytes", "1000\n");
  system.set("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 100\ntotal_active_file 200\n");
  CHECK(system.memory().available == GiB - 700);
  CHECK(system.memory().limited_by.ends_with("memory.limit_in_bytes"));
}

TEST_CASE("the CPU quota is rounded up to whole cores") {
  constexpr int unlimited = std::numeric_limits<int>::max();
  const FakeSystem v2("0::/jobs/one\n");
  v2.set("jobs/one/cpu.max", "max 100000\n");
  CHECK(v2.cores() == unlimited);
  v2.set("jobs/cpu.max", "250000 100000\n");
  CHECK(v2.cores() == 3);

  const FakeSystem v1("7:cpuset:/\n5:cpu,cpuacct:/job\n");
  v1.set("cpu/job/cpu.cfs_period_us", "100000\n");
  v1.set("cpu/job/cpu.cfs_quota_us", "-1\n");
  CHECK(v1.cores() == unlimited);
  v1.set("cpu/job/cpu.cfs_quota_us", "50000\n");
  CHECK(v1.cores() == 1);
}

TEST_CASE("a system that tells nothing sets no limit") {
  CHECK(detail::host_memory(TempDir().path()).available == std::numeric_limits<Index>::max());
}

TEST_CASE("the thread count follows the affinity mask") {
  int threads = 0;
  std::thread([&] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    if (sched_setaffinity(0, sizeof(one), &one) == 0) threads = available_threads();
  }).join();
  CHECK(threads == 1);
}

}  // namespace
}  // namespace megatrain::test
