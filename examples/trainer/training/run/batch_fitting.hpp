// Fits --seq-len and --batch-size to the data, where they were not typed.
//
// 1. The length grows until no sample is cut, and the batch shrinks so that a step keeps about its tokens.
// 2. For a small data set, the batch shrinks until an epoch has about 50 steps. The length then
//    shrinks toward the longest sample, which changes only how samples are packed, and no sample's loss.
//
// The first step needs only the samples' lengths. The second needs the data opened, since only that tells how
// much is left to train on, and in how many rows.
#pragma once

#include <functional>

#include "megatrain/io/data/data_lengths.hpp"
#include "training/model/model_source.hpp"
#include "training/options/options.hpp"

namespace command {

struct LengthsOfData {
  megatrain::DataLengths training{};
  megatrain::DataLengths held_out{};  ///< Of --eval-data, or of all that `eval` scores.
};

struct SizeOfData {
  Index tokens = 0;
  Index rows = 0;  ///< Or pairs.
};

/// `open` opens the data with the batch that `options` has at that moment. Its last call is with the final
/// batch. Throws `UsageError` if a sample is longer than the model's positions and no length was typed.
void fit_batch(Options& options, const ModelSource& model, const LengthsOfData& lengths,
               const std::function<SizeOfData()>& open);

/// Step 1 alone, from the batch that `options` has: for a resumed run that gets longer samples.
void lengthen_batch(Options& options, const ModelSource& model, const LengthsOfData& lengths);

}  // namespace command
