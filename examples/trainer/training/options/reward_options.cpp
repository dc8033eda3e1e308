#include "training/options/reward_options.hpp"

#include <filesystem>
#include <string>

#include "training/options/declarations.hpp"
#include "training/support/files.hpp"

namespace command {
namespace {

/// A resume compares the rewards' code, so their paths are free to change.
void declare_rewards(OptionSet& set, Words& rewards) {
  Option& option =
      set.words("reward", rewards, "FILE.py:NAME",
                "Functions that score grpo's answers; or MODULE:NAME, exact_answer or think_format");
  option.on_resume(OnResume::free);
  option.store = [&rewards](const std::string& given) {
    // A path becomes absolute, so that the run's options.toml works from any working directory.
    const bool names_file = given.substr(0, given.rfind(':')).ends_with(".py");
    rewards.push_back(names_file ? std::filesystem::absolute(expand_home(given)).string() : given);
  };
}

}  // namespace

void declare_kto_options(OptionSet& set, KtoOptions& kto) {
  set.real("kto-beta", kto.beta, above_zero, "How closely kto keeps to the starting model");
  set.real("desirable-weight", kto.desirable_weight, zero_or_more,
           "Weight of the desirable answers in kto's loss");
  set.real("undesirable-weight", kto.undesirable_weight, zero_or_more, "Weight of the others");
}

void declare_grpo_options(OptionSet& set, GrpoOptions& grpo) {
  declare_rewards(set, grpo.rewards);
  set.reals("reward-weights", grpo.reward_weights, {-largest_real, largest_real, "that is finite"},
            "One for each of --reward (default: 1)");
  set.integer("generations", grpo.generations, 2, "Answers that grpo draws for each prompt", 65536);
  set.integer("updates-per-batch", grpo.updates_per_batch, 1,
              "Steps that grpo takes on each batch of answers");
  set.real("clip-ratio", grpo.clip_ratio, zero_to_one,
           "How far those steps may move a token's probability, as a share of it");
  set.real("clip-ratio-high", grpo.clip_ratio_high, zero_or_more, "The same upward (default: --clip-ratio)");
  set.real("kl-beta", grpo.kl_beta, zero_or_more, "Weight of grpo's KL divergence from the starting model");
}

}  // namespace command
