// All that the program knows of each objective. A new objective is a kind of `Data` and an entry in
// objectives.cpp.
#pragma once

#include <memory>
#include <string>

#include "training/data/data.hpp"
#include "training/options/options.hpp"

namespace command {

struct ObjectiveTraits {
  std::unique_ptr<Data> (*open)(const DataSource&, const ObjectiveOptions&) = nullptr;
  /// Returns a line for the user on the batch and on the objective's own settings.
  std::string (*describe_batch)(Index batch_size, Index seq_len, const ObjectiveOptions&) = nullptr;

  /// Whether the records, and so the units of --batch-size, are pairs. A pair fills up to two sequences.
  bool takes_pairs = false;
  /// Whether the data has a reference, which the run's folder then stores.
  bool keeps_reference = false;
  /// The default learning rate is divided by this.
  double learning_rate_divisor = 1;
};

const ObjectiveTraits& traits_of(ObjectiveKind kind);

// The kinds of data, which sft.cpp and dpo.cpp define.
std::unique_ptr<Data> open_for_sft(const DataSource& source, const ObjectiveOptions& options);
std::unique_ptr<Data> open_for_dpo(const DataSource& source, const ObjectiveOptions& options);

}  // namespace command
