// What a dataset is asked for, and what it tells of itself.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "megatrain/core/types.hpp"
#include "megatrain/io/data/picture.hpp"

namespace megatrain {

/// One component of a mix: the next `files` of a dataset's paths. They give a share of its rows in proportion
/// to `weight`.
struct MixPart {
  Index files = 1;
  double weight = 1;
};

struct DatasetOptions {
  Index seq_len = 1024;
  /// The rows in a step.
  Index batch_size = 8;
  /// The size of the model's vocabulary. A token that is not below it is refused.
  Index vocabulary = 0;
  /// Without it, windows and samples come in the order of the files, and rows of samples hold more padding.
  bool shuffle = true;
  std::uint64_t seed = 0;
  /// Without a mix, every row counts alike. With one, an epoch keeps its length: a component with too few
  /// rows for its weight is repeated, and one with too many goes on in the next epoch.
  std::vector<MixPart> mix{};
  /// How many samples and windows to leave out: a share of them if it is below 1, and else their number. The
  /// seed picks the samples, and the windows are those at the end. Copies of a sample count as one and stay
  /// on one side, and so do pairs with the same prompt.
  double held_out = 0;
  bool takes_held_out = false;  ///< The dataset has just what `held_out` leaves out, instead of the rest.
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

/// What one epoch holds. All epochs hold the same, unless the data is mixed by weight.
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
  ImageSummary images{};         ///< Those of the samples that are kept. Their tokens are among `tokens`.
};

}  // namespace megatrain
