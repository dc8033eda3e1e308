// Which item each place of a run draws. Items are rows or pairs.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <filesystem>
#include <limits>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/core/error.hpp"
#include "megatrain/core/view.hpp"
#include "megatrain/io/data/dataset_options.hpp"
#include "megatrain/io/data/permutation.hpp"

namespace megatrain::detail {

using Paths = std::vector<std::filesystem::path>;

/// Checks the options, and gives the paths of each part of the mix.
inline std::vector<Paths> parts_of(const Paths& paths, const DatasetOptions& options) {
  require(!paths.empty(), "Dataset: no data files were given");
  for (const auto& [name, value] :
       {std::pair{"seq_len", options.seq_len}, std::pair{"batch_size", options.batch_size},
        std::pair{"vocabulary", options.vocabulary}}) {
    require(value > 0 && value <= std::numeric_limits<Token>::max(), "Dataset: ", name,
            " must be from 1 to 2^31 - 1, not ", value);
  }
  if (options.mix.empty()) return {paths};
  std::vector<Paths> parts;
  auto next = paths.begin();
  for (const auto& [files, weight] : options.mix) {
    require(weight > 0 && std::isfinite(weight), "Dataset: a weight must be above 0, not ", weight);
    require(files >= 1 && files <= paths.end() - next, "Dataset: the mix has more files than were given");
    parts.emplace_back(next, next + files);
    next += files;
  }
  require(next == paths.end(), "Dataset: the mix has fewer files than were given");
  return parts;
}

inline std::string name_of(const Paths& paths) {
  return paths.front().string() + (paths.size() > 1 ? concat(" and ", paths.size() - 1, " more") : "");
}

/// Whole numbers in proportion to `weights`, which add up to `total`.
template <class Weight>
std::vector<Index> apportion(Index total, const std::vector<Weight>& weights) {
  const long double all = std::accumulate(weights.begin(), weights.end(), 0.0L);
  std::vector<Index> shares;
  long double so_far = 0;
  Index given = 0;
  for (const Weight weight : weights) {
    shares.push_back(std::llround((so_far += static_cast<long double>(weight)) / all * total) - given);
    given += shares.back();
  }
  return shares;
}

/// Numbers the items of all epochs.
class Draws {
 public:
  struct Draw {
    std::size_t part;
    Index item;
    std::optional<Random> epoch{};  ///< If it is shuffled.
  };

  Draws() = default;

  /// `sizes` are the items of each of `parts`.
  Draws(std::vector<Index> sizes, const std::vector<Paths>& parts, DatasetOptions options)
      : options_(std::move(options)),
        sizes_(std::move(sizes)),
        total_(std::accumulate(sizes_.begin(), sizes_.end(), Index{0})) {
    std::vector<double> weights;
    for (const MixPart& part : options_.mix) weights.push_back(part.weight);
    const bool weighs = !weights.empty() && !options_.takes_held_out;
    quotas_ = weighs ? apportion(total_, weights) : sizes_;
    for (std::size_t i = 0; weighs && i < parts.size(); ++i) {
      require(sizes_[i] > 0, name_of(parts[i]), " has a weight, but too little data for one sequence");
      require(quotas_[i] > 0, "the weight of ", name_of(parts[i]), " gives it none of an epoch's ", total_,
              " sequences; raise it");
    }
  }

  [[nodiscard]] Index steps_for_epochs(Index epochs) const {
    require(epochs >= 0 && epochs <= most / total_, "Dataset: cannot run ", epochs, " epochs");
    if (options_.whole_epochs) return epochs * ceil_div(total_, options_.batch_size);
    return ceil_div(epochs * total_, options_.batch_size);
  }

  /// Steps count from 1. Where an epoch ends, the next one fills the step, unless the epochs are whole.
  [[nodiscard]] std::vector<Draw> of_step(Index step) const {
    require(step >= 1 && step <= most / options_.batch_size, "Dataset: there is no step ", step,
            "; steps count from 1");
    Index first = (step - 1) * options_.batch_size;
    Index size = options_.batch_size;
    if (options_.whole_epochs) {
      const Index epoch = (step - 1) / steps_for_epochs(1);
      const Index place = (step - 1) % steps_for_epochs(1) * options_.batch_size;
      first = epoch * total_ + place;
      size = std::min(size, total_ - place);
    }
    std::vector<Draw> draws;
    for (Index slot = 0; slot < size; ++slot) draws.push_back(draw(first + slot));
    return draws;
  }

  /// All of them together hold every item once.
  [[nodiscard]] std::vector<Draw> of_evaluation(Index index) const {
    require(index >= 0 && index < steps_for_epochs(1), "Dataset: there is no evaluation batch ", index,
            " among ", steps_for_epochs(1));
    std::vector<Draw> draws;
    for (Index i = index * options_.batch_size; i < std::min((index + 1) * options_.batch_size, total_); ++i)
      draws.push_back(locate(i, sizes_));
    return draws;
  }

  /// Adds what the weights change.
  [[nodiscard]] Random mark(Random digest) const {
    for (const Index quota : quotas_) digest = quotas_.size() > 1 ? digest.fork(quota) : digest;
    return digest;
  }

 private:
  static constexpr Index most = Index{1} << 62;

  static Draw locate(Index place, const std::vector<Index>& sizes) {
    std::size_t part = 0;
    while (place >= sizes[part]) place -= sizes[part++];
    return {part, place};
  }

  [[nodiscard]] Draw draw(Index number) const {
    const Random random(options_.seed);
    const Index round = number / total_, place = number % total_;
    const auto [part, turn, none] =
        locate(sizes_.size() > 1 ? permute(place, total_, random.fork("mix").fork(round)) : place, quotas_);
    const Index own = round * quotas_[part] + turn, size = sizes_[part];
    if (!options_.shuffle) return {part, own % size};
    Random epoch = random.fork("data").fork(own / size);
    if (part > 0) epoch = epoch.fork(static_cast<Index>(part));
    return {part, permute(own % size, size, epoch.fork("rows")), epoch};
  }

  DatasetOptions options_;
  std::vector<Index> sizes_, quotas_;
  Index total_ = 0;
};

}  // namespace megatrain::detail
