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
#include "megatrain/io/data/draws.hpp"
#include "megatrain/io/data/held_out.hpp"
#include "megatrain/io/data/row_sources.hpp"

namespace megatrain {

/// Makes rows of `seq_len` tokens from token files. The streams among them count as one, in the order given,
/// and window i is its tokens i * seq_len to (i + 1) * seq_len, both included. Samples are packed whole into
/// further rows. Any number of threads may ask for batches at once.
///
///   const Dataset data({"train.tokens"}, {.seq_len = 1024, .batch_size = 8, .vocabulary = 50257});
///   for (Index step = 1; step <= data.steps_per_epoch(); ++step) trainer.step(data.batch(step), 1e-4);
///
/// Opening checks 2^25 tokens against the vocabulary: all of a small dataset, and blocks spread over a large
/// one, with both ends of each of its files. The rest are checked as batches read them. A batch throws
/// `FileChanged` if a file that it reads has been rewritten.
class Dataset {
 public:
  Dataset(const std::vector<std::filesystem::path>& paths, const DatasetOptions& options)
      : options_(options) {
    const std::vector<detail::Paths> components = detail::paths_by_component(paths, options);
    std::vector<detail::FilesByKind> files(components.begin(), components.end());
    const std::vector<detail::ComponentChoice> choices =
        detail::choose_data(files, options, detail::Unit::sample);
    std::vector<Index> rows;
    std::optional<Random> digest;
    for (std::size_t i = 0; i < components.size(); ++i) {
      const Random own = add_component(std::move(files[i]), choices[i]);
      digest = digest ? digest->fork(static_cast<Index>(own.bits(0))) : own;
      rows.push_back(components_.back().windows.rows() + components_.back().samples.rows());
      summary_.rows += rows.back();
    }
    summary_.padding = summary_.rows * options.seq_len - summary_.tokens;
    if (summary_.rows == 0) refuse_empty(paths);
    draws_ = detail::Draws(rows, components, options);
    digest_ = draws_.add_quotas_to(digest.value_or(Random(0)));
  }

  [[nodiscard]] const DatasetOptions& options() const { return options_; }
  [[nodiscard]] const DatasetSummary& summary() const { return summary_; }

  /// A hash of the data that is independent of paths and file times, for noticing a change on resume. It
  /// covers every token, mask and boundary, so each call reads the files.
  [[nodiscard]] std::uint64_t fingerprint() const {
    Random digest = digest_;
    for (const Component& component : components_) {
      digest = detail::add_unscanned(component.windows.files(), digest);
      digest = detail::add_unscanned(component.samples.files(), digest);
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
  [[nodiscard]] Batch batch(Index step) const { return fill(draws_.of_step(step)).batch; }

  /// The images of a batch have no pixels yet. Their sources are these pictures, whose views are in the same
  /// order as the images.
  [[nodiscard]] Pictures pictures(Index step) const { return fill(draws_.of_step(step)).pictures; }

  [[nodiscard]] Index evaluation_batches() const { return steps_per_epoch(); }

  /// Batches 0 to `evaluation_batches()` - 1 hold every window and sample once, whatever the seed. The last
  /// one may have fewer rows.
  [[nodiscard]] Batch evaluation_batch(Index index) const { return fill(draws_.of_evaluation(index)).batch; }
  [[nodiscard]] Pictures evaluation_pictures(Index index) const {
    return fill(draws_.of_evaluation(index)).pictures;
  }

 private:
  struct Rows {
    Batch batch;
    Pictures pictures;
  };

  /// One component of the mix. Its rows are its windows, and then its packed samples.
  struct Component {
    detail::Windows windows;
    detail::PackedSamples samples;
  };

  /// Makes the component's rows, adds them to the summary, and returns their digest.
  Random add_component(detail::FilesByKind files, const detail::ComponentChoice& choice) {
    components_.push_back(
        {detail::Windows(std::move(files.stream), choice.spans, options_.seq_len, options_.keeps_tail),
         detail::PackedSamples(std::move(files.samples), choice.samples, options_.seq_len, !options_.shuffle,
                               summary_)});
    const auto& [windows, samples] = components_.back();
    summary_.windows += windows.rows();
    summary_.unused_tokens += windows.unused_tokens();
    summary_.tokens += windows.inputs();
    summary_.targets += windows.inputs();
    summary_.excluded_samples += choice.excluded_samples;
    summary_.excluded_tokens += choice.excluded_tokens;

    Random digest = samples.digest();
    if (choice.splits_stream) digest = digest.fork(windows.rows());
    // The spans count only where the number of windows does not tell which tokens those hold.
    if (choice.excluded_tokens > 0 || (choice.splits_stream && options_.keeps_tail)) {
      for (const detail::TokenSpan& span : choice.spans) digest = digest.fork(span.first).fork(span.end);
    }
    digest = detail::scan_tokens(windows.files(), options_.vocabulary, digest);
    return detail::scan_tokens(samples.files(), options_.vocabulary, digest);
  }

  [[noreturn]] void refuse_empty(const std::vector<std::filesystem::path>& paths) const {
    const std::string name = detail::describe_paths(paths);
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

  /// Reads one row for each draw.
  [[nodiscard]] Rows fill(const std::vector<detail::Draws::Draw>& draws) const {
    const auto is_padded = [&](const auto& draw) {
      return components_[draw.component].windows.is_padded(draw.item);
    };
    const bool packed = summary_.samples > 0 || std::ranges::any_of(draws, is_padded);
    Batch batch = detail::blank_batch(detail::count(draws), options_.seq_len, packed);
    Pictures pictures;
    detail::FilesInUse used;
    Index at = 0;
    for (const auto& [number, row, epoch] : draws) {
      const Component& component = components_[number];
      if (row < component.windows.rows()) {
        component.windows.fill(row, options_.vocabulary, batch, at, used);
      } else {
        const auto deal = epoch ? std::optional(epoch->fork("samples")) : std::nullopt;
        component.samples.fill(row - component.windows.rows(), deal, options_.vocabulary, batch, at, pictures,
                               used);
      }
      at += batch.length;
    }
    used.finish();
    batch.images = images_of(pictures);
    return {std::move(batch), std::move(pictures)};
  }

  DatasetOptions options_;
  std::vector<Component> components_;
  detail::Draws draws_;
  DatasetSummary summary_;
  Random digest_{0};
};

}  // namespace megatrain
