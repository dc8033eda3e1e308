// Batches as a pure function of the files, the options and the step, so that a resume needs the step alone.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/core/batch.hpp"
#include "megatrain/core/error.hpp"
#include "megatrain/core/random.hpp"
#include "megatrain/io/data/permutation.hpp"
#include "megatrain/io/data/row_sources.hpp"
#include "megatrain/io/data/token_file.hpp"

namespace megatrain {

struct DatasetOptions {
  Index seq_len = 1024;
  /// Rows in a step.
  Index batch_size = 8;
  /// The model's. A token that is not below it is refused.
  Index vocabulary = 0;
  /// Without it, windows and samples come in the order of the files, and rows of samples hold more padding.
  bool shuffle = true;
  std::uint64_t seed = 0;
};

/// What one epoch holds. All epochs hold the same.
struct DatasetSummary {
  Index rows = 0;           ///< Windows and packed rows together.
  Index windows = 0;        ///< Rows cut from streams.
  Index unused_tokens = 0;  ///< The end of the streams, too short for another window.
  Index samples = 0;        ///< Samples kept, the truncated ones included.
  Index truncated = 0;      ///< Samples that lose their end to `seq_len` and keep a target.
  Index dropped = 0;        ///< Samples with no target within `seq_len`.
  Index tokens = 0;         ///< Input tokens, without padding.
  Index targets = 0;
  Index padding = 0;
};

/// Rows of `seq_len` tokens from token files. The streams among them count as one, in the order given, and
/// window i is its tokens i * seq_len to (i + 1) * seq_len, both included. Samples are packed whole into
/// further rows. Any number of threads may ask for batches at once.
///
/// Opening checks 2^25 tokens against the vocabulary: all of a small dataset, and blocks spread over a large
/// one, with both ends of each of its files. The rest are checked as batches read them. A batch throws
/// `FileChanged` if a file that it reads has been rewritten.
class Dataset {
 public:
  Dataset(const std::vector<std::filesystem::path>& paths, const DatasetOptions& options)
      : options_(options) {
    detail::require(!paths.empty(), "Dataset: no data files were given");
    for (const auto& [name, value] :
         {std::pair{"seq_len", options.seq_len}, std::pair{"batch_size", options.batch_size},
          std::pair{"vocabulary", options.vocabulary}}) {
      detail::require(value > 0 && value <= std::numeric_limits<Token>::max(), "Dataset: ", name,
                      " must be from 1 to 2^31 - 1, not ", value);
    }
    detail::JoinedFiles sample_files;
    for (const auto& path : paths) {
      TokenFile file(path);
      (file.samples() > 0 ? sample_files : stream_).append(std::move(file));
    }
    samples_ = detail::PackedSamples(std::move(sample_files), options.seq_len, !options.shuffle);
    fingerprint_ = scan(samples_.files(), scan(stream_, samples_.digest())).bits(0);
    summarise();
    if (summary_.rows == 0) refuse_empty(paths);
  }

  [[nodiscard]] const DatasetOptions& options() const { return options_; }
  [[nodiscard]] const DatasetSummary& summary() const { return summary_; }

  /// A hash of the data that is independent of paths and file times, for noticing a change on resume. It
  /// covers the token count, the samples' boundaries and target counts, and the tokens that opening checks.
  [[nodiscard]] std::uint64_t fingerprint() const { return fingerprint_; }

  /// The fewest steps that see every row `epochs` times.
  [[nodiscard]] Index steps_for_epochs(Index epochs) const {
    detail::require(epochs >= 0 && epochs <= most_rows / summary_.rows, "Dataset: cannot run ", epochs,
                    " epochs");
    return detail::ceil_div(epochs * summary_.rows, options_.batch_size);
  }
  [[nodiscard]] Index steps_per_epoch() const { return steps_for_epochs(1); }

  /// The batch of a step, counted from 1. It is always full: where an epoch ends, the next one fills it.
  [[nodiscard]] Batch batch(Index step) const {
    detail::require(step >= 1 && step <= most_rows / options_.batch_size, "Dataset: there is no step ", step,
                    "; steps count from 1");
    Batch result = blank(options_.batch_size);
    detail::FilesInUse used;
    for (Index slot = 0; slot < result.sequences; ++slot) {
      const Index drawn = (step - 1) * options_.batch_size + slot;
      const Index row = drawn % summary_.rows;
      if (options_.shuffle) {
        const Random epoch = Random(options_.seed).fork("data").fork(drawn / summary_.rows);
        fill(detail::permute(row, summary_.rows, epoch.fork("rows")), epoch.fork("samples"), result, slot,
             used);
      } else {
        fill(row, std::nullopt, result, slot, used);
      }
    }
    used.finish();
    return result;
  }

  [[nodiscard]] Index evaluation_batches() const { return steps_per_epoch(); }

  /// Batches 0 to `evaluation_batches()` - 1 hold every window and sample once, whatever the seed. The last
  /// one may have fewer rows.
  [[nodiscard]] Batch evaluation_batch(Index index) const {
    detail::require(index >= 0 && index < evaluation_batches(), "Dataset: there is no evaluation batch ",
                    index, " among ", evaluation_batches());
    const Index first = index * options_.batch_size;
    Batch result = blank(std::min(options_.batch_size, summary_.rows - first));
    detail::FilesInUse used;
    for (Index slot = 0; slot < result.sequences; ++slot)
      fill(first + slot, std::nullopt, result, slot, used);
    used.finish();
    return result;
  }

 private:
  static constexpr Index most_rows = Index{1} << 62;

  /// Checks blocks of tokens, the first and the last among them, and adds them to `digest`.
  [[nodiscard]] Random scan(const detail::JoinedFiles& files, Random digest) const {
    constexpr Index block = Index{1} << 17;
    constexpr Index most_blocks = 256;
    const Index blocks = detail::ceil_div(files.tokens(), block);
    const Index visits = std::min(blocks, most_blocks);
    std::vector<Token> tokens;
    detail::FilesInUse used;
    const auto add = [&](Index first, Index size) {
      tokens.resize(size);
      files.read(first, view_of(tokens), options_.vocabulary, used);
      std::uint64_t hash = 0;  // FNV's step, on whole tokens.
      for (const Token token : tokens) hash = (hash ^ static_cast<std::uint64_t>(token)) * 0x100000001B3ULL;
      digest = digest.fork(static_cast<Index>(hash));
    };
    for (Index visit = 0; visit < visits; ++visit) {
      const Index first = visit * (blocks - 1) / std::max<Index>(visits - 1, 1) * block;
      add(first, std::min(block, files.tokens() - first));
    }
    // Shards of a corpus have one size, so no file may lie unseen between two blocks.
    Index end = 0;
    for (const TokenFile& file : files.files()) {
      const Index size = std::min<Index>(file.tokens(), 1024);
      const Index begin = std::exchange(end, end + file.tokens());
      if (visits == blocks) continue;
      add(begin, size);
      add(end - size, size);
    }
    return digest.fork(files.tokens());
  }

  void summarise() {
    const Index windows = std::max<Index>(stream_.tokens() - 1, 0) / options_.seq_len;
    const Index streamed = windows * options_.seq_len;
    summary_ = {.rows = windows + samples_.rows(),
                .windows = windows,
                .unused_tokens = stream_.tokens() - (windows > 0 ? streamed + 1 : 0),
                .samples = samples_.kept(),
                .truncated = samples_.truncated(),
                .dropped = samples_.dropped(),
                .tokens = streamed + samples_.inputs(),
                .targets = streamed + samples_.targets(),
                .padding = samples_.rows() * options_.seq_len - samples_.inputs()};
  }

  [[noreturn]] void refuse_empty(const std::vector<std::filesystem::path>& paths) const {
    std::string name = paths.front().string();
    if (paths.size() > 1) name += detail::concat(" and ", paths.size() - 1, " more");
    detail::require(summary_.dropped == 0, name, ": none of the ", summary_.dropped,
                    " samples has a target within a sequence length of ", options_.seq_len,
                    "; raise the sequence length");
    throw InvalidArgument(detail::concat(name, ": ", stream_.tokens(),
                                         " tokens are too few for one window, which takes ",
                                         options_.seq_len + 1, "; add data or lower the sequence length"));
  }

  [[nodiscard]] Batch blank(Index sequences) const {
    const auto size = static_cast<std::size_t>(sequences * options_.seq_len);
    return {.sequences = sequences,
            .length = options_.seq_len,
            .tokens = std::vector<Token>(size),
            .targets = std::vector<Token>(size),
            .positions = std::vector<Token>(samples_.rows() > 0 ? size : 0)};
  }

  void fill(Index row, std::optional<Random> deal, Batch& into, Index slot, detail::FilesInUse& used) const {
    const Index at = slot * into.length;
    if (row < summary_.windows) {
      detail::copy_span(stream_, row * into.length, into.length, options_.vocabulary, into, at, used);
    } else {
      samples_.fill(row - summary_.windows, deal, options_.vocabulary, into, at, used);
    }
  }

  DatasetOptions options_;
  detail::JoinedFiles stream_;
  detail::PackedSamples samples_;
  DatasetSummary summary_;
  std::uint64_t fingerprint_ = 0;
};

}  // namespace megatrain
