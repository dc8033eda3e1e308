// The messages between the command's ranks, whose format follows from the types of the values.
#include "training/team/broadcast.hpp"

#include <doctest/doctest.h>

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/core/batch.hpp"
#include "support/thread_ranks.hpp"

namespace megatrain::test {
namespace {

/// It has every kind of member that a message can hold.
struct NestedMessage {
  struct Inner {
    ColumnType type = ColumnType::fp32;
    bool flag = false;
    bool operator==(const Inner&) const = default;
  };

  double number = 0;
  std::string text{};
  std::optional<std::vector<std::pair<Index, Index>>> couples{};
  std::map<std::string, std::vector<Inner>> named{};
  bool operator==(const NestedMessage&) const = default;
};

TEST_CASE("a broadcast gives all ranks every member of rank 0's batch") {
  const std::vector column_bytes{std::byte{1}, std::byte{0}, std::byte{255}, std::byte{7}};
  const std::vector<Batch> batches = on_ranks(3, [&](Ranks& ranks) {
    Batch batch{.tokens = {9, 9, 9}, .positions = {0}};  // Nothing of this may be left on a follower.
    batch.columns["stale"] = {};
    if (ranks.rank() == 0) {
      batch = {.sequences = 1, .length = 2, .tokens = {4, 5}, .targets = {5, no_target}, .padding = 1};
      batch.weights = {0.25F, -2};
      batch.columns["teacher"] = {.type = ColumnType::bf16, .width = 1, .bytes = column_bytes};
    }
    command::broadcast(ranks, batch);
    return batch;
  });
  for (const Batch& batch : batches) {
    CHECK(std::vector{batch.sequences, batch.length, batch.padding} == std::vector<Index>{1, 2, 1});
    CHECK(batch.tokens == std::vector<Token>{4, 5});
    CHECK(batch.targets == std::vector<Token>{5, no_target});
    CHECK(batch.positions.empty());
    CHECK(batch.weights == std::vector{0.25F, -2.0F});
    REQUIRE(batch.columns.size() == 1);
    CHECK(batch.columns.at("teacher").type == ColumnType::bf16);
    CHECK(batch.columns.at("teacher").bytes == column_bytes);
  }
}

TEST_CASE("a gather gives all ranks the nested values of all, in order") {
  const std::vector<NestedMessage> messages{
      {.number = 0.1,
       .text = std::string("a\0b", 3),
       .couples = std::vector<std::pair<Index, Index>>{{1, 2}, {Index{1} << 40, -1}},
       .named = {{"", {}}, {"two", {{.type = ColumnType::int32, .flag = true}, {}}}}},
      {},
      {.couples = std::vector<std::pair<Index, Index>>{}}};
  const auto gathered =
      on_ranks(3, [&](Ranks& ranks) { return command::all_gather(ranks, view_of(messages)[ranks.rank()]); });
  for (const std::vector<NestedMessage>& of_rank : gathered) CHECK(of_rank == messages);
}

TEST_CASE("a message between ranks that ends early is refused") {
  command::MessageWriter writer;
  writer.write(std::vector<double>{1, 2});
  const std::string cut = writer.bytes().substr(0, writer.bytes().size() - 1);
  CHECK_THROWS_WITH(command::MessageReader(cut).next<std::vector<double>>(), doctest::Contains("ends early"));
}

}  // namespace
}  // namespace megatrain::test
