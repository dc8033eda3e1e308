// Decides which samples and which spans of the streams a dataset has, so that nothing that is held out is
// also trained on. It goes by content, and never by a file's name:
//
// - A sample or a document is known by a hash of its tokens, without the mask. So it is the same in any file
//   and format, and a sample is the same as a document with its tokens.
// - A preference pair is known by its prompt.
// - A long document of the excluded files is also found within a longer text.
//
// The time is linear in the tokens, and a dataset that holds nothing out reads none of them here.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "megatrain/io/data/content_search.hpp"
#include "megatrain/io/data/selection.hpp"

namespace megatrain::detail {

/// What is held out or trained on as a whole.
enum class Unit : std::uint8_t { sample, pair };

/// What a dataset has of one part of its mix.
struct PartChoice {
  std::vector<bool> samples{};     ///< For each sample or pair, whether the dataset has it.
  std::vector<TokenSpan> spans{};  ///< Of the stream, ascending.
  bool splits_stream = false;      ///< Whether the stream's end is held out.
  Index excluded_samples = 0;
  Index excluded_tokens = 0;
};

/// What is left of `whole` without the `cuts`, which may overlap and come in any order.
inline std::vector<TokenSpan> without(TokenSpan whole, std::vector<TokenSpan> cuts) {
  std::ranges::sort(cuts, {}, &TokenSpan::first);
  std::vector<TokenSpan> kept;
  for (const TokenSpan& cut : cuts) {
    const TokenSpan before{whole.first, std::min(cut.first, whole.end)};
    if (before.size() > 0) kept.push_back(before);
    whole.first = std::max(whole.first, cut.end);
  }
  if (whole.size() > 0) kept.push_back(whole);
  return kept;
}

class HeldOut {
 public:
  /// `parts` and `options` must outlive it.
  HeldOut(const std::vector<FilesByKind>& parts, const DatasetOptions& options, Unit unit)
      : parts_(&parts),
        options_(&options),
        unit_(unit),
        reader_(options.vocabulary),
        excluded_files_(options.exclude),
        splits_(parts.size()) {
    for (const FilesByKind& part : parts) check_kind(part);
    check_kind(excluded_files_);
    for_each_key(excluded_files_.samples, [&](std::uint64_t key) { excluded_.insert(key); });
    excluded_files_.stream.for_each_document([&](TokenSpan document) {
      if (document.size() <= longest_hashed) excluded_.insert(reader_.hash(excluded_files_.stream, document));
    });
    if (options.held_out == 0) return;
    split();
    if (options.takes_held_out || options.splits_by_position) return;
    for (std::size_t part = 0; part < parts.size(); ++part) note_held_documents(part);
  }

  PartChoice choose(std::size_t part) {
    PartChoice choice;
    choose_samples(part, choice);
    choose_spans(part, choice);
    return choice;
  }

 private:
  /// A longer document, such as a whole shard of a corpus, is compared and not hashed, since a comparison
  /// ends at the first difference.
  static constexpr Index longest_hashed = Index{1} << 20;

  /// What `held_out` takes of one part.
  struct Split {
    Index samples = 0;  ///< The different ones, unless the split is by position.
    Index held_samples = 0;
    Random random{0};
    /// Of the stream. Its first token is also the last target that is trained on. Empty if none is held out.
    TokenSpan held_span{};

    [[nodiscard]] bool holds(Index sample) const {
      return held_samples > 0 && permute(sample, samples, random) < held_samples;
    }
  };

  /// A document that is held out from `offset` on.
  struct HeldDocument {
    const JoinedFiles* stream;
    TokenSpan span;
    Index offset;
  };

  [[nodiscard]] Index stride() const { return unit_ == Unit::pair ? 2 : 1; }

  [[nodiscard]] Index count_units(const JoinedFiles& files) const {
    Index samples = 0;
    for (const TokenFile& file : files.files()) samples += file.samples();
    return samples / stride();
  }

  void check_kind(const FilesByKind& part) const {
    if (unit_ != Unit::pair) return;
    for (const JoinedFiles* kind : {&part.stream, &part.samples}) {
      for (const TokenFile& file : kind->files()) {
        require(file.samples() > 0 && file.samples() % 2 == 0, file.path().native(),
                " does not hold pairs of samples");
      }
    }
  }

  /// Calls `visit` with the hash of each sample, or of each pair's prompt.
  template <class Visit>
  void for_each_key(const JoinedFiles& files, Visit visit) {
    files.for_each_sample(stride(), [&](const TokenFile& file, Index sample, TokenSpan span) {
      if (unit_ == Unit::pair) {
        const Index first = file.sample_start(sample);
        Index prompt = 1;  // The first token is never a target.
        while (prompt < span.size() && !file.supervised(first + prompt)) ++prompt;
        span.end = span.first + prompt;
      }
      visit(reader_.hash(files, span));
    });
  }

  /// Each part's windows and samples give their share of what is held out.
  void split() {
    const DatasetOptions& options = *options_;
    const double asked = options.held_out;
    require(asked >= 0 && (asked < 1 || asked == std::floor(asked)),
            "what is held out must be a share below 1 or a whole number, not ", asked);
    // A stream that need not end with a whole window can give its share exactly, however short it is.
    const bool by_tokens = options.keeps_tail && asked < 1;
    const std::vector<std::vector<std::uint64_t>> keys = different_keys();

    std::vector<Index> sizes;  // Each part's windows, then its samples.
    for (std::size_t part = 0; part < parts_->size(); ++part) {
      const Index inputs = stream_inputs(part);
      const Index windows = options.keeps_tail ? ceil_div(inputs, options.seq_len) : inputs / options.seq_len;
      sizes.push_back(by_tokens ? 0 : windows);
      sizes.push_back(options.splits_by_position ? count_units((*parts_)[part].samples) : count(keys[part]));
    }
    const bool only_streams = std::ranges::all_of(sizes, [](Index size) { return size == 0; });
    const std::vector<Index> held = by_tokens && only_streams ? sizes : share_out(sizes);

    for (std::size_t part = 0; part < parts_->size(); ++part) {
      Split& own = splits_[part];
      own.samples = sizes[2 * part + 1];
      own.held_samples = held[2 * part + 1];
      // Stored runs depend on these labels, which count the streams too where there can be any.
      const std::size_t label = unit_ == Unit::pair ? part : 2 * part + 1;
      own.random = Random(options.seed).fork("held out").fork(static_cast<Index>(label));
      for (Index i = 0; i < count(keys[part]); ++i) {
        if (own.holds(i)) held_.insert(keys[part][i]);
      }

      const Index inputs = stream_inputs(part);
      const Index used = options.keeps_tail ? inputs : sizes[2 * part] * options.seq_len;
      const Index wanted = by_tokens ? share_of(inputs) : held[2 * part] * options.seq_len;
      if (wanted > 0 && inputs > 0) own.held_span = {std::max<Index>(used - wanted, 0), inputs + 1};
    }
  }

  [[nodiscard]] Index stream_inputs(std::size_t part) const {
    return std::max<Index>((*parts_)[part].stream.tokens() - 1, 0);
  }

  [[nodiscard]] Index share_of(Index total) const {
    return std::max<Index>(std::llround(options_->held_out * static_cast<double>(total)), 1);
  }

  /// For each part, the hashes that it is the first to have, in its order.
  std::vector<std::vector<std::uint64_t>> different_keys() {
    std::vector<std::vector<std::uint64_t>> keys(parts_->size());
    if (options_->splits_by_position) return keys;
    HashSet seen;
    for (std::size_t part = 0; part < keys.size(); ++part) {
      for_each_key((*parts_)[part].samples, [&](std::uint64_t key) {
        if (seen.insert(key)) keys[part].push_back(key);
      });
    }
    return keys;
  }

  /// How many are held out of each group of so many items.
  [[nodiscard]] std::vector<Index> share_out(const std::vector<Index>& sizes) const {
    const Index total = std::accumulate(sizes.begin(), sizes.end(), Index{0});
    const double asked = options_->held_out;
    const double held = asked < 1 ? static_cast<double>(share_of(total)) : asked;
    require(held < static_cast<double>(total), "cannot hold out ", held, " of the data's ", total,
            unit_ == Unit::pair ? " different prompts" : " different samples and windows",
            ", which leaves none to train on");
    return apportion(static_cast<Index>(held), sizes);
  }

  /// The documents at the held-out end of a stream may have copies before it, or in another part.
  void note_held_documents(std::size_t part) {
    const JoinedFiles& stream = (*parts_)[part].stream;
    const TokenSpan held = splits_[part].held_span;
    if (held.size() == 0) return;
    stream.for_each_document([&](TokenSpan document) {
      const Index offset = std::max<Index>(held.first + 1 - document.first, 0);
      if (offset >= document.size()) return;
      if (offset == 0 && document.size() <= longest_hashed) {
        excluded_.insert(reader_.hash(stream, document));
      } else {
        held_documents_.push_back({.stream = &stream, .span = document, .offset = offset});
      }
    });
  }

  void choose_samples(std::size_t part, PartChoice& choice) {
    const JoinedFiles& files = (*parts_)[part].samples;
    const auto is_chosen = [&](bool held_by_content) {
      const bool held =
          options_->splits_by_position ? splits_[part].holds(count(choice.samples)) : held_by_content;
      return held == options_->takes_held_out;
    };
    if (excluded_.empty() && held_.empty()) {
      for (Index left = count_units(files); left > 0; --left) choice.samples.push_back(is_chosen(false));
      return;
    }
    for_each_key(files, [&](std::uint64_t key) {
      const bool chosen = is_chosen(held_.contains(key));
      const bool excluded = chosen && excluded_.contains(key);
      if (excluded) ++choice.excluded_samples;
      choice.samples.push_back(chosen && !excluded);
    });
  }

  void choose_spans(std::size_t part, PartChoice& choice) {
    const JoinedFiles& stream = (*parts_)[part].stream;
    const TokenSpan held = splits_[part].held_span;
    choice.splits_stream = held.size() > 0;
    const TokenSpan trained{0, choice.splits_stream ? held.first + 1 : stream.tokens()};
    const TokenSpan side = options_->takes_held_out ? held : trained;
    if (side.size() == 0) return;
    choice.spans = without(side, held_out_spans(stream, side));
    choice.excluded_tokens = side.size();
    for (const TokenSpan& span : choice.spans) choice.excluded_tokens -= span.size();
  }

  /// The spans of `stream` that held-out data has too. Only those within `side` are sure to be found.
  std::vector<TokenSpan> held_out_spans(const JoinedFiles& stream, TokenSpan side) {
    std::vector<TokenSpan> found =
        PassageSearch(excluded_files_.stream, options_->vocabulary).find_in(stream);
    const bool avoids_held = !options_->takes_held_out && !held_.empty();
    const bool hashes = avoids_held || !excluded_.empty();
    if (!hashes && held_documents_.empty()) return found;
    stream.for_each_document([&](TokenSpan document) {
      if (document.first >= side.end) return;
      if (hashes && document.size() <= longest_hashed) {
        const std::uint64_t key = reader_.hash(stream, document);
        if (excluded_.contains(key) || (avoids_held && held_.contains(key))) found.push_back(document);
      }
      for (const HeldDocument& held : held_documents_) {
        const bool is_itself = held.stream == &stream && held.span.first == document.first;
        if (is_itself || held.span.size() != document.size()) continue;
        if (reader_.equal(*held.stream, held.span.first, stream, document.first, document.size()))
          found.push_back({document.first + held.offset, document.end});
      }
    });
    return found;
  }

  const std::vector<FilesByKind>* parts_;
  const DatasetOptions* options_;
  Unit unit_;
  TokenReader reader_;
  FilesByKind excluded_files_;
  std::vector<Split> splits_;
  HashSet held_;      ///< The samples that the split holds out.
  HashSet excluded_;  ///< Those of the excluded files, and the documents that are held out whole.
  std::vector<HeldDocument> held_documents_;  ///< The documents that are not in `excluded_`.
};

inline std::vector<PartChoice> choose_data(const std::vector<FilesByKind>& parts,
                                           const DatasetOptions& options, Unit unit) {
  HeldOut held_out(parts, options, unit);
  std::vector<PartChoice> choices;
  for (std::size_t part = 0; part < parts.size(); ++part) choices.push_back(held_out.choose(part));
  return choices;
}

}  // namespace megatrain::detail
