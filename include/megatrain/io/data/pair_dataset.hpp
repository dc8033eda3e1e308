// Batches of preference pairs, as a pure function of the files, the options and the step.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/io/data/data_digest.hpp"
#include "megatrain/io/data/held_out.hpp"
#include "megatrain/io/data/row_sources.hpp"
#include "megatrain/io/data/selection.hpp"

namespace megatrain {

struct PairBatch {
  struct Pair {
    Index number = 0;                ///< Among the dataset's, from 0.
    Index chosen = 0, rejected = 0;  ///< Samples of the batch.
  };

  Batch batch{};
  std::vector<Pair> pairs{};
};

/// Reads token files whose samples take turns: a chosen one, then the rejected one of the same prompt.
/// `batch_size` and the summary's `rows` and `samples` count pairs, and `seq_len` bounds each side. A step's
/// pairs are packed into as few rows as they need, each within two neighbouring ones.
class PairDataset {
 public:
  PairDataset(const std::vector<std::filesystem::path>& paths, const DatasetOptions& options)
      : options_(options) {
    const std::vector<detail::Paths> parts = detail::parts_of(paths, options);
    std::vector<detail::FilesByKind> files(parts.begin(), parts.end());
    const std::vector<detail::PartChoice> choices = detail::choose_data(files, options, detail::Unit::pair);
    std::vector<Index> sizes;
    for (std::size_t part = 0; part < parts.size(); ++part) {
      firsts_.push_back(detail::count(pairs_));
      add_part(std::move(files[part].samples), choices[part]);
      sizes.push_back(detail::count(pairs_) - firsts_.back());
    }
    summary_.rows = summary_.samples = detail::count(pairs_);
    if (pairs_.empty()) refuse_empty(detail::name_of(paths));
    draws_ = detail::Draws(sizes, parts, options);
    digest_ = draws_.mark(detail::scan_tokens(files_, options.vocabulary, digest_));
  }

  [[nodiscard]] const DatasetOptions& options() const { return options_; }
  [[nodiscard]] const DatasetSummary& summary() const { return summary_; }
  /// Those of the dropped pairs whose sides are the same within `seq_len`.
  [[nodiscard]] Index equal_pairs() const { return equal_; }

  /// These six are as a `Dataset`'s.
  [[nodiscard]] std::uint64_t fingerprint() const { return detail::add_unscanned(files_, digest_).bits(0); }
  [[nodiscard]] std::uint64_t sampled_fingerprint() const { return digest_.bits(0); }
  [[nodiscard]] Index steps_for_epochs(Index epochs) const { return draws_.steps_for_epochs(epochs); }
  [[nodiscard]] PairBatch batch(Index step) const { return fill(draws_.of_step(step)); }
  [[nodiscard]] Index evaluation_batches() const { return steps_for_epochs(1); }
  [[nodiscard]] PairBatch evaluation_batch(Index index) const { return fill(draws_.of_evaluation(index)); }

  /// Enough rows for the first `steps`; with 0, for the evaluation batches. It reads no tokens.
  [[nodiscard]] Index most_rows(Index steps) const {
    constexpr Index most_tried = Index{1} << 22;  // Pairs.
    const Index batches = steps > 0 ? steps : evaluation_batches();
    if (batches > most_tried / options_.batch_size) return 2 * options_.batch_size;
    std::size_t most = 0;
    for (Index i = 0; i < batches; ++i)
      most = std::max(most, pack(steps > 0 ? draws_.of_step(i + 1) : draws_.of_evaluation(i)).size());
    return static_cast<Index>(most);
  }

 private:
  using Draws = std::vector<detail::Draws::Draw>;

  struct Side {
    Index start;   // In the numbering of `files_`.
    Index length;  // Places in a row.
  };
  struct Row {
    Index used = 0;
    std::vector<std::pair<std::size_t, std::size_t>> sides{};  // Each a draw, and 0 or 1.
  };

  void add_part(detail::JoinedFiles files, const detail::PartChoice& choice) {
    summary_.excluded_samples += choice.excluded_samples;
    std::size_t number = 0;
    for (TokenFile& file : std::move(files).release()) {
      const Index file_start = files_.tokens();
      files_.append(std::move(file));
      const TokenFile& own = files_.files().back();
      for (Index sample = 0; sample < own.samples(); sample += 2) {
        if (choice.samples[number++]) add_pair(own, file_start, sample);
      }
    }
  }

  void add_pair(const TokenFile& file, Index file_start, Index sample) {
    const detail::SampleCut chosen(file, sample, options_.seq_len);
    const detail::SampleCut rejected(file, sample + 1, options_.seq_len);
    const Index chosen_start = file_start + file.sample_start(sample);
    const Index rejected_start = file_start + file.sample_start(sample + 1);
    const auto equal_within = [&](Index chosen_length, Index rejected_length) {
      return chosen_length == rejected_length &&
             detail::TokenReader(options_.vocabulary)
                 .equal(files_, chosen_start, files_, rejected_start, chosen_length + 1);
    };
    const bool equal = equal_within(chosen.length, rejected.length);
    if (equal) ++equal_;
    const Index whole_length = std::max(chosen.whole_length, rejected.whole_length);
    const Index whole_targets = chosen.whole_targets + rejected.whole_targets;
    if (equal || chosen.targets == 0 || rejected.targets == 0) {
      ++summary_.dropped;
      if (chosen.whole_targets == 0 || rejected.whole_targets == 0) return;
      if (equal_within(chosen.whole_length, rejected.whole_length)) return;
      ++summary_.dropped_for_length;
      summary_.cut_targets += whole_targets;
    } else {
      if (whole_length > options_.seq_len) ++summary_.truncated;
      summary_.tokens += chosen.length + rejected.length;
      summary_.targets += chosen.targets + rejected.targets;
      summary_.cut_targets += whole_targets - chosen.targets - rejected.targets;
      digest_ = digest_.fork(chosen_start).fork(chosen.targets).fork(rejected_start).fork(rejected.targets);
      pairs_.push_back({Side{chosen_start, chosen.length}, Side{rejected_start, rejected.length}});
    }
    summary_.needed_length = std::max(summary_.needed_length, whole_length);
  }

  [[noreturn]] void refuse_empty(const std::string& name) const {
    detail::require(
        summary_.excluded_samples == 0 || summary_.dropped_for_length > 0, name,
        ": the held-out data has all of its prompts, so nothing is left to train on; hold out other "
        "pairs, or a share of these");
    detail::require(summary_.dropped_for_length > 0, name, ": none of the ", summary_.dropped,
                    " pairs has two different answers");
    throw InvalidArgument(detail::concat(name, ": none of the ", summary_.dropped,
                                         " pairs has two different answers within a sequence length of ",
                                         options_.seq_len, "; raise the sequence length to ",
                                         summary_.needed_length));
  }

  [[nodiscard]] Index number_of(const detail::Draws::Draw& draw) const {
    return firsts_[draw.part] + draw.item;
  }
  [[nodiscard]] const std::array<Side, 2>& sides_of(const detail::Draws::Draw& draw) const {
    return view_of(pairs_)[number_of(draw)];
  }

  /// The longest pair first, each into the first two rows that have room for it.
  [[nodiscard]] std::vector<Row> pack(const Draws& draws) const {
    const auto length = [&](std::size_t draw, std::size_t side) {
      return sides_of(draws[draw]).at(side).length;
    };
    std::vector<std::size_t> order(draws.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](std::size_t i) { return std::pair(-length(i, 0) - length(i, 1), i); });
    std::vector<Row> rows;
    for (const std::size_t draw : order) {
      for (std::size_t way = 0;; ++way) {  // Four for each two rows: both in one, and then apart.
        if (way / 4 * 2 == rows.size()) rows.resize(rows.size() + 2);
        Row& one = rows[way / 4 * 2 + way % 2];
        Row& other = rows[way / 4 * 2 + (way + way / 2) % 2];
        const Index shared = &one == &other ? length(draw, 0) : 0;
        if (std::max(one.used + length(draw, 0), other.used + shared + length(draw, 1)) > options_.seq_len)
          continue;
        one.used += length(draw, 0);
        one.sides.emplace_back(draw, 0);
        other.used += length(draw, 1);
        other.sides.emplace_back(draw, 1);
        break;
      }
    }
    if (rows.back().used == 0) rows.pop_back();
    return rows;
  }

  [[nodiscard]] PairBatch fill(const Draws& draws) const {
    const std::vector<Row> rows = pack(draws);
    PairBatch result{detail::blank_batch(detail::count(rows), options_.seq_len, true)};
    for (const auto& draw : draws) result.pairs.push_back({number_of(draw)});
    detail::FilesInUse used;
    Index at = 0, sample = 0;
    for (const Row& row : rows) {
      for (const auto& [draw, side] : row.sides) {
        const auto [start, length] = sides_of(draws[draw]).at(side);
        detail::copy_sample(files_, start, length, options_.vocabulary, result.batch, at, used);
        (side == 0 ? result.pairs[draw].chosen : result.pairs[draw].rejected) = sample++;
        at += length;
      }
      detail::pad(result.batch, at, options_.seq_len - row.used);
      at += options_.seq_len - row.used;
      sample += row.used < options_.seq_len ? 1 : 0;
    }
    used.finish();
    return result;
  }

  DatasetOptions options_;
  detail::JoinedFiles files_;
  std::vector<std::array<Side, 2>> pairs_;
  std::vector<Index> firsts_;  // Of each part of the mix.
  detail::Draws draws_;
  DatasetSummary summary_;
  Index equal_ = 0;
  Random digest_{0};
};

}  // namespace megatrain
