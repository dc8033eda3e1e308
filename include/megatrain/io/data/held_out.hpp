// Decides which samples and which spans of the streams a dataset has, so that nothing that is held out is
// also trained on. It goes by content, and never by a file's name:
//
// - A sample or a document is known by a hash of its tokens, without the mask. So it is the same in any file
//   and format, and a sample is the same as a document with its tokens.
// - A sample's pictures count too, so the same text with another picture is another sample.
// - A preference pair is known by its prompt, and so is an answer with a label.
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
#include "megatrain/io/data/draws.hpp"

namespace megatrain::detail {

/// What is held out or trained on as a whole.
enum class Unit : std::uint8_t { sample, pair, answer };

/// What a dataset has of one component of its mix.
struct ComponentChoice {
  std::vector<bool> samples{};     ///< For each sample or pair, whether the dataset has it.
  std::vector<TokenSpan> spans{};  ///< The spans of the stream that the dataset has, ascending.
  bool splits_stream = false;      ///< Whether the stream's end is held out.
  Index excluded_samples = 0;      ///< See `DatasetSummary` for these two.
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

/// Two things keep data out of a dataset. The *split* holds out a share of the dataset's own files
/// (`DatasetOptions::held_out`), and the *excluded* files are held-out data from elsewhere (`exclude`). The
/// constructor collects the hashes of both, which are called keys here. `choose` then applies them.
class HeldOut {
 public:
  /// `components` and `options` must outlive it.
  HeldOut(const std::vector<FilesByKind>& components, const DatasetOptions& options, Unit unit)
      : components_(&components),
        options_(&options),
        unit_(unit),
        reader_(options.vocabulary),
        excluded_files_(options.exclude),
        splits_(components.size()) {
    for (const FilesByKind& component : components) check_kind(component);
    check_kind(excluded_files_);
    for_each_key(excluded_files_.samples, [&](std::uint64_t key) { excluded_.insert(key); });
    excluded_files_.stream.for_each_document([&](TokenSpan document) {
      if (document.size() <= longest_hashed) excluded_.insert(reader_.hash(excluded_files_.stream, document));
    });
    if (options.held_out == 0) return;
    split();
    if (options.takes_held_out || options.splits_by_position) return;
    for (std::size_t component = 0; component < components.size(); ++component)
      note_held_documents(component);
  }

  /// Returns what the dataset has of one component of the mix.
  ComponentChoice choose(std::size_t component) {
    ComponentChoice choice;
    choose_samples(component, choice);
    choose_spans(component, choice);
    return choice;
  }

 private:
  /// A longer document, such as a whole shard of a corpus, is compared and not hashed, since a comparison
  /// ends at the first difference.
  static constexpr Index longest_hashed = Index{1} << 20;

  /// What `held_out` takes of one component.
  struct Split {
    Index samples = 0;  ///< Copies count as one, unless the split is by position.
    Index held_samples = 0;
    Random random{0};
    /// The held-out end of the stream, which may be empty. Its first token is also the last target that is
    /// trained on.
    TokenSpan held_span{};

    [[nodiscard]] bool holds_out(Index sample) const {
      return held_samples > 0 && permute(sample, samples, random) < held_samples;
    }
  };

  /// A document that is held out from `offset` on.
  struct HeldDocument {
    const JoinedFiles* stream;
    TokenSpan span;
    Index offset;
  };

  /// The samples of a unit.
  [[nodiscard]] Index stride() const { return unit_ == Unit::pair ? 2 : 1; }

  [[nodiscard]] Index count_units(const JoinedFiles& files) const {
    Index samples = 0;
    for (const TokenFile& file : files.files()) samples += file.samples();
    return samples / stride();
  }

  void check_kind(const FilesByKind& component) const {
    if (unit_ != Unit::pair) return;
    for (const JoinedFiles* kind : {&component.stream, &component.samples}) {
      for (const TokenFile& file : kind->files()) {
        require(file.samples() > 0 && file.samples() % 2 == 0, file.path().native(),
                " does not hold pairs of samples");
      }
    }
  }

  /// Calls `visit` with the hash of each sample, or of the prompt of each pair or answer.
  template <class Visit>
  void for_each_key(const JoinedFiles& files, Visit visit) {
    files.for_each_sample(stride(), [&](const TokenFile& file, Index sample, TokenSpan span) {
      if (unit_ != Unit::sample) span.end = span.first + prompt_length(file, sample);
      visit(reader_.hash(files, span));
    });
  }

  /// Fills `splits_` and `held_`. Each component's windows and samples give their share of what is held out.
  void split() {
    const DatasetOptions& options = *options_;
    const double asked = options.held_out;
    require(asked >= 0 && (asked < 1 || asked == std::floor(asked)),
            "what is held out must be a share below 1 or a whole number, not ", asked);
    // A stream that need not end with a whole window can give its share exactly, however short it is.
    const bool by_tokens = options.keeps_tail && asked < 1;
    const std::vector<std::vector<std::uint64_t>> keys = different_keys();

    // 1. Count the items. Entry 2 c has the windows of component c, and entry 2 c + 1 its samples.
    std::vector<Index> sizes;
    for (std::size_t component = 0; component < components_->size(); ++component) {
      const Index inputs = stream_inputs(component);
      const Index windows = options.keeps_tail ? ceil_div(inputs, options.seq_len) : inputs / options.seq_len;
      sizes.push_back(by_tokens ? 0 : windows);
      sizes.push_back(options.splits_by_position ? count_units((*components_)[component].samples)
                                                 : count(keys[component]));
    }

    // 2. Decide how many items of each entry are held out.
    const bool only_streams = std::ranges::all_of(sizes, [](Index size) { return size == 0; });
    const std::vector<Index> held = by_tokens && only_streams ? sizes : share_out(sizes);

    // 3. Pick that many samples at random, and that many windows from the stream's end.
    for (std::size_t component = 0; component < components_->size(); ++component) {
      Split& own = splits_[component];
      own.samples = sizes[2 * component + 1];
      own.held_samples = held[2 * component + 1];
      // Stored runs depend on these labels, which count the streams too where there can be any.
      const std::size_t label = unit_ == Unit::pair ? component : 2 * component + 1;
      own.random = Random(options.seed).fork("held out").fork(static_cast<Index>(label));
      for (Index i = 0; i < count(keys[component]); ++i) {
        if (own.holds_out(i)) held_.insert(keys[component][i]);
      }

      const Index inputs = stream_inputs(component);
      const Index used = options.keeps_tail ? inputs : sizes[2 * component] * options.seq_len;
      const Index wanted = by_tokens ? share_of(inputs) : held[2 * component] * options.seq_len;
      if (wanted > 0 && inputs > 0) own.held_span = {std::max<Index>(used - wanted, 0), inputs + 1};
    }
  }

  /// The last token of a stream is only a target.
  [[nodiscard]] Index stream_inputs(std::size_t component) const {
    return std::max<Index>((*components_)[component].stream.tokens() - 1, 0);
  }

  [[nodiscard]] Index share_of(Index total) const {
    return std::max<Index>(std::llround(options_->held_out * static_cast<double>(total)), 1);
  }

  /// Returns for each component the keys that no earlier sample has, in the order of its samples.
  std::vector<std::vector<std::uint64_t>> different_keys() {
    std::vector<std::vector<std::uint64_t>> keys(components_->size());
    if (options_->splits_by_position) return keys;
    HashSet seen;
    for (std::size_t component = 0; component < keys.size(); ++component) {
      for_each_key((*components_)[component].samples, [&](std::uint64_t key) {
        if (seen.insert(key)) keys[component].push_back(key);
      });
    }
    return keys;
  }

  /// `sizes` has the items of several sets. Returns how many are held out of each.
  [[nodiscard]] std::vector<Index> share_out(const std::vector<Index>& sizes) const {
    const Index total = std::accumulate(sizes.begin(), sizes.end(), Index{0});
    const double asked = options_->held_out;
    const double held = asked < 1 ? static_cast<double>(share_of(total)) : asked;
    require(held < static_cast<double>(total), "cannot hold out ", held, " of the data's ", total,
            unit_ != Unit::sample ? " different prompts" : " different samples and windows",
            ", which leaves none to train on");
    return apportion(static_cast<Index>(held), sizes);
  }

  /// The documents at the held-out end of a stream may have copies before it, or in another component.
  void note_held_documents(std::size_t component) {
    const JoinedFiles& stream = (*components_)[component].stream;
    const TokenSpan held = splits_[component].held_span;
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

  void choose_samples(std::size_t component, ComponentChoice& choice) {
    const JoinedFiles& files = (*components_)[component].samples;
    const auto is_chosen = [&](bool held_by_content) {
      const bool held = options_->splits_by_position ? splits_[component].holds_out(count(choice.samples))
                                                     : held_by_content;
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

  void choose_spans(std::size_t component, ComponentChoice& choice) {
    const JoinedFiles& stream = (*components_)[component].stream;
    const TokenSpan held = splits_[component].held_span;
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

  const std::vector<FilesByKind>* components_;
  const DatasetOptions* options_;
  Unit unit_;
  TokenReader reader_;
  FilesByKind excluded_files_;
  std::vector<Split> splits_;
  HashSet held_;      ///< The keys of the samples that the split holds out.
  HashSet excluded_;  ///< The keys of the excluded files, and of the documents that are held out whole.
  std::vector<HeldDocument> held_documents_;  ///< The held-out documents that have no key in `excluded_`.
};

inline std::vector<ComponentChoice> choose_data(const std::vector<FilesByKind>& components,
                                                const DatasetOptions& options, Unit unit) {
  HeldOut held_out(components, options, unit);
  std::vector<ComponentChoice> choices;
  for (std::size_t component = 0; component < components.size(); ++component)
    choices.push_back(held_out.choose(component));
  return choices;
}

}  // namespace megatrain::detail
