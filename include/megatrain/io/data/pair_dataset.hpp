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
#include "megatrain/io/data/draws.hpp"
#include "megatrain/io/data/held_out.hpp"
#include "megatrain/io/data/row_sources.hpp"

namespace megatrain {

/// A batch, and which of its samples form pairs.
struct PairBatch {
  struct Pair {
    Index number = 0;    ///< The pair's number in the dataset, from 0.
    Index chosen = 0;    ///< The number of the chosen sample in the batch.
    Index rejected = 0;  ///< The number of the rejected sample.
  };

  Batch batch{};
  std::vector<Pair> pairs{};
};

/// Reads token files whose samples take turns: a chosen one, then the rejected one of the same prompt.
/// `batch_size` and the summary's `rows` and `samples` count pairs, and `seq_len` bounds each side. A step's
/// pairs are packed into as few rows as they need. Both sides of a pair lie within rows 2 i and 2 i + 1, so
/// that they mostly go through the model in the same wave.
class PairDataset {
 public:
  PairDataset(const std::vector<std::filesystem::path>& paths, const DatasetOptions& options)
      : options_(options) {
    const std::vector<detail::Paths> components = detail::paths_by_component(paths, options);
    std::vector<detail::FilesByKind> files(components.begin(), components.end());
    const std::vector<detail::ComponentChoice> choices =
        detail::choose_data(files, options, detail::Unit::pair);
    std::vector<Index> sizes;
    for (std::size_t component = 0; component < components.size(); ++component) {
      firsts_.push_back(detail::count(pairs_));
      add_component(std::move(files[component].samples), choices[component]);
      sizes.push_back(detail::count(pairs_) - firsts_.back());
    }
    summary_.rows = detail::count(pairs_);
    summary_.samples = summary_.rows;
    if (pairs_.empty()) refuse_empty(detail::describe_paths(paths));
    draws_ = detail::Draws(sizes, components, options);
    digest_ = draws_.add_quotas_to(detail::scan_tokens(files_, options.vocabulary, digest_));
  }

  [[nodiscard]] const DatasetOptions& options() const { return options_; }
  [[nodiscard]] const DatasetSummary& summary() const { return summary_; }
  /// How many pairs were dropped because their sides are the same within `seq_len`.
  [[nodiscard]] Index equal_pairs() const { return equal_; }

  // The next eight members work as those of a `Dataset` do.
  [[nodiscard]] std::uint64_t fingerprint() const { return detail::add_unscanned(files_, digest_).bits(0); }
  [[nodiscard]] std::uint64_t sampled_fingerprint() const { return digest_.bits(0); }
  [[nodiscard]] Index steps_for_epochs(Index epochs) const { return draws_.steps_for_epochs(epochs); }
  [[nodiscard]] PairBatch batch(Index step) const { return fill(draws_.of_step(step)).first; }
  [[nodiscard]] Pictures pictures(Index step) const { return fill(draws_.of_step(step)).second; }
  [[nodiscard]] Index evaluation_batches() const { return steps_for_epochs(1); }
  [[nodiscard]] PairBatch evaluation_batch(Index index) const {
    return fill(draws_.of_evaluation(index)).first;
  }
  [[nodiscard]] Pictures evaluation_pictures(Index index) const {
    return fill(draws_.of_evaluation(index)).second;
  }

  /// A number of rows that suffices for each of the first `steps` batches, or with 0 for each evaluation
  /// batch. It packs those batches, but reads no tokens.
  [[nodiscard]] Index most_rows(Index steps) const {
    // A run with more pairs than this would take long to pack, so it gets the bound of two rows for each
    // pair.
    constexpr Index most_tried = Index{1} << 22;
    const Index batches = steps > 0 ? steps : evaluation_batches();
    if (batches > most_tried / options_.batch_size) return 2 * options_.batch_size;
    std::size_t most = 0;
    for (Index i = 0; i < batches; ++i) {
      const Draws draws = steps > 0 ? draws_.of_step(i + 1) : draws_.of_evaluation(i);
      most = std::max(most, pack(draws).size());
    }
    return static_cast<Index>(most);
  }

 private:
  using Draws = std::vector<detail::Draws::Draw>;

  /// One sample of a pair.
  struct Side {
    Index start;   // Its first token, in the numbering of `files_`.
    Index length;  // The places that it takes in a row.

    [[nodiscard]] detail::TokenSpan inputs() const { return {start, start + length}; }
  };

  /// One side of one of a batch's pairs.
  struct PlacedSide {
    std::size_t draw;
    bool rejected;
  };

  struct Row {
    Index used = 0;  // Places.
    std::vector<PlacedSide> sides{};
  };

  void add_component(detail::JoinedFiles files, const detail::ComponentChoice& choice) {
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

  /// Takes the pair that starts with `sample`, or drops it if `seq_len` leaves it no two different answers.
  /// `file_start` is the place of the file in `files_`.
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
      // The next two cases would be dropped at any length.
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
      for (const Side& side : pairs_.back())
        summary_.images.add(files_.pictures_in(side.inputs()), side.length, options_.seq_len);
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
    return firsts_[draw.component] + draw.item;
  }
  [[nodiscard]] const std::array<Side, 2>& sides_of(const detail::Draws::Draw& draw) const {
    return view_of(pairs_)[number_of(draw)];
  }

  /// Puts a pair into two neighbouring rows if they have room for it, and returns whether they had. It tries
  /// both sides in one row first, and then one side in each.
  bool try_to_place(std::size_t draw, const std::array<Side, 2>& sides, Row& first, Row& second) const {
    const auto& [chosen, rejected] = sides;
    for (const auto& [chosen_row, rejected_row] : {std::pair{&first, &first}, std::pair{&second, &second},
                                                   std::pair{&first, &second}, std::pair{&second, &first}}) {
      const Index chosen_end = chosen_row->used + chosen.length;
      const Index rejected_end =
          (rejected_row == chosen_row ? chosen_end : rejected_row->used) + rejected.length;
      if (std::max(chosen_end, rejected_end) > options_.seq_len) continue;
      chosen_row->used = chosen_end;
      chosen_row->sides.push_back({.draw = draw, .rejected = false});
      rejected_row->used = rejected_end;
      rejected_row->sides.push_back({.draw = draw, .rejected = true});
      return true;
    }
    return false;
  }

  /// Takes the longest pair first, and puts each into the first two rows that have room for it. Two empty
  /// rows always have, since no side is longer than a row.
  [[nodiscard]] std::vector<Row> pack(const Draws& draws) const {
    std::vector<std::size_t> order(draws.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&, this](std::size_t draw) {
      const std::array<Side, 2>& sides = sides_of(draws[draw]);
      return std::pair(-(sides[0].length + sides[1].length), draw);
    });
    std::vector<Row> rows;
    for (const std::size_t draw : order) {
      for (std::size_t row = 0;; row += 2) {
        if (row == rows.size()) rows.resize(rows.size() + 2);
        if (try_to_place(draw, sides_of(draws[draw]), rows[row], rows[row + 1])) break;
      }
    }
    if (rows.back().used == 0) rows.pop_back();
    return rows;
  }

  /// Packs the drawn pairs, and reads their tokens.
  [[nodiscard]] std::pair<PairBatch, Pictures> fill(const Draws& draws) const {
    const std::vector<Row> rows = pack(draws);
    PairBatch result{detail::blank_batch(detail::count(rows), options_.seq_len, /*packed=*/true)};
    for (const auto& draw : draws) result.pairs.push_back({.number = number_of(draw)});
    Pictures pictures;
    detail::FilesInUse used;
    Index at = 0;      // The next place of the batch.
    Index sample = 0;  // The number of the sample that starts there.
    for (const Row& row : rows) {
      for (const PlacedSide& placed : row.sides) {
        const Side side = sides_of(draws[placed.draw]).at(placed.rejected ? 1 : 0);
        detail::copy_sample(files_, side.start, side.length, options_.vocabulary, result.batch, at, used);
        files_.add_pictures(side.inputs(), at, pictures);
        PairBatch::Pair& pair = result.pairs[placed.draw];
        Index& sample_of_side = placed.rejected ? pair.rejected : pair.chosen;
        sample_of_side = sample++;
        at += side.length;
      }
      const Index padding = options_.seq_len - row.used;
      detail::pad(result.batch, at, padding);
      at += padding;
      if (padding > 0) ++sample;  // The padding is a sample of its own.
    }
    used.finish();
    result.batch.images = images_of(pictures);
    return {std::move(result), std::move(pictures)};
  }

  DatasetOptions options_;
  detail::JoinedFiles files_;
  std::vector<std::array<Side, 2>> pairs_;  // Each has the chosen side, and then the rejected one.
  std::vector<Index> firsts_;               // For each component of the mix, the number of its first pair.
  detail::Draws draws_;
  DatasetSummary summary_;
  Index equal_ = 0;
  Random digest_{0};
};

}  // namespace megatrain
