// The data that a run trains on and is evaluated on. Training and planning open it in the same way.
#pragma once

#include <memory>
#include <set>
#include <string>

#include "training/data/data.hpp"
#include "training/events/listener.hpp"
#include "training/generation/sample_prompts.hpp"
#include "training/options/options.hpp"
#include "training/support/notes.hpp"
#include "training/tokens/token_notes.hpp"
#include "training/workload/workload.hpp"

namespace command {

struct Datasets {
  std::unique_ptr<Data> training{};  ///< Is null without --data, which only a plan and `--steps 0` allow.
  std::unique_ptr<Data> held_out{};  ///< Is null without --eval-data or --eval-split.
  std::unique_ptr<SamplePrompts> sample_prompts{};  ///< Is null without --sample-prompts.
  TokenNotes token_notes{};              ///< What the training files say of how they were tokenized.
  std::set<std::string> cached_files{};  ///< The files in the token cache that either of the two reads.
  /// Notes by which a resume opens the data in the same way. Each name begins with "remembered ", which keeps
  /// it out of the comparison of two runs.
  Notes remembered{};

  /// Returns whether the training data is text whose bytes are its tokens.
  [[nodiscard]] bool is_byte_level() const { return training && training->byte_level(); }
};

/// The data, and what follows from it.
struct FittedRun {
  Workload workload;  ///< Has the batch that suits the data, and the model as adapted to the data.
  Datasets data{};
  Index steps = 0;  ///< The length of the whole run, or 0 without training data.
};

/// Finds the data, tokenizes what is not in the cache, and fits the batch to it. Tokenizing can take long.
FittedRun fit_to_data(const Options& options, const Workload& workload, Listener& listener);

}  // namespace command
