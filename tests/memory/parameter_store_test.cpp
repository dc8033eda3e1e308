#include <sys/mman.h>

#include <cmath>
#include <cstddef>
#include <vector>

#include "megatrain/memory/host_arena.hpp"
#include "megatrain/memory/parameter_store.hpp"
#include "support/backend.hpp"
#include "support/device.hpp"

namespace megatrain::test {
namespace {

/// Two tiles. "large" is converted in more than one piece.
struct TwoTiles {
  static constexpr Index large = 3 * 100003;

  Device d{8 * MiB};
  HostArena<TestBackend> host{*d.backend, 8 * MiB};
  std::vector<Layout> layouts{
      Layout({{"gain", {5}, Init::ones()}, {"absent", {0}}, {"large", {3, 100003}, {0.5F, 2}}}),
      Layout({{"one", {7, 3}, Init::normal(1)}, {"other", {7, 3}, Init::normal(1)}})};
  ParameterStore store;

  TwoTiles(DType type, Tier tier)
      : store(*d.backend, layouts, {place(0, type, tier), place(1, type, Tier::host)}) {}

  TileStorage place(std::size_t tile, DType type, Tier tier) {
    const Index size = layouts[tile].size();
    return tier == Tier::host ? TileStorage::allocate(host, size, type, 2)
                              : TileStorage::allocate(d.arena, size, type, 2);
  }
};

TEST_CASE("the store returns exactly what was written, in any type and tier") {
  const auto values = random_values(TwoTiles::large, 1);
  for (const DType type : {DType::bf16, DType::fp32}) {
    for (const Tier tier : {Tier::host, Tier::device}) {
      TwoTiles t(type, tier);
      CHECK(t.store.storage(0).tier == tier);
      t.store.write("large", 0, view_of(values).first(11));
      t.store.write("large", 11, view_of(values).slice(11, TwoTiles::large - 11));
      t.store.write_moment("large", 1, 2, view_of(values).first(2));
      CHECK(t.store.read("large") == values);
      CHECK(t.store.read("gain") == std::vector<float>(5));
      std::vector<float> moment(5);
      t.store.read_moment("large", 1, 0, view_of(moment));
      CHECK(moment == std::vector<float>{0, 0, values[0], values[1], 0});
      t.store.read_moment("large", 0, 0, view_of(moment));
      CHECK(moment == std::vector<float>(5));
    }
  }
}

TEST_CASE("more threads than there are lanes to the device write and read at once") {
  TwoTiles t(DType::bf16, Tier::device);
  const auto values = random_values(TwoTiles::large, 2);
  std::vector<float> got(values.size());
  ThreadPool(12).parallel_for(TwoTiles::large, 3001, [&](Index begin, Index end) {
    t.store.write("large", begin, view_of(values).slice(begin, end - begin));
    t.store.read("large", begin, view_of(got).slice(begin, end - begin));
  });
  CHECK(got == values);
  CHECK(t.store.read("large") == values);
}

TEST_CASE("a tile with no master gives whole bf16 numbers, whatever its thread has read before") {
  TwoTiles t(DType::bf16, Tier::host);
  const Layout layout({{"rounded", {2}}});
  ParameterStore rounded(
      *t.d.backend, {layout},
      {TileStorage::allocate(t.host, layout.size(), DType::bf16, 0, Rounding::stochastic)});
  const std::vector values{3.14159F, -1.005F};
  rounded.write("rounded", 0, view_of(values));
  t.store.write("gain", 0, view_of(values));
  CHECK(t.store.read("gain")[0] == values[0]);
  CHECK(rounded.read("rounded") == std::vector{3.140625F, -1.0078125F});
}

TEST_CASE("kernels see the master weight rounded to bf16") {
  TwoTiles t(DType::bf16, Tier::device);
  t.store.write("gain", 0, view_of(std::vector{3.14159F, -1.005F}));
  const Tile<bf16> tile(t.store.layout(0), t.store.storage(0).weights.as<bf16>().data);
  CHECK(t.d.download(tile[0]) == std::vector<float>{3.140625F, -1.0078125F, 0, 0, 0});
}

TEST_CASE("initial weights depend on seed and name, and not on threads, type or tier") {
  TwoTiles first(DType::fp32, Tier::host);
  first.store.initialize(7, 1);
  const auto weights = first.store.read("large");
  CHECK(first.store.read("gain") == std::vector<float>(5, 1));
  CHECK(first.store.read("one") != first.store.read("other"));
  double sum = 0;
  double squares = 0;
  for (const double weight : weights) {
    sum += weight;
    squares += (weight - 0.5) * (weight - 0.5);
  }
  CHECK(std::abs(sum / TwoTiles::large - 0.5) < 0.015);  // Four standard errors.
  CHECK(std::abs(squares / TwoTiles::large - 4) < 0.042);

  std::vector<double> expected;
  for (Index i = 0; i < TwoTiles::large; ++i) {
    const auto [even, odd] = Random(7).fork("large").normal_pair(i - i % 2);
    expected.push_back(0.5 + 2 * (i % 2 == 0 ? even : odd));
  }
  CHECK(relative_error(weights, expected) < rounding_error<float>);

  TwoTiles second(DType::bf16, Tier::device);
  for (const int threads : {2, 5}) {
    second.store.initialize(8, threads);
    CHECK(second.store.read("large") != weights);
    second.store.initialize(7, threads);
    CHECK(second.store.read("large") == weights);
  }
}

TEST_CASE("the store names what it does not have") {
  TwoTiles t(DType::bf16, Tier::host);
  std::vector<float> values(3);
  CHECK(t.store.tensors().size() == 4);
  CHECK_THROWS_WITH_AS(static_cast<void>(t.store.read("absent")), "the model has no tensor 'absent'",
                       InvalidArgument);
  CHECK_THROWS_WITH_AS(t.store.write("gain", 3, view_of(values)),
                       "tensor 'gain' has 5 elements, so not 3 from element 3", InvalidArgument);
  CHECK_THROWS_AS(t.store.read("gain", -1, view_of(values)), InvalidArgument);
  CHECK_THROWS_WITH_AS(t.store.read_moment("gain", 2, 0, view_of(values)), "the optimizer has no array 2",
                       InvalidArgument);
  CHECK_THROWS_WITH_AS(
      ParameterStore(*t.d.backend, {t.layouts[1], t.layouts[1]}, {t.store.storage(1), t.store.storage(1)}),
      "two parameters are named 'one'", InvalidArgument);
}

TEST_CASE("the store reaches elements beyond 2^32") {
  // Address space alone: only the pages that are touched take memory.
  const Layout layout({{"huge", {5 * KiB, MiB}}}, "");
  const Index size = layout.size();
  const auto bytes = static_cast<std::size_t>(4 * size);
  void* mapping =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(mapping != MAP_FAILED);
  const View<std::int16_t> halves(static_cast<std::int16_t*>(mapping), 2 * size);
  const auto backend = make_test_backend();
  ParameterStore store(
      *backend, {layout},
      {{.weights = halves.first(size).as<std::byte>(), .remainders = halves.slice(size, size)}});
  const auto values = random_values(3, 1);
  store.write("huge", 4 * GiB + 1, view_of(values));
  std::vector<float> got(3);
  store.read("huge", 1, view_of(got));
  CHECK(got == std::vector<float>(3));
  store.read("huge", 4 * GiB + 1, view_of(got));
  CHECK(got == values);
  CHECK(halves[size + 4 * GiB + 1] == detail::lower_half(values[0]));
  munmap(mapping, bytes);
}

}  // namespace
}  // namespace megatrain::test
