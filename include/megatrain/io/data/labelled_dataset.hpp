// Batches of answers that are labelled as desirable or not, as KTO takes them. They are a pure function of
// the files, the options and the step.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/io/data/data_digest.hpp"
#include "megatrain/io/data/draws.hpp"
#include "megatrain/io/data/held_out.hpp"
#include "megatrain/io/data/row_sources.hpp"

namespace megatrain {

struct LabelledBatch {
  struct Answer {
    Index number = 0;  ///< The answer's number in the dataset, from 0.
    Index sample = 0;  ///< The number of its sample in `batch`.
    bool is_desirable = true;
  };

  Batch batch{};
  /// The same prompts, each followed by the answer that was drawn before its own. The first gets the last.
  Batch mismatched{};
  std::vector<Answer> answers{};  ///< They are in the order in which they were drawn.
  /// The sources of the two batches' images, which have no pixels yet.
  Pictures pictures{};
  Pictures mismatched_pictures{};
};

/// Reads token files with labels, or with preference pairs, whose chosen side then counts as desirable and
/// whose rejected side as not. `batch_size` and the summary's `rows` count samples, and a step's samples are
/// packed into as few rows as they need. All answers to one prompt are held out, or none.
class LabelledDataset {
 public:
  LabelledDataset(const std::vector<std::filesystem::path>& paths, const DatasetOptions& options)
      : options_(options) {
    const std::vector<detail::Paths> components = detail::paths_by_component(paths, options);
    std::vector<detail::FilesByKind> files(components.begin(), components.end());
    for (const detail::FilesByKind& component : files) {
      for (const TokenFile& stream : component.stream.files()) refuse_unlabelled(stream);
    }
    const std::vector<detail::ComponentChoice> choices =
        detail::choose_data(files, options, detail::Unit::answer);
    std::vector<Index> sizes;
    for (std::size_t component = 0; component < components.size(); ++component) {
      firsts_.push_back(detail::count(samples_));
      add_component(std::move(files[component].samples), choices[component]);
      sizes.push_back(detail::count(samples_) - firsts_.back());
    }
    summary_.rows = detail::count(samples_);
    summary_.samples = summary_.rows;
    // With another answer, a prompt's images can have any share of a row.
    if (summary_.images.pictures > 0) summary_.images.limits.tokens_per_sequence = options.seq_len;
    if (samples_.empty()) refuse_empty(detail::describe_paths(paths));
    draws_ = detail::Draws(sizes, components, options);
    digest_ = draws_.add_quotas_to(detail::scan_tokens(files_, options.vocabulary, digest_));
  }

  /// The shortest `seq_len` that holds any prompt of these files with any of their answers.
  static Index length_for_mismatches(const std::vector<std::filesystem::path>& paths) {
    Index longest_prompt = 1;
    Index longest_answer = 0;
    const detail::FilesByKind files(paths);
    files.samples.for_each_sample(1, [&](const TokenFile& file, Index sample, detail::TokenSpan span) {
      const Index prompt = detail::prompt_length(file, sample);
      longest_prompt = std::max(longest_prompt, prompt);
      longest_answer = std::max(longest_answer, span.size() - prompt);
    });
    return longest_prompt + longest_answer - 1;
  }

  [[nodiscard]] const DatasetOptions& options() const { return options_; }
  [[nodiscard]] const DatasetSummary& summary() const { return summary_; }
  [[nodiscard]] Index desirable_answers() const {
    return std::ranges::count(samples_, true, &Sample::is_desirable);
  }

  // The next five members work as those of a `Dataset` do.
  [[nodiscard]] std::uint64_t fingerprint() const { return detail::add_unscanned(files_, digest_).bits(0); }
  [[nodiscard]] Index steps_for_epochs(Index epochs) const { return draws_.steps_for_epochs(epochs); }
  [[nodiscard]] LabelledBatch batch(Index step) const { return fill(numbers_of_step(step)); }
  [[nodiscard]] Index evaluation_batches() const { return steps_for_epochs(1); }
  [[nodiscard]] LabelledBatch evaluation_batch(Index index) const {
    return fill(numbers_of_evaluation(index));
  }

  /// These two give the `number` of each answer of a batch, and read no tokens.
  [[nodiscard]] std::vector<Index> numbers_of_step(Index step) const {
    return numbers_of(draws_.of_step(step));
  }
  [[nodiscard]] std::vector<Index> numbers_of_evaluation(Index index) const {
    return numbers_of(draws_.of_evaluation(index));
  }

  /// A number of rows that suffices for both batches of each of the first `steps` steps, or with 0 for those
  /// of an evaluation. It packs them, but reads no tokens.
  [[nodiscard]] Index most_rows(Index steps) const {
    // A run with more samples than this would take long to pack, so it gets the bound of a row for each.
    constexpr Index most_tried = Index{1} << 20;
    const Index batches = steps > 0 ? steps : evaluation_batches();
    if (batches > most_tried / options_.batch_size) return options_.batch_size;
    Index most = 0;
    for (Index i = 0; i < batches; ++i) {
      const std::vector<Index> numbers = steps > 0 ? numbers_of_step(i + 1) : numbers_of_evaluation(i);
      for (const Index shift : {0, 1}) most = std::max(most, pack(pieces_of(numbers, shift)).rows());
    }
    return most;
  }

 private:
  struct Sample {
    Index start;   // Its first token, in the numbering of `files_`.
    Index prompt;  // The tokens of its prompt.
    Index answer;  // The tokens behind those, before any cut.
    bool is_desirable;
  };

  /// What becomes one sample of a batch: the prompt of one of the dataset's samples, and the answer of any.
  struct Piece {
    const Sample* asking;
    const Sample* answering;
    Index length;  // The places that it takes in a row, which is one less than its tokens.
  };

  static void refuse_unlabelled(const TokenFile& file) {
    throw InvalidArgument(file.path().string() + " holds neither samples with labels nor preference pairs");
  }

  void add_component(detail::JoinedFiles files, const detail::ComponentChoice& choice) {
    summary_.excluded_samples += choice.excluded_samples;
    std::size_t number = 0;
    for (TokenFile& file : std::move(files).release()) {
      const Index file_start = files_.tokens();
      files_.append(std::move(file));
      const TokenFile& own = files_.files().back();
      const bool has_labels = own.has_note("labels");
      if (!has_labels && !own.has_note("pairs")) refuse_unlabelled(own);
      for (Index sample = 0; sample < own.samples(); ++sample) {
        // A sample's first token is never a target, so its bit of the mask is free to be the label.
        const bool is_desirable = has_labels ? own.supervised(own.sample_start(sample)) : sample % 2 == 0;
        if (choice.samples[number++]) add_sample(own, file_start, sample, is_desirable);
      }
    }
  }

  /// Takes the sample, or drops it if `seq_len` leaves it no target. `file_start` is the place of the file in
  /// `files_`.
  void add_sample(const TokenFile& file, Index file_start, Index sample, bool is_desirable) {
    const detail::SampleCut cut(file, sample, options_.seq_len);
    if (cut.whole_targets > 0) summary_.needed_length = std::max(summary_.needed_length, cut.whole_length);
    summary_.cut_targets += cut.whole_targets - cut.targets;
    if (cut.targets == 0) {
      ++summary_.dropped;
      if (cut.whole_targets > 0) ++summary_.dropped_for_length;
      return;
    }
    if (cut.length < cut.whole_length) ++summary_.truncated;
    summary_.tokens += cut.length;
    summary_.targets += cut.targets;
    const Index start = file_start + file.sample_start(sample);
    const Index prompt = detail::prompt_length(file, sample);
    summary_.images.add(files_.pictures_in({start, start + cut.length}), cut.length, options_.seq_len);
    digest_ = digest_.fork(start).fork(cut.targets).fork(Index{is_desirable});
    samples_.push_back({.start = start,
                        .prompt = prompt,
                        .answer = cut.whole_length + 1 - prompt,
                        .is_desirable = is_desirable});
  }

  [[noreturn]] void refuse_empty(const std::string& name) const {
    detail::require(
        summary_.excluded_samples == 0 || summary_.dropped_for_length > 0, name,
        ": the held-out data has all of its prompts, so nothing is left to train on; hold out other "
        "samples, or a share of these");
    detail::require(summary_.dropped_for_length > 0, name, ": none of the ", summary_.dropped,
                    " samples has a target");
    throw InvalidArgument(detail::concat(
        name, ": none of the ", summary_.dropped, " samples has a target within a sequence length of ",
        options_.seq_len, "; raise the sequence length to ", summary_.needed_length));
  }

  [[nodiscard]] std::vector<Index> numbers_of(const std::vector<detail::Draws::Draw>& draws) const {
    std::vector<Index> numbers;
    for (const detail::Draws::Draw& draw : draws) numbers.push_back(firsts_[draw.component] + draw.item);
    return numbers;
  }

  /// Gives each prompt the answer that was drawn `shift` places before it, where `shift` is 0 or 1.
  [[nodiscard]] std::vector<Piece> pieces_of(const std::vector<Index>& numbers, Index shift) const {
    const Index size = detail::count(numbers);
    std::vector<Piece> pieces;
    for (Index i = 0; i < size; ++i) {
      const Sample& asking = view_of(samples_)[view_of(numbers)[i]];
      const Sample& answering = view_of(samples_)[view_of(numbers)[(i + size - shift) % size]];
      const Index answer_inputs = inputs_of_answer(answering, options_.seq_len - asking.prompt);
      pieces.push_back({.asking = &asking, .answering = &answering, .length = asking.prompt + answer_inputs});
    }
    return pieces;
  }

  /// Returns how many places a sample's answer takes if it has `room` for so many. It divides no picture.
  [[nodiscard]] Index inputs_of_answer(const Sample& sample, Index room) const {
    const auto [file, first] = files_.locate(sample.start + sample.prompt);
    return file.picture_table().cut_at(first + std::min(sample.answer - 1, room)) - first;
  }

  /// The items of the result are places in `pieces`.
  [[nodiscard]] detail::Packing pack(const std::vector<Piece>& pieces) const {
    std::vector<Index> shortest_first(pieces.size());
    std::iota(shortest_first.begin(), shortest_first.end(), Index{0});
    std::ranges::sort(shortest_first, {}, [&](Index i) { return std::pair(view_of(pieces)[i].length, i); });
    std::vector<Index> lengths;
    for (const Index i : shortest_first) lengths.push_back(view_of(pieces)[i].length);
    detail::Packing packing = detail::pack_tightly(lengths, options_.seq_len);
    for (Index& item : packing.items) item = view_of(shortest_first)[item];
    return packing;
  }

  /// Writes a piece into the batch at `at`. The answer's first token is the target of the prompt's last.
  void write(const Piece& piece, Batch& batch, Index at, Pictures& pictures, detail::FilesInUse& used) const {
    const Index prompt = piece.asking->prompt;
    const Index before_answer = piece.answering->start + piece.answering->prompt - 1;
    detail::copy_sample(files_, before_answer, piece.length - prompt + 1, options_.vocabulary, batch,
                        at + prompt - 1, used);
    files_.read(piece.asking->start, view_of(batch.tokens).slice(at, prompt), options_.vocabulary, used);
    std::fill_n(batch.targets.begin() + at, prompt - 1, no_target);
    std::iota(batch.positions.begin() + at, batch.positions.begin() + at + piece.length, 0);
    files_.add_pictures({piece.asking->start, piece.asking->start + prompt}, at, pictures);
    files_.add_pictures({before_answer + 1, before_answer + 1 + piece.length - prompt}, at + prompt,
                        pictures);
  }

  /// Packs the pieces and reads their tokens. Returns the batch, and the number of each piece's sample in it.
  /// It fills `pictures` with those of the batch.
  [[nodiscard]] std::pair<Batch, std::vector<Index>> batch_of(const std::vector<Piece>& pieces,
                                                              Pictures& pictures) const {
    const detail::Packing packing = pack(pieces);
    Batch batch = detail::blank_batch(packing.rows(), options_.seq_len, /*packed=*/true);
    std::vector<Index> samples(pieces.size());
    detail::FilesInUse used;
    Index sample = 0;
    for (Index row = 0; row < packing.rows(); ++row) {
      Index at = row * options_.seq_len;
      for (Index slot = view_of(packing.starts)[row]; slot < view_of(packing.starts)[row + 1]; ++slot) {
        const Index item = view_of(packing.items)[slot];
        write(view_of(pieces)[item], batch, at, pictures, used);
        at += view_of(pieces)[item].length;
        view_of(samples)[item] = sample++;
      }
      const Index padding = (row + 1) * options_.seq_len - at;
      detail::pad(batch, at, padding);
      if (padding > 0) ++sample;  // The padding is a sample of its own.
    }
    used.finish();
    batch.images = images_of(pictures);
    return {std::move(batch), std::move(samples)};
  }

  [[nodiscard]] LabelledBatch fill(const std::vector<Index>& numbers) const {
    LabelledBatch result;
    auto [batch, samples] = batch_of(pieces_of(numbers, 0), result.pictures);
    result.batch = std::move(batch);
    result.mismatched = batch_of(pieces_of(numbers, 1), result.mismatched_pictures).first;
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      result.answers.push_back({.number = numbers[i],
                                .sample = samples[i],
                                .is_desirable = view_of(samples_)[numbers[i]].is_desirable});
    }
    return result;
  }

  DatasetOptions options_;
  detail::JoinedFiles files_;
  std::vector<Sample> samples_;
  std::vector<Index> firsts_;  // For each component of the mix, the number of its first sample.
  detail::Draws draws_;
  DatasetSummary summary_;
  Random digest_{0};
};

}  // namespace megatrain
