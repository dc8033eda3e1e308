// What a caller asks of this folder: the token files behind some names.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "training/options/preparation.hpp"
#include "training/stored/stored_run.hpp"
#include "training/support/files.hpp"

namespace command {

/// The role decides which split of a data set is read.
enum class DataRole : std::uint8_t { training, held_out };

/// What the records of some data are. Each objective takes one kind.
enum class RecordKind : std::uint8_t {
  samples,   ///< Text, or samples with their targets.
  pairs,     ///< A chosen and a rejected answer to one prompt.
  labelled,  ///< An answer that is marked as desirable or not.
  prompts,   ///< A prompt that the model is to answer.
};

struct DataRequest {
  /// Each name is a file, a folder, a glob or a Hugging Face data set.
  std::vector<std::string> names{};
  DataRole role = DataRole::training;
  /// Whether each name must get token files of its own, as it must to be weighted or reported by itself.
  bool keeps_names_apart = false;
  /// The files behind these names are left out of the training data.
  std::vector<std::string> held_out_names{};
  /// The files and folders that the run writes, which are never data. Empty paths are ignored.
  Paths outputs{};
  PreparationOptions preparation{};
  /// What the data must hold. If it is empty, samples and pairs will both do.
  std::optional<RecordKind> wanted{};
  const StoredRun* resumed = nullptr;  ///< The run that is being resumed, or null.
};

}  // namespace command
