// The options of the objectives that learn from labels and from rewards. docs/rewards.md gives their meaning.
#pragma once

#include <optional>
#include <vector>

#include "training/support/text.hpp"

namespace command {

class OptionSet;

struct KtoOptions {
  double beta = 0.1;  ///< --kto-beta.
  double desirable_weight = 1;
  double undesirable_weight = 1;

  bool operator==(const KtoOptions&) const = default;
};

struct GrpoOptions {
  Words rewards{};  ///< --reward. The path of a file is absolute here.
  std::vector<double> reward_weights{};
  Index generations = 8;
  Index updates_per_batch = 1;
  double kl_beta = 0;
  double clip_ratio = 0.2;
  std::optional<double> clip_ratio_high{};

  bool operator==(const GrpoOptions&) const = default;
};

/// A value of --reward begins with this if it stands for a function of the Python program that started the
/// run.
inline constexpr const char* reward_of_caller = "<python>:";

void declare_kto_options(OptionSet& set, KtoOptions& kto);
void declare_grpo_options(OptionSet& set, GrpoOptions& grpo);

}  // namespace command
