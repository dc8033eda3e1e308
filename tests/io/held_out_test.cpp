// What is held out is not trained on, and the options that make a dataset use all of its data once.
#include <doctest/doctest.h>

#include <set>

#include "megatrain/io/data/data_lengths.hpp"
#include "megatrain/io/data/dataset.hpp"
#include "megatrain/io/data/pair_dataset.hpp"
#include "support/temp_dir.hpp"
#include "support/token_files.hpp"

namespace megatrain::test {
namespace {

/// The targets of an epoch, in the order of its evaluation batches.
std::vector<Index> epoch_targets(const Dataset& data) {
  std::vector<Index> targets;
  for (Index i = 0; i < data.evaluation_batches(); ++i) {
    for (const Token target : data.evaluation_batch(i).targets) {
      if (target != no_target) targets.push_back(target);
    }
  }
  return targets;
}

std::vector<Index> end_to_end(const std::vector<std::vector<Index>>& pieces) {
  std::vector<Index> all;
  for (const auto& piece : pieces) all.insert(all.end(), piece.begin(), piece.end());
  return all;
}

std::string stream_with_lengths(const std::vector<Index>& tokens, const std::string& lengths) {
  const std::string notes =
      R"({"warnings": ["\"document_lengths\": \"1"], "document_lengths": ")" + lengths + "\"}";
  const std::string header = "\x89MTTOK\r\n" + integers({2, 2}, 4) +
                             integers({9000, detail::count(tokens), 0, detail::count(notes)}, 8);
  return padded(header, 64) + integers(tokens, 2) + notes;
}

TEST_CASE("copies of a sample stay on one side of a split, across files and parts of a mix") {
  const TempDir dir;
  std::vector<Sample> samples;
  for (Index i = 0; i < 60; ++i) samples.push_back({{0, 1 + i % 20}, 1});
  const std::vector paths{dir.write("narrow", sample_file(samples, 100)),
                          dir.write("wide", sample_file(samples, 70000))};
  for (std::uint64_t seed = 0; seed < 5; ++seed) {
    DatasetOptions options{
        .seq_len = 4, .vocabulary = 100, .seed = seed, .mix = {{1, 1}, {1, 1}}, .held_out = 4};
    const std::vector<Index> trained = epoch_targets(Dataset(paths, options));
    options.takes_held_out = true;
    const std::vector<Index> held = epoch_targets(Dataset(paths, options));
    CHECK(std::set(held.begin(), held.end()).size() == 4);
    CHECK(std::set(trained.begin(), trained.end()).size() == 16);
    CHECK(std::vector{held.size(), trained.size()} == std::vector<std::size_t>{24, 96});
    options.splits_by_position = true;
    CHECK(Dataset(paths, options).summary().samples == 4);
  }
}

TEST_CASE("the documents at the held-out end of a stream are left out wherever else they stand") {
  const TempDir dir;
  const auto first = counting(6, 10);
  const auto second = counting(6, 20);
  const auto third = counting(4, 30);
  const std::vector paths{
      dir.write("a", stream_with_lengths(end_to_end({first, third, second, second, third}), "6 4 6 6 4"))};
  DatasetOptions options{.seq_len = 3, .vocabulary = 100, .held_out = 2, .keeps_tail = true};
  const Dataset trained(paths, options);
  CHECK(epoch_targets(trained) == end_to_end({counting(5, 11), counting(4, 20), counting(4, 20)}));
  CHECK(trained.summary().excluded_tokens == 6);
  options.takes_held_out = true;
  CHECK(epoch_targets(Dataset(paths, options)) == end_to_end({{24, 25}, third}));
  CHECK(measure_lengths(paths).longest_document == 6);
  for (const char* lengths : {"6 4", "6 0 20", "27", "6 x"}) {
    CHECK_THROWS_WITH(measure_lengths({dir.write("b", stream_with_lengths(counting(26), lengths))}),
                      doctest::Contains("is damaged"));
  }
}

TEST_CASE("an excluded document is found at any offset of a longer text, whatever its ends") {
  const TempDir dir;
  const auto book = dir.write("book.bin", integers(counting(1000), 2));
  for (const Index offset : {0, 1, 63, 64, 333, 700}) {
    std::vector<Index> excerpt = counting(300, offset);
    excerpt.front() = excerpt.back() = 2000;  // A BOS and an EOS.
    const auto kept = [&] {
      const auto held_out = dir.write("excerpt", llmc_file(excerpt, 4));
      return epoch_targets(
          Dataset({book}, {.seq_len = 7, .vocabulary = 2001, .exclude = {held_out}, .keeps_tail = true}));
    };
    const std::vector<Index> rest = end_to_end({counting(offset), counting(700 - offset, offset + 300)});
    CHECK(kept() == std::vector(rest.begin() + 1, rest.end()));
    excerpt[40] = 2000;
    CHECK(kept() == counting(999, 1));
  }
}

TEST_CASE("whole epochs see each target once, with the tail of a stream in a padded row") {
  const TempDir dir;
  const Dataset data(
      {dir.write("a.bin", integers(counting(15), 2))},
      {.seq_len = 3, .batch_size = 2, .vocabulary = 15, .keeps_tail = true, .whole_epochs = true});
  CHECK(std::vector{data.summary().rows, data.summary().padding, data.summary().unused_tokens} ==
        std::vector<Index>{5, 1, 0});
  REQUIRE(data.steps_for_epochs(3) == 9);
  for (Index epoch = 0; epoch < 3; ++epoch) {
    std::vector<Index> targets;
    for (Index step = 1; step <= 3; ++step) {
      const Batch batch = data.batch(3 * epoch + step);
      CHECK(batch.real_tokens() == batch.supervised_tokens());
      targets.insert(targets.end(), batch.targets.begin(), batch.targets.end());
    }
    std::ranges::sort(targets);
    CHECK(targets == end_to_end({{no_target}, counting(14, 1)}));
  }
}

TEST_CASE("the fingerprint changes with any token of large data, and with a mask that only moves") {
  const TempDir dir;
  const DatasetOptions options{.seq_len = 4, .vocabulary = 256};
  const auto large = dir.write("large", "");
  std::filesystem::resize_file(large, 33 * MiB);
  const Dataset before({large}, options);
  const std::uint64_t whole = before.fingerprint();
  write_at(large, 32 * (Index{1} << 17) + 5, "x");  // In a block that opening passes over.
  const Dataset after({large}, options);
  CHECK(after.sampled_fingerprint() == before.sampled_fingerprint());
  CHECK(after.fingerprint() != whole);

  std::string samples = sample_file({{{1, 2, 3, 4}, 2}, {{1, 2, 5, 6}, 2}}, 9);
  const auto original = dir.write("original", samples);
  samples[64 + 16] ^= 0b1010;  // The first sample's targets become its second and third token.
  const auto moved = dir.write("moved", samples);
  CHECK(Dataset({moved}, options).sampled_fingerprint() ==
        Dataset({original}, options).sampled_fingerprint());
  CHECK(Dataset({moved}, options).fingerprint() != Dataset({original}, options).fingerprint());
  CHECK(PairDataset({moved}, options).fingerprint() != PairDataset({original}, options).fingerprint());

  const Dataset small({dir.write("small", "some text")}, options);
  CHECK(small.fingerprint() == small.sampled_fingerprint());
}

}  // namespace
}  // namespace megatrain::test
