#include "megatrain/io/data/dataset.hpp"

#include <doctest/doctest.h>

#include <set>

#include "support/temp_dir.hpp"
#include "support/token_files.hpp"

namespace megatrain::test {
namespace {

using doctest::Contains;
using Tokens = std::vector<Token>;

/// The first token of each row of some steps. In a counting stream, it tells the window.
Tokens row_starts(const Dataset& data, Index first_step, Index last_step) {
  Tokens starts;
  for (Index step = first_step; step <= last_step; ++step) {
    const Batch batch = data.batch(step);
    for (Index row = 0; row < batch.sequences; ++row) starts.push_back(batch.tokens[row * batch.length]);
  }
  return starts;
}

}  // namespace

TEST_CASE("without shuffling, steps take windows in order and wrap round") {
  const TempDir dir;
  const Dataset data({dir.write("a.bin", integers(counting(12), 2))},
                     {.seq_len = 3, .batch_size = 2, .vocabulary = 12, .shuffle = false});
  CHECK(data.summary().windows == 3);
  CHECK(data.summary().unused_tokens == 2);
  CHECK(data.steps_per_epoch() == 2);
  CHECK(data.steps_for_epochs(2) == 3);

  const Batch second = data.batch(2);
  CHECK(second.tokens == Tokens{6, 7, 8, 0, 1, 2});
  CHECK(second.targets == Tokens{7, 8, 9, 1, 2, 3});
  CHECK(second.positions.empty());
  CHECK(second.real_tokens() == 6);
  CHECK(row_starts(data, 1, 4) == Tokens{0, 3, 6, 0, 3, 6, 0, 3});
}

TEST_CASE("a file that is rewritten in place is named, and one that is replaced is still read") {
  const TempDir dir;
  const auto open = [&](const std::string& bytes) {
    const auto path = dir.write("a.bin", bytes);
    std::filesystem::last_write_time(path, {});  // The clock that stamps files may not tick within this test.
    return Dataset({path}, {.seq_len = 3, .batch_size = 2, .vocabulary = 9000});
  };
  for (const std::string& bytes : {integers(counting(9000), 2), sample_file({{counting(9000), 1}}, 9000)}) {
    for (const std::string& later : {std::string(), bytes.substr(0, 100), std::string(bytes.size(), '\1')}) {
      const Dataset data = open(bytes);
      dir.write("a.bin", later);
      CHECK_THROWS_WITH_AS((void)data.batch(1), Contains("a.bin was changed while it was in use"),
                           FileChanged);
      CHECK_THROWS_AS((void)data.evaluation_batch(0), FileChanged);
    }
    const Dataset data = open(bytes);
    const Batch before = data.batch(1);
    std::filesystem::rename(dir.write("new", "x"), dir / "a.bin");
    CHECK(data.batch(1).tokens == before.tokens);
  }
}

TEST_CASE("several streams count as one") {
  const TempDir dir;
  const Dataset data({dir.write("a", llmc_file({1, 2}, 4)), dir.write("b", "\3"),
                      dir.write("c.bin", integers({4, 5, 6, 7}, 2))},
                     {.seq_len = 3, .batch_size = 2, .vocabulary = 8, .shuffle = false});
  CHECK(data.batch(1).tokens == Tokens{1, 2, 3, 4, 5, 6});
  CHECK(data.batch(1).targets == Tokens{2, 3, 4, 5, 6, 7});
  CHECK(data.summary().unused_tokens == 0);
}

TEST_CASE("each epoch is another shuffle of all windows, fixed by the seed") {
  const TempDir dir;
  const auto path = dir.write("a.bin", integers(counting(201), 2));
  const auto open = [&](std::uint64_t seed, Index batch_size) {
    return Dataset({path}, {.seq_len = 2, .batch_size = batch_size, .vocabulary = 201, .seed = seed});
  };
  const Dataset data = open(1, 10);
  const Tokens first = row_starts(data, 1, 10);
  const Tokens second = row_starts(data, 11, 20);
  CHECK(std::set(first.begin(), first.end()).size() == 100);
  CHECK(std::ranges::is_permutation(first, second));
  CHECK(!std::ranges::is_sorted(first));
  CHECK(first != second);
  CHECK(first != row_starts(open(2, 10), 1, 10));
  // A resume starts inside a later epoch, with no step before it.
  CHECK(row_starts(open(1, 10), 14, 20) == Tokens(second.begin() + 30, second.end()));
  CHECK(row_starts(open(1, 25), 5, 8) == second);
}

TEST_CASE("the shuffle is a permutation at any size, and favours no place") {
  for (const Index size : {1, 2, 3, 16, 17, 255, 1025}) {
    std::vector<Index> places;
    for (Index i = 0; i < size; ++i) places.push_back(detail::permute(i, size, Random(7)));
    std::ranges::sort(places);
    CHECK(places == counting(size));
  }
  std::vector<Index> hits(5);
  for (std::uint64_t seed = 0; seed < 10000; ++seed) ++hits[detail::permute(0, 5, Random(seed))];
  for (const Index count : hits) CHECK(std::abs(count - 2000) < 160);  // Four standard deviations.
}

TEST_CASE("evaluation covers each window once, and ends with a smaller batch") {
  const TempDir dir;
  const Dataset data({dir.write("a.bin", integers(counting(11), 2))},
                     {.seq_len = 2, .batch_size = 3, .vocabulary = 11, .seed = 5});
  REQUIRE(data.evaluation_batches() == 2);
  CHECK(data.evaluation_batch(0).targets == Tokens{1, 2, 3, 4, 5, 6});
  CHECK(data.evaluation_batch(1).targets == Tokens{7, 8, 9, 10});
  CHECK(data.evaluation_batch(1).sequences == 2);
  CHECK_THROWS_AS((void)data.evaluation_batch(2), InvalidArgument);
}

TEST_CASE("the fingerprint follows the content and not the name") {
  const TempDir dir;
  const auto fingerprint = [&](const char* name, const std::string& bytes) {
    return Dataset({dir.write(name, bytes)}, {.seq_len = 4, .vocabulary = 256}).fingerprint();
  };
  CHECK(fingerprint("a", "some text") == fingerprint("b", "some text"));
  CHECK(fingerprint("a", "some text") != fingerprint("b", "some test"));
  CHECK(fingerprint("a", sample_file({{{1, 2, 3}, 1}}, 9)) !=
        fingerprint("b", sample_file({{{1, 2, 3}, 2}}, 9)));
}

TEST_CASE("the fingerprint of a large dataset covers each of its files") {
  const TempDir dir;
  const auto large = dir.write("large.bin", "");
  std::filesystem::resize_file(large, 256 * MiB);
  const auto fingerprint = [&](const char* middle) {
    return Dataset({large, dir.write("middle", middle), large}, {.seq_len = 4, .vocabulary = 256})
        .fingerprint();
  };
  CHECK(fingerprint("some text") != fingerprint("some test"));
}

TEST_CASE("a dataset refuses what it cannot train on") {
  const TempDir dir;
  const auto text = dir.write("short.txt", "abcd");
  CHECK_THROWS_WITH(Dataset({text}, {.seq_len = 4, .vocabulary = 256}),
                    Contains("short.txt: 4 tokens are too few"));
  CHECK_THROWS_WITH(Dataset({text}, {.seq_len = 2, .vocabulary = 100}),
                    Contains("short.txt: token 100 at position 3"));
  CHECK_THROWS_WITH(Dataset({text}, {.seq_len = 0, .vocabulary = 256}), Contains("seq_len"));
  CHECK_THROWS_WITH(Dataset({text}, {.seq_len = 2}), Contains("vocabulary"));
  CHECK_THROWS_WITH(Dataset({}, {.vocabulary = 256}), Contains("no data files"));
  CHECK_THROWS_WITH((void)Dataset({text}, {.seq_len = 2, .vocabulary = 256}).batch(0),
                    Contains("count from 1"));
}

TEST_CASE("a stream of more than 2^32 tokens is windowed, shuffled and checked") {
  const TempDir dir;
  constexpr Index far = Index{1} << 32;
  const auto path = dir.write("big.bin", "");
  write_at(path, 2 * far, integers({1, 2, 3, 4}, 2));
  write_at(path, 2 * (far + (1 << 20)), integers({5}, 2));

  const Dataset data({path}, {.seq_len = 1, .batch_size = 2, .vocabulary = 6, .shuffle = false});
  CHECK(data.summary().windows == far + (1 << 20));
  CHECK(data.batch(far / 2 + 1).targets == Tokens{2, 3});

  // Opening looks at the file's ends, and leaves most of the middle to the batches.
  write_at(path, 2 * far, integers({6}, 2));
  CHECK_THROWS_WITH((void)data.batch(far / 2 + 1), Contains("big.bin: token 6 at position 4294967296"));
  CHECK_THROWS_WITH(Dataset({path}, {.seq_len = 1, .vocabulary = 5}),
                    Contains("token 5 at position 4296015872"));

  Index beyond = 0;
  for (Index i = 0; i < 1000; ++i) beyond += detail::permute(i, 2 * far, Random(0)) >= far ? 1 : 0;
  CHECK(std::abs(beyond - 500) < 64);
}

}  // namespace megatrain::test
