#include "training/data/tally.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

namespace command {

Figures Rewards::figures() const {
  return {{"reward_margin", margin / pairs}, {"reward_accuracy", wins / pairs}};
}

Tally& Tally::operator+=(const Tally& other) {
  loss_sum += other.loss_sum;
  targets += other.targets;
  correct_targets += other.correct_targets;
  is_divergence = is_divergence || other.is_divergence;
  pairs += other.pairs;
  likelier_chosen += other.likelier_chosen;
  rewards.pairs += other.rewards.pairs;
  rewards.loss += other.rewards.loss;
  rewards.margin += other.rewards.margin;
  rewards.wins += other.rewards.wins;
  truncated += other.truncated;
  dropped += other.dropped;
  cut_tokens += other.cut_tokens;
  return *this;
}

Tally tally_of_cuts(const megatrain::DatasetSummary& summary) {
  return {.truncated = summary.truncated,
          .dropped = summary.dropped,
          .cut_tokens = summary.cut_targets + summary.unused_tokens};
}

std::string tally_json(const Tally& tally, const std::string& file) {
  const auto share = [](Index part, Index whole) {
    return static_cast<double>(part) / static_cast<double>(whole);
  };
  nlohmann::ordered_json line;
  if (!file.empty()) line["file"] = file;
  const double loss = tally.loss_sum / static_cast<double>(tally.targets);
  line["loss"] = loss;
  if (!tally.is_divergence) line["perplexity"] = std::exp(loss);
  line["tokens"] = tally.targets;
  if (tally.pairs == 0) {
    line["token_accuracy"] = share(tally.correct_targets, tally.targets);
  } else {
    line["pairs"] = tally.pairs;
    line["accuracy"] = share(tally.likelier_chosen, tally.pairs);
  }
  if (tally.rewards.pairs > 0) {
    for (const auto& [name, value] : tally.rewards.figures()) line[name] = value;
    line["dpo_loss"] = tally.rewards.loss / tally.rewards.pairs;
  }
  line["truncated"] = tally.truncated;
  line["dropped"] = tally.dropped;
  line["cut_tokens"] = tally.cut_tokens;
  // A file's name need not be UTF-8, as JSON must be, so bad bytes are replaced.
  return line.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace) + '\n';
}

}  // namespace command
