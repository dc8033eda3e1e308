// What a dataset is asked for, and what it tells of itself.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "megatrain/core/types.hpp"

namespace megatrain {

/// The next `files` of a dataset's paths, which give a share of its rows in proportion to `weight`.
struct MixPart {
  Index files = 1;
  double weight = 1;
};

struct DatasetOptions {
  Index seq_len = 1024;
  /// Rows in a step.
  Index batch_size = 8;
  /// The model's. A token that is not below it is refused.
  Index vocabulary = 0;
  /// Without it, windows and samples come in the order of the files, and rows of samples hold more padding.
  bool shuffle = true;
  std::uint64_t seed = 0;
  /// Empty if every row counts alike. An epoch keeps its length, so parts are repeated, or go on in the next.
  std::vector<MixPart> mix{};
  /// Below 1 a share of the samples and windows, and else their number, to leave out. The seed picks the
  /// samples; the windows are the last. Copies of a sample count as one and stay on one side, and so do
  /// pairs with the same prompt.
  double held_out = 0;
  bool takes_held_out = false;  ///< The dataset has just those instead.
  /// Picks each held-out sample or pair by its position alone, as version 0.1 did, so that a run of that
  /// version keeps its split. Copies of held-out samples may then be trained on.
  bool splits_by_position = false;
  /// Files of held-out data. Their samples and documents, and pairs with their prompts, are left out of the
  /// dataset, whichever of its files has them.
  std::vector<std::filesystem::path> exclude{};
  /// The tokens after a stream's last whole window get a padded row, instead of being unused.
  bool keeps_tail = false;
  /// An epoch's last batch has only the rows that are left, instead of being filled from the next epoch.
  bool whole_epochs = false;
};

/// What one epoch holds. All hold the same, unless they are mixed by weight.
struct DatasetSummary {
  Index rows = 0;           ///< Windows and packed rows together.
  Index windows = 0;        ///< Rows cut from streams.
  Index unused_tokens = 0;  ///< The end of the streams, too short for another window.
  Index samples = 0;        ///< Samples kept, the truncated ones included.
  Index truncated = 0;      ///< Samples that lose their end to `seq_len` and keep a target.
  Index dropped = 0;        ///< Samples with no target within `seq_len`.
  Index tokens = 0;         ///< Input tokens, without padding.
  Index targets = 0;
  Index padding = 0;
  Index dropped_for_length = 0;  ///< Those of the dropped samples that a longer `seq_len` would keep.
  Index cut_targets = 0;         ///< The targets that truncating and dropping samples for their length loses.
  Index needed_length = 0;       ///< The shortest `seq_len` that cuts no sample.
  Index excluded_samples = 0;    ///< Samples that are left out because held-out data has them too.
  Index excluded_tokens = 0;     ///< Tokens of streams that are left out for the same reason.
};

}  // namespace megatrain
