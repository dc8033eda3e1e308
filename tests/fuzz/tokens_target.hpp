// A data file, under a name that makes it tokens and under one that makes it text.
#pragma once

#include "fuzz/target.hpp"
#include "megatrain/io/data/dataset.hpp"
#include "support/token_files.hpp"

namespace megatrain::test::fuzz {

class TokensTarget {
 public:
  TempDir dir{fast_folder()};

  static std::vector<std::string> seeds() {
    const std::vector<Sample> samples{
        {counting(3), 1}, {counting(70), 66}, {{5}, 0}, {counting(9), 2}, {{1, 2}, 0}};
    // The first two are as megatrain-prepare writes them.
    const std::filesystem::path fixtures =
        std::filesystem::path(__FILE__).parent_path() / "../prepare/fixtures";
    return {read_file(fixtures / "samples.tokens"),
            read_file(fixtures / "samples-2.tokens"),
            sample_file(samples, 100),
            sample_file(samples, vocabulary),
            own_header(2, 100, 20, 0) + integers(counting(20), 2),
            llmc_file(counting(20), 2),
            llmc_file(counting(20, 65530), 4),
            integers(counting(600), 2)};
  }

  static std::vector<std::string> words() {
    std::vector<std::string> words;
    for (const Index value : {Index{0}, Index{1}, Index{-1}, Index{1} << 31, Index{1} << 56, Index{1} << 62})
      words.push_back(integers({value}, 8));
    return words;
  }

  void use(std::string_view input) {
    const std::filesystem::path path = dir.write("data.bin", input);
    if (data_format(path) == DataFormat::nanogpt && input.size() % 4 == 1) {
      check_batches({dir.write("data.txt", input)}, {.seq_len = 7, .batch_size = 64, .vocabulary = 200});
      return;
    }
    const TokenFile file(path);
    std::vector<Token> tokens(static_cast<std::size_t>(file.tokens()));
    file.read(0, view_of(tokens), vocabulary);
    Index supervised = 0;
    for (Index i = 0; i < file.tokens(); ++i) supervised += file.supervised(i) ? 1 : 0;
    promise(supervised == file.count_supervised(0, file.tokens()), "the mask is counted rightly");
    promise(input.ends_with(file.notes()), "the notes end the file");

    check_batches({path}, {.seq_len = 8, .batch_size = 32, .vocabulary = vocabulary});
    check_batches({path, path}, {.seq_len = 5, .batch_size = 64, .vocabulary = vocabulary, .shuffle = false});
  }

 private:
  static constexpr Index vocabulary = 70000;

  static void check_batches(const std::vector<std::filesystem::path>& paths, const DatasetOptions& options) {
    const Dataset data(paths, options);
    Index targets = 0;
    for (Index i = 0; i < data.evaluation_batches(); ++i)
      targets += checked(data.evaluation_batch(i), options).supervised_tokens();
    promise(targets > 0 && targets == data.summary().targets, "an evaluation sees each target once");
    checked(data.batch(data.steps_per_epoch()), options);
  }

  /// A trainer indexes its tables with these numbers.
  static Batch checked(Batch batch, const DatasetOptions& options) {
    for (std::size_t i = 0; i < batch.tokens.size(); ++i) {
      promise(batch.tokens[i] >= 0 && batch.tokens[i] < options.vocabulary && batch.targets[i] >= no_target &&
                  batch.targets[i] < options.vocabulary,
              "tokens lie in the vocabulary");
      if (batch.positions.empty() || batch.positions[i] == 0) continue;
      promise(static_cast<Index>(i) % batch.length > 0 && batch.positions[i] == batch.positions[i - 1] + 1,
              "positions count up from 0 within a row");
    }
    return batch;
  }
};

}  // namespace megatrain::test::fuzz
