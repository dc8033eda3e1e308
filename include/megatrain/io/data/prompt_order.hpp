// Decides which prompts each step takes, for an objective that learns from the model's own answers.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "megatrain/io/data/content_search.hpp"
#include "megatrain/io/data/draws.hpp"

namespace megatrain {

/// Shuffles, mixes and splits a list of prompts as a `Dataset` does its samples, and names them by their
/// places in that list. It stores none of their tokens. Copies of a prompt are all held out, or none is.
///
///   const PromptOrder order(prompts, {.batch_size = 32, .seed = 1});
///   for (const Index number : order.of_step(1)) ...
///
/// `batch_size` counts prompts, and so does each `MixPart::files`. The options for files and lengths are not
/// read.
class PromptOrder {
 public:
  using Prompts = std::vector<std::span<const Token>>;

  /// Any prompt that is also among the `excluded` ones is left out.
  PromptOrder(const Prompts& prompts, const DatasetOptions& options, const Prompts& excluded = {}) {
    detail::require(!prompts.empty() && options.batch_size > 0,
                    "an order needs prompts, and a batch size above 0");
    const std::vector<Index> sizes = sizes_of_components(detail::count(prompts), options);
    std::vector<std::uint64_t> keys;
    for (const std::span<const Token> prompt : prompts) keys.push_back(key_of(prompt));
    const detail::HashSet held = held_out_keys(keys, sizes, options);
    detail::HashSet elsewhere;
    for (const std::span<const Token> prompt : excluded) elsewhere.insert(key_of(prompt));

    std::vector<Index> chosen_sizes;
    std::vector<detail::Paths> names;
    Index number = 0;
    for (const Index size : sizes) {
      firsts_.push_back(detail::count(numbers_));
      for (const Index end = number + size; number < end; ++number) {
        const std::uint64_t key = view_of(keys)[number];
        if (held.contains(key) != options.takes_held_out) continue;
        if (elsewhere.contains(key)) {
          ++excluded_;
        } else {
          numbers_.push_back(number);
          digest_ = digest_.fork(static_cast<Index>(key));
        }
      }
      chosen_sizes.push_back(detail::count(numbers_) - firsts_.back());
      names.push_back({detail::concat("part ", firsts_.size(), " of the data")});
    }
    detail::require(
        !numbers_.empty(),
        "the held-out data has all of the prompts, so nothing is left to train on; hold out other "
        "prompts, or a share of these");
    draws_ = detail::Draws(chosen_sizes, names, options);
    digest_ = draws_.add_quotas_to(digest_);
  }

  /// The prompts that it has, in ascending order.
  [[nodiscard]] const std::vector<Index>& numbers() const { return numbers_; }
  /// How many prompts were left out because they are among the excluded ones.
  [[nodiscard]] Index excluded() const { return excluded_; }
  /// A hash of the tokens of the prompts that it has, and of the weights of the mix.
  [[nodiscard]] std::uint64_t fingerprint() const { return digest_.bits(0); }

  /// Steps count from 1, and the batches of an evaluation from 0. Those together have every prompt once.
  [[nodiscard]] std::vector<Index> of_step(Index step) const { return numbers_of(draws_.of_step(step)); }
  [[nodiscard]] Index evaluation_batches() const { return draws_.steps_for_epochs(1); }
  [[nodiscard]] std::vector<Index> of_evaluation(Index index) const {
    return numbers_of(draws_.of_evaluation(index));
  }

 private:
  static std::uint64_t key_of(std::span<const Token> prompt) {
    Random hash(0);
    for (const Token token : prompt) hash = hash.fork(token);
    return hash.bits(0);
  }

  static std::vector<Index> sizes_of_components(Index prompts, const DatasetOptions& options) {
    if (options.mix.empty()) return {prompts};
    std::vector<Index> sizes;
    for (const auto& [size, weight] : options.mix) {
      detail::require(size > 0 && weight > 0 && std::isfinite(weight), "a part of a mix cannot have ", size,
                      " prompts and the weight ", weight);
      sizes.push_back(size);
    }
    detail::require(std::accumulate(sizes.begin(), sizes.end(), Index{0}) == prompts,
                    "the parts of the mix do not add up to the ", prompts, " prompts");
    return sizes;
  }

  /// Each component gives its share of the different prompts that are held out, and the seed picks them.
  static detail::HashSet held_out_keys(const std::vector<std::uint64_t>& keys,
                                       const std::vector<Index>& sizes, const DatasetOptions& options) {
    const double asked = options.held_out;
    detail::HashSet held;
    if (asked == 0) return held;
    detail::require(asked > 0 && (asked < 1 || asked == std::floor(asked)),
                    "what is held out must be a share below 1 or a whole number, not ", asked);

    // 1. List the different keys, component after component.
    detail::HashSet seen;
    std::vector<std::uint64_t> different;
    std::vector<Index> different_counts;
    auto key = keys.begin();
    for (const Index size : sizes) {
      const Index before = detail::count(different);
      for (const auto end = key + size; key != end; ++key) {
        if (seen.insert(*key)) different.push_back(*key);
      }
      different_counts.push_back(detail::count(different) - before);
    }

    // 2. Pick from each.
    const auto total = static_cast<double>(different.size());
    const double wanted = asked < 1 ? std::max(std::round(asked * total), 1.0) : asked;
    detail::require(wanted < total, "cannot hold out ", wanted, " of the data's ", total,
                    " different prompts, which leaves none to train on");
    const std::vector<Index> shares = detail::apportion(static_cast<Index>(wanted), different_counts);
    Index first = 0;
    for (std::size_t component = 0; component < sizes.size(); ++component) {
      const Random random = Random(options.seed).fork("held out").fork(static_cast<Index>(component));
      for (Index pick = 0; pick < shares[component]; ++pick)
        held.insert(view_of(different)[first + detail::permute(pick, different_counts[component], random)]);
      first += different_counts[component];
    }
    return held;
  }

  [[nodiscard]] std::vector<Index> numbers_of(const std::vector<detail::Draws::Draw>& draws) const {
    std::vector<Index> numbers;
    for (const detail::Draws::Draw& draw : draws)
      numbers.push_back(view_of(numbers_)[firsts_[draw.component] + draw.item]);
    return numbers;
  }

  std::vector<Index> numbers_;
  std::vector<Index> firsts_;  // For each component of the mix, the place of its first prompt in `numbers_`.
  detail::Draws draws_;
  Index excluded_ = 0;
  Random digest_{0};
};

}  // namespace megatrain
