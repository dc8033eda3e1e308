// Batches as a pure function of the files, the options and the step, so that a resume needs the step alone.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/io/data/data_digest.hpp"
#include "megatrain/io/data/held_out.hpp"
#include "megatrain/io/data/row_sources.hpp"
#include "megatrain/io/data/selection.hpp"

namespace megatrain {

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
    const std::vector<detail::Paths> parts = detail::parts_of(paths, options);
    std::vector<detail::FilesByKind> files(parts.begin(), parts.end());
    const std::vector<detail::PartChoice> choices = detail::choose_data(files, options, detail::Unit::sample);
    std::vector<Index> rows;
    std::optional<Random> digest;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const Random own = add_part(std::move(files[i]), choices[i]);
      digest = digest ? digest->fork(static_cast<Index>(own.bits(0))) : own;
      rows.push_back(parts_.back().windows.rows() + parts_.back().samples.rows());
      summary_.rows += rows.back();
    }
    summary_.padding = summary_.rows * options.seq_len - summary_.tokens;
    if (summary_.rows == 0) refuse_empty(paths);
    draws_ = detail::Draws(rows, parts, options);
    digest_ = draws_.mark(digest.value_or(Random(0)));
  }

  [[nodiscard]] const DatasetOptions& options() const { return options_; }
  [[nodiscard]] const DatasetSummary& summary() const { return summary_; }

  /// A hash of the data that is independent of paths and file times, for noticing a change on resume. It
  /// covers every token, mask and boundary, so each call reads the files.
  [[nodiscard]] std::uint64_t fingerprint() const {
    Random digest = digest_;
    for (const Part& part : parts_) {
      digest = detail::add_unscanned(part.windows.files(), digest);
      digest = detail::add_unscanned(part.samples.files(), digest);
    }
    return digest.bits(0);
  }

  /// What version 0.1 gave as the fingerprint. It reads nothing, and covers the token count, the samples'
  /// boundaries and target counts, and the tokens that opening checks.
  [[nodiscard]] std::uint64_t sampled_fingerprint() const { return digest_.bits(0); }

  /// The fewest steps that see every row `epochs` times.
  [[nodiscard]] Index steps_for_epochs(Index epochs) const { return draws_.steps_for_epochs(epochs); }
  [[nodiscard]] Index steps_per_epoch() const { return steps_for_epochs(1); }

  /// The batch of a step, counted from 1. Where an epoch ends, the next one fills it, unless `whole_epochs`
  /// is set.
  [[nodiscard]] Batch batch(Index step) const { return fill(draws_.of_step(step)); }

  [[nodiscard]] Index evaluation_batches() const { return steps_per_epoch(); }

  /// Batches 0 to `evaluation_batches()` - 1 hold every window and sample once, whatever the seed. The last
  /// one may have fewer rows.
  [[nodiscard]] Batch evaluation_batch(Index index) const { return fill(draws_.of_evaluation(index)); }

 private:
  /// Of the mix. Its rows are its windows, and then its packed samples.
  struct Part {
    detail::Windows windows;
    detail::PackedSamples samples;
  };

  /// Makes the part's rows, adds them to the summary, and returns their digest.
  Random add_part(detail::FilesByKind files, const detail::PartChoice& choice) {
    parts_.push_back(
        {detail::Windows(std::move(files.stream), choice.spans, options_.seq_len, options_.keeps_tail),
         detail::PackedSamples(std::move(files.samples), choice.samples, options_.seq_len, !options_.shuffle,
                               summary_)});
    const auto& [windows, samples] = parts_.back();
    summary_.windows += windows.rows();
    summary_.unused_tokens += windows.unused_tokens();
    summary_.tokens += windows.inputs();
    summary_.targets += windows.inputs();
    summary_.excluded_samples += choice.excluded_samples;
    summary_.excluded_tokens += choice.excluded_tokens;

    Random digest = samples.digest();
    if (choice.splits_stream) digest = digest.fork(windows.rows());
    // Otherwise the number of windows tells which tokens they hold.
    if (choice.excluded_tokens > 0 || (choice.splits_stream && options_.keeps_tail)) {
      for (const detail::TokenSpan& span : choice.spans) digest = digest.fork(span.first).fork(span.end);
    }
    digest = detail::scan_tokens(windows.files(), options_.vocabulary, digest);
    return detail::scan_tokens(samples.files(), options_.vocabulary, digest);
  }

  [[noreturn]] void refuse_empty(const std::vector<std::filesystem::path>& paths) const {
    const std::string name = detail::name_of(paths);
    detail::require(
        summary_.excluded_samples + summary_.excluded_tokens == 0, name,
        ": the held-out data has all of it, so nothing is left to train on; hold out other data, or "
        "a share of this");
    detail::require(summary_.dropped == 0 || summary_.dropped_for_length > 0, name, ": none of the ",
                    summary_.dropped, " samples has a target");
    detail::require(summary_.dropped == 0, name, ": none of the ", summary_.dropped,
                    " samples has a target within a sequence length of ", options_.seq_len,
                    "; raise the sequence length to ", summary_.needed_length);
    detail::require(!options_.keeps_tail, name, ": too few tokens are left for a single target; add data");
    throw InvalidArgument(detail::concat(name, ": ", summary_.unused_tokens,
                                         " tokens are too few for one window, which takes ",
                                         options_.seq_len + 1, "; add data or lower the sequence length"));
  }

  [[nodiscard]] Batch fill(const std::vector<detail::Draws::Draw>& draws) const {
    const auto is_padded = [&](const auto& draw) { return parts_[draw.part].windows.is_padded(draw.item); };
    const bool packed = summary_.samples > 0 || std::ranges::any_of(draws, is_padded);
    Batch batch = detail::blank_batch(detail::count(draws), options_.seq_len, packed);
    detail::FilesInUse used;
    Index at = 0;
    for (const auto& [number, row, epoch] : draws) {
      const Part& part = parts_[number];
      if (row < part.windows.rows()) {
        part.windows.fill(row, options_.vocabulary, batch, at, used);
      } else {
        const auto deal = epoch ? std::optional(epoch->fork("samples")) : std::nullopt;
        part.samples.fill(row - part.windows.rows(), deal, options_.vocabulary, batch, at, used);
      }
      at += batch.length;
    }
    used.finish();
    return batch;
  }

  DatasetOptions options_;
  std::vector<Part> parts_;
  detail::Draws draws_;
  DatasetSummary summary_;
  Random digest_{0};
};

}  // namespace megatrain
