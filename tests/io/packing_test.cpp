#include <doctest/doctest.h>

#include <cmath>
#include <map>
#include <set>

#include "megatrain/io/data/dataset.hpp"
#include "support/temp_dir.hpp"
#include "support/token_files.hpp"

namespace megatrain::test {
namespace {

using doctest::Contains;
using Tokens = std::vector<Token>;
/// The inputs and the targets of one sample.
using Piece = std::pair<Tokens, Tokens>;

/// Cuts a batch where its positions restart, as attention does. Padding, which starts with token 0, is left
/// out.
std::vector<Piece> unpack(const Batch& batch) {
  std::vector<Piece> pieces;
  for (Index i = 0; i < batch.sequences * batch.length; ++i) {
    if (batch.positions[i] == 0) pieces.emplace_back();
    REQUIRE((batch.positions[i] == 0 ||
             (i % batch.length > 0 && batch.positions[i] == batch.positions[i - 1] + 1)));
    pieces.back().first.push_back(batch.tokens[i]);
    pieces.back().second.push_back(batch.targets[i]);
  }
  Index padding = 0;
  for (const auto& [tokens, targets] : pieces) {
    if (tokens[0] != 0) continue;
    padding += detail::count(tokens);
    CHECK(targets == Tokens(tokens.size(), no_target));
  }
  CHECK(padding == batch.padding);
  std::erase_if(pieces, [](const Piece& piece) { return piece.first[0] == 0; });
  return pieces;
}

Piece alone(const Sample& sample) {
  Piece piece;
  for (Index i = 1; i < detail::count(sample.tokens); ++i) {
    piece.first.push_back(static_cast<Token>(sample.tokens[i - 1]));
    piece.second.push_back(i < sample.prompt ? no_target : static_cast<Token>(sample.tokens[i]));
  }
  return piece;
}

}  // namespace

TEST_CASE("packed samples restart their positions, and no target crosses into the next") {
  const TempDir dir;
  const auto path = dir.write("a", sample_file({{{1, 2, 3, 4}, 2}, {{5, 6, 7}, 0}, {{8, 9, 10, 11}, 3}}, 12));
  const Batch batch =
      Dataset({path}, {.seq_len = 7, .batch_size = 2, .vocabulary = 12, .shuffle = false}).batch(1);
  CHECK(batch.tokens == Tokens{1, 2, 3, 5, 6, 0, 0, 8, 9, 10, 0, 0, 0, 0});
  CHECK(batch.targets == Tokens{-1, 3, 4, 6, 7, -1, -1, -1, -1, 11, -1, -1, -1, -1});
  CHECK(batch.positions == Tokens{0, 1, 2, 0, 1, 0, 1, 0, 1, 2, 0, 1, 2, 3});
  CHECK(batch.padding == 6);
}

TEST_CASE("every epoch, and evaluation, holds each sample once and just as it is alone") {
  const TempDir dir;
  std::vector<Sample> samples;
  std::multiset<Piece> expected;
  for (Index i = 0; i < 300; ++i) {
    const Index length = 2 + Random(1).below(i, 30);
    samples.push_back({counting(length, 1 + 300 * i), Random(2).below(i, length)});
    expected.insert(alone(samples.back()));
  }
  const std::vector paths{dir.write("a", sample_file({samples.begin(), samples.begin() + 100}, 65536)),
                          dir.write("b", sample_file({samples.begin() + 100, samples.end()}, 100000))};
  const DatasetOptions options{.seq_len = 48, .batch_size = 1, .vocabulary = 100000, .seed = 3};
  const Dataset data(paths, options);
  const Index steps = data.steps_per_epoch();

  std::vector<std::set<Tokens>> rows_of_pass;
  for (Index pass = 0; pass < 3; ++pass) {
    std::multiset<Piece> seen;
    Index targets = 0;
    Index padding = 0;
    rows_of_pass.emplace_back();
    for (Index i = 0; i < steps; ++i) {
      const Batch batch = pass < 2 ? data.batch(pass * steps + i + 1) : data.evaluation_batch(i);
      for (const Piece& piece : unpack(batch)) seen.insert(piece);
      rows_of_pass.back().insert(batch.tokens);
      targets += batch.supervised_tokens();
      padding += batch.padding;
    }
    CHECK(seen == expected);
    CHECK(targets == data.summary().targets);
    CHECK(padding == data.summary().padding);
  }
  CHECK(rows_of_pass[0] != rows_of_pass[1]);
  CHECK(Dataset(paths, options).batch(steps + 5).tokens == data.batch(steps + 5).tokens);
}

TEST_CASE("long samples are truncated, those left with no target are dropped, and both are counted") {
  const TempDir dir;
  const auto path = dir.write(
      "chats",
      sample_file({{counting(5, 1), 4}, {counting(9, 1), 4}, {counting(9, 1), 5}, {{7}, 0}, {{7, 8}, 2}},
                  10));
  const Dataset data({path}, {.seq_len = 4, .batch_size = 2, .vocabulary = 10});
  CHECK(data.summary().samples == 2);
  CHECK(data.summary().truncated == 1);
  CHECK(data.summary().dropped == 3);
  CHECK(data.batch(1).targets == Tokens{-1, -1, -1, 5, -1, -1, -1, 5});
  CHECK_THROWS_WITH_AS(Dataset({path}, {.seq_len = 3, .vocabulary = 10}),
                       Contains("chats: none of the 5 samples has a target"), InvalidArgument);
}

TEST_CASE("streams and samples train together") {
  const TempDir dir;
  const Dataset data({dir.write("a", sample_file({{{7, 8, 9}, 2}}, 10)), dir.write("b", "\1\2\3\4")},
                     {.seq_len = 3, .batch_size = 2, .vocabulary = 10, .shuffle = false});
  CHECK(data.batch(1).targets == Tokens{2, 3, 4, -1, 9, -1});
  CHECK(data.batch(1).positions == Tokens{0, 1, 2, 0, 1, 0});
}

TEST_CASE("mixed lengths pack with under 1% of padding") {
  constexpr Index capacity = 2048;
  // Log-normal lengths: short instructions, chats, long chats, and answers of one style.
  for (const auto& shape : std::map<float, float>{{100, 0.7F}, {300, 0.8F}, {900, 0.8F}, {400, 0.25F}}) {
    CAPTURE(shape.first);
    std::vector<Index> lengths;
    for (Index i = 0; i < 5000; ++i) {
      const float length = shape.first * std::exp(shape.second * Random(4).normal_pair(i).first);
      lengths.push_back(std::clamp<Index>(std::lround(length), 8, capacity));
    }
    std::ranges::sort(lengths);
    detail::Packing packing = detail::pack_tightly(lengths, capacity);

    Index total = 0;
    for (Index row = 0; row < packing.rows(); ++row) {
      Index used = 0;
      for (Index i = packing.starts[row]; i < packing.starts[row + 1]; ++i) used += lengths[packing.items[i]];
      REQUIRE(used <= capacity);
      total += used;
    }
    CHECK(100 * total > 99 * packing.rows() * capacity);
    std::ranges::sort(packing.items);
    CHECK(packing.items == counting(5000));
  }
}

}  // namespace megatrain::test
