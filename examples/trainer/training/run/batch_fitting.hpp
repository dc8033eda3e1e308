// Fits --seq-len and --batch-size to the data, where they were not typed.
//
// 1. The length grows until no sample is cut, and the batch shrinks so that a step keeps about its tokens.
// 2. For a small data set, the batch shrinks until an epoch has about 50 steps. The length then shrinks
//    toward the longest sample, which changes only how samples are packed, and no sample's loss.
//
// The first step needs only the samples' lengths. The second needs the data opened, since only that tells how
// much is left to train on, and in how many rows.
#pragma once

#include <functional>

#include "megatrain/io/data/data_lengths.hpp"
#include "training/run/batch_defaults.hpp"

namespace command {

inline constexpr Index usual_steps_per_epoch = 50;

struct LengthsOfData {
  megatrain::DataLengths training{};
  megatrain::DataLengths held_out{};  ///< The lengths in --eval-data, or in all that an evaluation scores.
  /// A length that the objective would fill, as far as the model has positions for it. It may be 0.
  Index wanted = 0;
};

struct SizeOfData {
  Index tokens = 0;
  Index rows = 0;  ///< Counts what --batch-size does.
};

/// Takes both steps, starting from `batch` and aiming at `steps_per_epoch`. It calls `open` to open the data
/// with each batch that it tries, and last with the one that it returns.
BatchSpec fit_batch(BatchSpec batch, const BatchRules& rules, const LengthsOfData& lengths,
                    Index steps_per_epoch, const std::function<SizeOfData(const BatchSpec&)>& open,
                    Listener& listener);

/// Takes the first step alone. Throws `UsageError` if a sample is longer than the model's positions.
BatchSpec lengthen_batch(BatchSpec batch, const BatchRules& rules, const LengthsOfData& lengths,
                         Listener& listener);

}  // namespace command
