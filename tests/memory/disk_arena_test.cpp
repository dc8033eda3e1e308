#include "megatrain/memory/disk_arena.hpp"

#include <doctest/doctest.h>

#include <cstdint>
#include <string>
#include <vector>

#include "megatrain/core/random.hpp"
#include "megatrain/core/thread_pool.hpp"
#include "support/file_faults.hpp"
#include "support/temp_dir.hpp"

namespace megatrain::test {
namespace {

std::vector<std::uint8_t> contents(const DiskArena& arena, DiskView<std::uint8_t> view) {
  std::vector<std::uint8_t> bytes(static_cast<std::size_t>(view.size), 1);
  arena.read(bytes.data(), view.data, view.size);
  return bytes;
}

/// Threads write neighbouring stretches of odd lengths, which share blocks.
void check_round_trip(DiskArena& arena) {
  const auto before = arena.allocate<std::uint8_t>("before", 5);
  const auto view = arena.allocate<std::uint8_t>("bytes", 70'001);
  std::vector<std::uint8_t> expected(static_cast<std::size_t>(view.size));
  CHECK(contents(arena, view) == expected);
  for (const Index stretch : {1'001, 9'000, 70'001}) {
    for (Index i = 0; i < view.size; ++i)
      view_of(expected)[i] = static_cast<std::uint8_t>(Random(3).fork(stretch).bits(i));
    ThreadPool(4).parallel_for(view.size, stretch, [&](Index begin, Index end) {
      arena.write(&view[begin], &view_of(expected)[begin], end - begin);
    });
    CHECK(contents(arena, view) == expected);
  }
  CHECK(contents(arena, view.slice(4'090, 10)) ==
        std::vector(expected.begin() + 4'090, expected.begin() + 4'100));
  CHECK(contents(arena, before) == std::vector<std::uint8_t>(5));
}

}  // namespace

TEST_CASE("the disk arena gives back what was written, at any offset, and leaves no file") {
  const TempDir folder;
  DiskArena arena(folder.path(), 128 * KiB);
  CHECK(std::filesystem::is_empty(folder.path()));  // So a kill leaves none either.
  check_round_trip(arena);
  CHECK_THROWS_WITH_AS(arena.allocate<float>("more", 64 * KiB), doctest::Contains("the disk arena has"),
                       OutOfMemory);
  float elsewhere = 0;
  CHECK_THROWS_AS(arena.read(&elsewhere, &elsewhere, 4), InvalidArgument);
}

TEST_CASE("the disk arena works where unnamed files, reserving or direct transfers are refused") {
  const TempDir folder;
  for (const auto& refusal : {FileFaultOptions{.calls = {FileCall::open}, .error = EOPNOTSUPP},
                              FileFaultOptions{.calls = {FileCall::reserve}, .error = EOPNOTSUPP},
                              FileFaultOptions{.calls = {FileCall::write}, .error = EINVAL}}) {
    // Where the flag itself is refused, as on an older tmpfs, no direct transfer is tried.
    if (refusal.error == EINVAL && !DiskArena(folder.path(), 4 * KiB).direct()) continue;
    const FileFault fault(refusal);
    DiskArena arena(folder.path(), 128 * KiB);
    CHECK(std::filesystem::is_empty(folder.path()));
    check_round_trip(arena);
    CHECK(fault.failed().has_value());
    if (refusal.error == EINVAL) CHECK_FALSE(arena.direct());
  }
}

TEST_CASE("the disk arena claims its space at the start, and its errors name the folder") {
  const TempDir folder;
  const std::string path = folder.path().string();
  {
    const FileFault full({.calls = {FileCall::reserve}, .error = ENOSPC});
    CHECK_THROWS_WITH_AS(DiskArena(folder.path(), MiB),
                         ("cannot write " + path + ": No space left on device").c_str(), IoError);
  }
  CHECK_THROWS_WITH_AS(DiskArena(folder / "absent", MiB), doctest::Contains((path + "/absent").c_str()),
                       IoError);
  CHECK_THROWS_AS(DiskArena({}, MiB), InvalidArgument);
}

TEST_CASE("the disk arena is right beyond 4 GiB") {
  const TempDir folder;
  if (free_disk_bytes(folder.path()) < 8 * GiB) {
    MESSAGE("Skipped: too little disk space.");
    return;
  }
  DiskArena arena(folder.path(), 4 * GiB + MiB);
  const auto view = arena.allocate<std::uint8_t>("bytes", 4 * GiB + MiB);
  const std::vector<std::uint8_t> mark{1, 2, 3};
  arena.write(&view[4 * GiB + 7], mark.data(), 3);
  CHECK(contents(arena, view.slice(4 * GiB + 7, 3)) == mark);
  CHECK(contents(arena, view.slice(7, 3)) == std::vector<std::uint8_t>(3));
}

}  // namespace megatrain::test
