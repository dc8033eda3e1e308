#include <algorithm>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "megatrain/core/backend.hpp"
#include "support/backend.hpp"
#include "support/device.hpp"

namespace megatrain::test {
namespace {

struct AddIndex {
  DeviceView<Index> values;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const { values[i] += i; }
};

/// Row r holds the numbers -r - 1 to -r - cols. The team's last member reports.
struct SumAndMax {
  Matrix<float> results;
  Index cols;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index row) const {
    float sum = 0;
    float largest = -1e9F;
    for (Index col = team.rank(); col < cols; col += team.size()) {
      const auto value = static_cast<float>(-row - 1 - col);
      sum += value;
      largest = detail::greater(largest, value);
    }
    sum = team.sum(sum);
    largest = team.max(largest);
    if (team.rank() != team.size() - 1) return;
    results(row, 0) = sum;
    results(row, 1) = largest;
  }
};

TEST_CASE("for_each runs each index once") {
  Device d;
  for (const Index n : {0, 1, 255, 100003}) {
    std::vector<Index> expected(static_cast<std::size_t>(n + 1));
    const auto values = d.vector(expected);
    d.stream.for_each(n, AddIndex{values});
    std::iota(expected.begin(), expected.end() - 1, 0);
    CHECK(d.download(values) == expected);
  }
}

TEST_CASE("a team's sum and maximum reach all its members") {
  Device d;
  for (const Index cols : {1, 31, 257, 5003}) {
    CAPTURE(cols);
    const auto results = d.unset(37, 2);
    d.stream.for_each_row(37, cols, SumAndMax{results, cols});
    std::vector<float> expected;
    for (Index row = 0; row < 37; ++row) {
      const Index sum = -row * cols - cols * (cols + 1) / 2;
      expected.insert(expected.end(), {static_cast<float>(sum), static_cast<float>(-row - 1)});
    }
    CHECK(d.download(results) == expected);
  }
}

TEST_CASE("sort is stable") {
  Device d;
  for (const Index n : {1, 33, 20011}) {
    auto keys = random_tokens(n, 300, 1);
    keys[0] = 200000;
    std::vector<std::pair<Token, Token>> expected;
    for (Token i = 0; i < n; ++i) expected.emplace_back(view_of(keys)[i], i);
    std::sort(expected.begin(), expected.end());
    const auto sorted = d.vector(keys);
    const auto order = d.vector(keys);
    d.stream.sort(d.vector(keys), sorted, order);
    const auto got_keys = d.download(sorted);
    const auto got_order = d.download(order);
    std::vector<std::pair<Token, Token>> got;
    for (Index i = 0; i < n; ++i) got.emplace_back(view_of(got_keys)[i], view_of(got_order)[i]);
    CHECK(got == expected);
  }
}

TEST_CASE("events order the work of two streams") {
  Device d;
  constexpr Index n = 50000;
  const auto values = d.vector(std::vector<Index>(n));
  auto other = d.backend->make_stream(StreamKind::transfer);
  auto start = d.backend->make_event();
  auto turn = d.backend->make_event();
  other.wait(turn);  // Never recorded, so there is nothing to wait for.
  d.stream.record(start);
  for (int i = 0; i < 20; ++i) {
    d.stream.for_each(n, AddIndex{values});
    d.stream.record(turn);
    other.wait(turn);
    other.for_each(n, AddIndex{values});
    other.record(turn);
    d.stream.wait(turn);
  }
  turn.synchronize();
  CHECK(turn.reached());
  CHECK(turn.seconds_since(start) > 0);
  std::vector<Index> expected(n);
  for (Index i = 0; i < n; ++i) view_of(expected)[i] = 40 * i;
  CHECK(d.download(values) == expected);
}

TEST_CASE("copy and zero touch their views alone, and a copy needs equal sizes") {
  Device d;
  const auto values = d.vector<Token>({1, 2, 3, 4, 5});
  copy(d.stream, values.first(1), values.slice(4, 1));
  zero(d.stream, values.slice(2, 2));
  CHECK(d.download(values) == std::vector<Token>{5, 2, 0, 0, 5});
  CHECK_THROWS_WITH_AS(copy(d.stream, values.first(2), values), "copy: 5 elements do not fit a view of 2",
                       InvalidArgument);
}

}  // namespace
}  // namespace megatrain::test
