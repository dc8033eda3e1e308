// Collectives run in the order of their calls, so that order decides what overlaps with computing.
#include <string>
#include <vector>

#include "engine/plain_loop.hpp"
#include "support/thread_ranks.hpp"

namespace megatrain::test {
namespace {

/// The collectives of a backward pass on two ranks, in the letters of `ThreadRanks::calls`. A bar stands
/// where a tile or a later segment computes.
std::string backward_collectives(const std::vector<Layout>& layouts, int segments) {
  const auto orders = on_ranks(2, [&](ThreadRanks& ranks) {
    const auto backend = make_test_backend();
    TestPasses<float> passes(*backend, layouts, {AdamW{}}, {.threads = 1}, ranks);
    passes.begin_step(0.1);
    passes.backward(0, detail::count(layouts), [&](const BoundTile<float>& tile) {
      ranks.calls += '|';
      for (int segment = 1; segment < segments; ++segment) {
        static_cast<void>(tile.weights.segment(segment));
        ranks.calls += '|';
      }
    });
    passes.end_step();
    return ranks.calls;
  });
  CHECK(orders[0] == orders[1]);
  return orders[0];
}

TEST_CASE("a tile's gather comes before the sums that wait for the tile above it") {
  const std::vector<Layout> layouts{Layout({{"a", {40, 300}}}), Layout({{"b", {40, 300}}}),
                                    Layout({{"c", {40, 300}}})};
  CHECK(backward_collectives(layouts, 1) == "g|gs|grs|rsr");
}

TEST_CASE("a segment's sums come before the gather that waits for its slot") {
  std::vector<Param> params;
  for (int segment = 0; segment < 7; ++segment)
    params.push_back({.name = std::to_string(segment), .shape = {40, 300}, .group = {.segment = segment}});
  CHECK(backward_collectives({Layout(params)}, 7) == "ggggg||sg|rsg|rs|rs|rs|rsrsr");
}

}  // namespace
}  // namespace megatrain::test
