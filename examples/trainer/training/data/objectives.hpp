// All that the program knows of each objective. A new objective is a kind of `Data` and an entry in
// objectives.cpp.
#pragma once

#include <memory>
#include <string>

#include "training/data/data.hpp"
#include "training/options/options.hpp"
#include "training/tokens/data_request.hpp"

namespace command {

struct ObjectiveTraits {
  std::unique_ptr<Data> (*open)(const DataSource&, const ObjectiveOptions&) = nullptr;
  /// Returns a line for the user on the batch and on the objective's own settings.
  std::string (*describe_batch)(Index batch_size, Index seq_len, const ObjectiveOptions&) = nullptr;

  /// What the records are. For plain samples, --batch-size counts the sequences into which they are packed.
  /// Otherwise it counts the records, and a step has as many sequences as those need.
  RecordKind records = RecordKind::samples;
  /// Whether the data has a reference, which the run's folder then stores.
  bool keeps_reference = false;
  /// The default learning rate is divided by this.
  double learning_rate_divisor = 1;
};

const ObjectiveTraits& traits_of(const ObjectiveOptions& options);

/// Returns how often the model answers each prompt, under an objective whose records are prompts.
Index answers_per_prompt(const ObjectiveOptions& options);

/// Returns what --batch-size counts for such records, as in "pair".
const char* unit_of_batch(RecordKind records);

// The kinds of data, each of which has a file of its name.
std::unique_ptr<Data> open_for_sft(const DataSource& source, const ObjectiveOptions& options);
std::unique_ptr<Data> open_for_dpo(const DataSource& source, const ObjectiveOptions& options);
std::unique_ptr<Data> open_for_kto(const DataSource& source, const ObjectiveOptions& options);
std::unique_ptr<Data> open_for_grpo(const DataSource& source, const ObjectiveOptions& options);
std::unique_ptr<Data> open_for_on_policy(const DataSource& source, const ObjectiveOptions& options);

}  // namespace command
