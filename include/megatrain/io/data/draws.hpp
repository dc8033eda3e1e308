// Decides which items each step of a run draws. An item is a row of a `Dataset`, or a pair of a
// `PairDataset`. The items come from the components of a mix, each of which is the files of one `MixPart`.
// Without a mix, all files are one component.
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

/// Checks the options, and returns the paths of each component of the mix.
inline std::vector<Paths> paths_by_component(const Paths& paths, const DatasetOptions& options) {
  require(!paths.empty(), "Dataset: no data files were given");
  for (const auto& [name, value] :
       {std::pair{"seq_len", options.seq_len}, std::pair{"batch_size", options.batch_size},
        std::pair{"vocabulary", options.vocabulary}}) {
    require(value > 0 && value <= std::numeric_limits<Token>::max(), "Dataset: ", name,
            " must be from 1 to 2^31 - 1, not ", value);
  }
  if (options.mix.empty()) return {paths};
  std::vector<Paths> components;
  auto next = paths.begin();
  for (const auto& [files, weight] : options.mix) {
    require(weight > 0 && std::isfinite(weight), "Dataset: a weight must be above 0, not ", weight);
    require(files >= 1 && files <= paths.end() - next, "Dataset: the mix has more files than were given");
    components.emplace_back(next, next + files);
    next += files;
  }
  require(next == paths.end(), "Dataset: the mix has fewer files than were given");
  return components;
}

/// Names some files in a message.
inline std::string describe_paths(const Paths& paths) {
  return paths.front().string() + (paths.size() > 1 ? concat(" and ", paths.size() - 1, " more") : "");
}

/// Returns whole numbers that are in proportion to `weights`, and add up to `total`. It rounds the running
/// sum instead of each number, so the errors cannot accumulate.
template <class Weight>
std::vector<Index> apportion(Index total, const std::vector<Weight>& weights) {
  const long double all = std::accumulate(weights.begin(), weights.end(), 0.0L);
  std::vector<Index> shares;
  long double so_far = 0;
  Index given = 0;
  for (const Weight weight : weights) {
    so_far += static_cast<long double>(weight);
    shares.push_back(std::llround(so_far / all * total) - given);
    given += shares.back();
  }
  return shares;
}

/// Computes any step's draws from the step's number alone, so it stores no order and has no state.
///
/// An epoch of the mix has as many draws as all components have items. Each component gets a quota of them,
/// by its weight. A component goes through its own items in epochs of its own, which are shorter or longer
/// than those of the mix unless its quota is its size.
class Draws {
 public:
  struct Draw {
    std::size_t component;
    Index item;  ///< Its number in that component.
    /// The random numbers of the component's epoch that the draw is in. There are none without shuffling.
    std::optional<Random> epoch{};
  };

  Draws() = default;

  /// `sizes` has the number of items in each of `components`.
  Draws(std::vector<Index> sizes, const std::vector<Paths>& components, DatasetOptions options)
      : options_(std::move(options)),
        sizes_(std::move(sizes)),
        total_(std::accumulate(sizes_.begin(), sizes_.end(), Index{0})) {
    std::vector<double> weights;
    for (const MixPart& component : options_.mix) weights.push_back(component.weight);
    quotas_ = sizes_;
    if (weights.empty() || options_.takes_held_out) return;  // Held-out items all count once.
    quotas_ = apportion(total_, weights);
    for (std::size_t i = 0; i < components.size(); ++i) {
      require(sizes_[i] > 0, describe_paths(components[i]),
              " has a weight, but too little data for one sequence");
      require(quotas_[i] > 0, "the weight of ", describe_paths(components[i]),
              " gives it none of an epoch's ", total_, " sequences; raise it");
    }
  }

  [[nodiscard]] Index steps_for_epochs(Index epochs) const {
    require(epochs >= 0 && epochs <= most_draws / total_, "Dataset: cannot run ", epochs, " epochs");
    if (options_.whole_epochs) return epochs * ceil_div(total_, options_.batch_size);
    return ceil_div(epochs * total_, options_.batch_size);
  }

  /// Steps count from 1. Where an epoch ends, the next one fills the step, unless the epochs are whole.
  [[nodiscard]] std::vector<Draw> of_step(Index step) const {
    require(step >= 1 && step <= most_draws / options_.batch_size, "Dataset: there is no step ", step,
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

  /// The evaluation batches together hold every item once, in order.
  [[nodiscard]] std::vector<Draw> of_evaluation(Index index) const {
    require(index >= 0 && index < steps_for_epochs(1), "Dataset: there is no evaluation batch ", index,
            " among ", steps_for_epochs(1));
    std::vector<Draw> draws;
    for (Index i = index * options_.batch_size; i < std::min((index + 1) * options_.batch_size, total_); ++i)
      draws.push_back(locate(i, sizes_));
    return draws;
  }

  /// Adds the components' quotas to a digest of the data, so that a change of the weights shows in it.
  [[nodiscard]] Random add_quotas_to(Random digest) const {
    if (quotas_.size() <= 1) return digest;
    for (const Index quota : quotas_) digest = digest.fork(quota);
    return digest;
  }

 private:
  static constexpr Index most_draws = Index{1} << 62;

  /// With the components laid end to end, in those sizes, returns the one that has `place`, and where.
  static Draw locate(Index place, const std::vector<Index>& sizes) {
    std::size_t component = 0;
    while (place >= sizes[component]) {
      place -= sizes[component];
      ++component;
    }
    return {component, place};
  }

  /// `number` counts the run's draws from 0. Stored runs depend on the labels of the random numbers.
  [[nodiscard]] Draw draw(Index number) const {
    // 1. Find whose turn it is. Each epoch of the mix shuffles the components' turns anew.
    const Random random(options_.seed);
    const Index mix_epoch = number / total_;
    Index place = number % total_;
    if (sizes_.size() > 1) place = permute(place, total_, random.fork("mix").fork(mix_epoch));
    const Draw turn = locate(place, quotas_);
    const std::size_t component = turn.component;

    // 2. Count that component's draws over the whole run, which gives its own epoch and its place in that.
    const Index own_number = mix_epoch * quotas_[component] + turn.item;
    const Index size = sizes_[component];
    if (!options_.shuffle) return {component, own_number % size};

    // 3. Each of the component's epochs shuffles its items anew.
    Random epoch = random.fork("data").fork(own_number / size);
    if (component > 0) epoch = epoch.fork(static_cast<Index>(component));
    return {component, permute(own_number % size, size, epoch.fork("rows")), epoch};
  }

  DatasetOptions options_;
  std::vector<Index> sizes_;   // For each component, its items.
  std::vector<Index> quotas_;  // For each component, its draws in an epoch of the mix.
  Index total_ = 0;
};

}  // namespace megatrain::detail
