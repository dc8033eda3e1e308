// All that the command knows of each objective. A new one is an entry here, and a kind of `Data`.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "training/data/data.hpp"
#include "training/options/options.hpp"

namespace command {

struct ObjectiveChoice {
  const char* name;
  std::unique_ptr<Data> (*open)(const std::vector<std::filesystem::path>&, const megatrain::DatasetOptions&,
                                const Options&);
  /// For the reports: its batch, and its own settings.
  std::string (*describe_batch)(Index size, Index seq_len, const Options&);

  /// Its records, and the units of --batch-size, are pairs. They fill up to two sequences each.
  bool takes_pairs = false;
  /// The run's folder keeps what it must know of the starting model.
  bool keeps_reference = false;
  /// The default --lr is divided by this.
  double gentleness = 1;
};

std::span<const ObjectiveChoice> objective_choices();

/// The one that --objective names.
const ObjectiveChoice& chosen_objective(const Options& options);

}  // namespace command
