// The two ways in which files become rows of a batch: windows of a stream, and packed samples.
#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "megatrain/core/batch.hpp"
#include "megatrain/core/random.hpp"
#include "megatrain/io/data/dataset_options.hpp"
#include "megatrain/io/data/joined_files.hpp"
#include "megatrain/io/data/packing.hpp"
#include "megatrain/io/data/permutation.hpp"

namespace megatrain::detail {

/// A batch of the right sizes, to be filled. Only a `packed` one has positions.
inline Batch blank_batch(Index sequences, Index length, bool packed) {
  const auto size = static_cast<std::size_t>(sequences * length);
  return {.sequences = sequences,
          .length = length,
          .tokens = std::vector<Token>(size),
          .targets = std::vector<Token>(size),
          .positions = std::vector<Token>(packed ? size : 0)};
}

/// Writes `inputs` tokens from `first` on into the batch at `at`, each with the token after it as its target.
/// `files` is anything that reads as `JoinedFiles` does.
template <class Files>
void copy_span(const Files& files, Index first, Index inputs, Index vocabulary, Batch& batch, Index at,
               FilesInUse& used) {
  files.read(first, view_of(batch.tokens).slice(at, inputs), vocabulary, used);
  files.read(first + 1, view_of(batch.targets).slice(at, inputs), vocabulary, used);
  if (!batch.positions.empty()) std::iota(&batch.positions[at], &batch.positions[at] + inputs, 0);
}

/// Works as `copy_span` does, but keeps only the targets that the sample's mask has.
inline void copy_sample(const JoinedFiles& files, Index start, Index inputs, Index vocabulary, Batch& batch,
                        Index at, FilesInUse& used) {
  copy_span(files, start, inputs, vocabulary, batch, at, used);
  const auto [file, first] = files.locate(start);
  for (Index i = 0; i < inputs; ++i) {
    if (!file.supervised(first + i + 1)) batch.targets[at + i] = no_target;
  }
}

/// Fills `size` places from `at` with a sample that has no targets.
inline void pad(Batch& batch, Index at, Index size) {
  batch.padding += size;
  for (Token position = 0; position < size; ++position) {
    batch.tokens[at + position] = 0;
    batch.targets[at + position] = no_target;
    batch.positions[at + position] = position;
  }
}

/// Some spans of a stream, end to end, cut into rows. Row i is their tokens i * length to (i + 1) * length,
/// both included.
class Windows {
 public:
  /// `spans` ascend. With `keeps_tail`, the tokens after the last whole window get a padded row.
  Windows(JoinedFiles files, std::vector<TokenSpan> spans, Index length, bool keeps_tail)
      : files_(std::move(files)), spans_(std::move(spans)), length_(length) {
    for (const TokenSpan& span : spans_) starts_.push_back(tokens() + span.size());
    const Index all_inputs = std::max<Index>(tokens() - 1, 0);
    inputs_ = keeps_tail ? all_inputs : all_inputs / length * length;
  }

  [[nodiscard]] const JoinedFiles& files() const { return files_; }
  [[nodiscard]] Index rows() const { return ceil_div(inputs_, length_); }
  [[nodiscard]] Index inputs() const { return inputs_; }
  [[nodiscard]] Index unused_tokens() const { return tokens() - (inputs_ > 0 ? inputs_ + 1 : 0); }
  /// Whether `row` is the padded tail.
  [[nodiscard]] bool is_padded(Index row) const { return row < rows() && (row + 1) * length_ > inputs_; }

  /// Writes `row` into the batch at `at`.
  void fill(Index row, Index vocabulary, Batch& batch, Index at, FilesInUse& used) const {
    const Index inputs = std::min(length_, inputs_ - row * length_);
    copy_span(*this, row * length_, inputs, vocabulary, batch, at, used);
    pad(batch, at + inputs, length_ - inputs);
  }

  /// Works as `JoinedFiles::read` does, with the spans' tokens numbered from 0.
  void read(Index first, HostView<Token> out, Index vocabulary, FilesInUse& used) const {
    for (Index done = 0; done < out.size;) {
      const Index span = std::ranges::upper_bound(starts_, first + done) - starts_.begin() - 1;
      const Index offset = first + done - starts_[span];
      const Index piece = std::min(out.size - done, spans_[span].size() - offset);
      files_.read(spans_[span].first + offset, out.slice(done, piece), vocabulary, used);
      done += piece;
    }
  }

 private:
  [[nodiscard]] Index tokens() const { return starts_.back(); }

  JoinedFiles files_;
  std::vector<TokenSpan> spans_;
  std::vector<Index> starts_{0};
  Index length_;
  Index inputs_ = 0;
};

/// How many places a sample takes in a row, and how many targets it has. Both are given for the whole sample,
/// and for what is left when it is cut to `row_length`. A cut that would divide a picture goes before it.
struct SampleCut {
  SampleCut(const TokenFile& file, Index sample, Index row_length) {
    const Index first = file.sample_start(sample);
    whole_length = file.picture_table().cut_at(file.sample_start(sample + 1) - 1) - first;
    whole_targets = file.count_supervised(first + 1, whole_length);
    length =
        whole_length <= row_length ? whole_length : file.picture_table().cut_at(first + row_length) - first;
    targets = length == whole_length ? whole_targets : file.count_supervised(first + 1, length);
  }

  Index whole_length = 0;
  Index whole_targets = 0;
  Index length = 0;
  Index targets = 0;
};

/// The samples of several files, packed into rows. A sample of n tokens takes n - 1 places, since its last
/// token is only a target.
///
/// The pattern of lengths in each row is fixed, so that all epochs have the same number of rows and any step
/// can be found without replaying the ones before it. An epoch deals the samples of each length anew.
class PackedSamples {
 public:
  /// `chosen` says for each sample of the files whether to take it. The counts are added to `summary`.
  PackedSamples(JoinedFiles files, const std::vector<bool>& chosen, Index row_length, bool keep_order,
                DatasetSummary& summary)
      : files_(std::move(files)) {
    std::vector<Sample> samples = collect(chosen, row_length, summary);
    if (!keep_order) {
      std::ranges::sort(samples, {},
                        [](const Sample& sample) { return std::pair(sample.length, sample.start); });
    }
    starts_.reserve(samples.size());
    lengths_.reserve(samples.size());
    for (const Sample& sample : samples) {
      starts_.push_back(sample.start);
      lengths_.push_back(sample.length);
    }
    samples = std::vector<Sample>();  // This frees their memory before the packer takes its own.
    packing_ = keep_order ? pack_in_order(lengths_, row_length) : pack_tightly(lengths_, row_length);
  }

  [[nodiscard]] const JoinedFiles& files() const { return files_; }
  [[nodiscard]] Index rows() const { return packing_.rows(); }
  /// The digest changes with the boundaries and the target counts of the samples kept.
  [[nodiscard]] Random digest() const { return digest_; }

  /// Writes `row` into the batch at `at`. `deal` shuffles the samples of each length among their places. It
  /// must be empty if the samples keep their order. The row's pictures are appended to `pictures`.
  void fill(Index row, std::optional<Random> deal, Index vocabulary, Batch& batch, Index at,
            Pictures& pictures, FilesInUse& used) const {
    const Index end = at + batch.length;
    for (Index slot = packing_.starts[row]; slot < packing_.starts[row + 1]; ++slot) {
      const Index sample = deal ? dealt(packing_.items[slot], *deal) : packing_.items[slot];
      copy_sample(files_, starts_[sample], lengths_[sample], vocabulary, batch, at, used);
      files_.add_pictures({starts_[sample], starts_[sample] + lengths_[sample]}, at, pictures);
      at += lengths_[sample];
    }
    pad(batch, at, end - at);
  }

 private:
  struct Sample {
    Index start;   ///< Its first token, in the numbering of `files_`.
    Index length;  ///< The places that it takes in a row.
  };

  /// Returns the chosen samples that keep a target, and counts all chosen ones in the summary.
  std::vector<Sample> collect(const std::vector<bool>& chosen, Index row_length, DatasetSummary& summary) {
    std::vector<Sample> samples;
    std::size_t number = 0;
    files_.for_each_sample(1, [&](const TokenFile& file, Index sample, TokenSpan span) {
      if (!chosen[number++]) return;
      const SampleCut cut(file, sample, row_length);
      if (cut.whole_targets > 0) summary.needed_length = std::max(summary.needed_length, cut.whole_length);
      summary.cut_targets += cut.whole_targets - cut.targets;
      if (cut.targets == 0) {
        ++summary.dropped;
        if (cut.whole_targets > 0) ++summary.dropped_for_length;
        return;
      }
      ++summary.samples;
      if (cut.length < cut.whole_length) ++summary.truncated;
      summary.tokens += cut.length;
      summary.targets += cut.targets;
      summary.images.add(files_.pictures_in({span.first, span.first + cut.length}), cut.length, row_length);
      digest_ = digest_.fork(file.sample_start(sample)).fork(cut.targets);
      samples.push_back({.start = span.first, .length = cut.length});
    });
    return samples;
  }

  /// The sample of the same length that takes the place of `sample`.
  [[nodiscard]] Index dealt(Index sample, Random deal) const {
    const auto peers = std::ranges::equal_range(lengths_, lengths_[sample]);
    const Index first = peers.begin() - lengths_.begin();
    return first + permute(sample - first, count(peers), deal.fork(lengths_[sample]));
  }

  JoinedFiles files_;
  std::vector<Index> starts_;
  std::vector<Index> lengths_;
  Packing packing_;
  Random digest_{0};
};

}  // namespace megatrain::detail
