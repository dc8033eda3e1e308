#include "app/options/option_hints.hpp"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <string_view>
#include <utility>

#include "training/support/text.hpp"

namespace command {
namespace {

/// Each pair has another program's name for an option, and then ours. docs/command.md has the differences in
/// meaning.
constexpr std::pair<std::string_view, std::string_view> other_names[]{
    {"model-name-or-path", "model"},
    {"model-name", "model"},
    {"output-dir", "out"},
    {"output", "out"},
    {"dataset-name", "data"},
    {"dataset", "data"},
    {"train-dataset", "data"},
    {"train-file", "data"},
    {"eval-dataset", "eval-data"},
    {"validation-file", "eval-data"},
    {"val-size", "eval-split"},
    {"test-size", "eval-split"},
    {"dataset-text-field", "field text=NAME"},
    {"chat-template-path", "chat-template"},
    {"chat-template-kwargs", "template-kwargs"},
    {"max-length", "seq-len"},
    {"max-seq-length", "seq-len"},
    {"max-seq-len", "seq-len"},
    {"cutoff-len", "seq-len"},
    {"block-size", "seq-len"},
    {"per-device-train-batch-size", "batch-size"},
    {"gradient-accumulation-steps", "batch-size"},
    {"per-device-eval-batch-size", "batch-size"},
    {"num-train-epochs", "epochs"},
    {"max-steps", "steps"},
    {"learning-rate", "lr"},
    {"warmup-steps", "warmup"},
    {"warmup-ratio", "warmup"},
    {"lr-scheduler-type", "lr-schedule"},
    {"optim", "optimizer"},
    {"adam-beta1", "beta1"},
    {"adam-beta2", "beta2"},
    {"adam-epsilon", "eps"},
    {"max-grad-norm", "clip"},
    {"router-aux-loss-coef", "router-loss"},
    {"beta", "dpo-beta, --kto-beta, --kl-beta or --distill-beta"},
    {"teacher-model", "teacher"},
    {"teacher-model-name-or-path", "teacher"},
    {"reward-funcs", "reward"},
    {"num-generations", "generations"},
    {"num-iterations", "updates-per-batch"},
    {"max-completion-length", "max-new-tokens"},
    {"max-length", "max-new-tokens"},
    {"max-tokens", "max-new-tokens"},
    {"num-return-sequences", "samples"},
    {"do-sample", "temperature"},
    {"system-prompt", "system"},
    {"epsilon", "clip-ratio"},
    {"epsilon-high", "clip-ratio-high"},
    {"r", "lora"},
    {"lora-r", "lora"},
    {"lora-rank", "lora"},
    {"use-peft", "lora"},
    {"target-modules", "lora-targets"},
    {"lora-target-modules", "lora-targets"},
    {"modules-to-save", "unfreeze"},
    {"lora-modules-to-save", "unfreeze"},
    {"eval-steps", "eval-every"},
    {"eval-strategy", "eval-every"},
    {"load-best-model-at-end", "keep-best"},
    {"save-steps", "save-every"},
    {"save-strategy", "save-every"},
    {"save-total-limit", "keep"},
    {"resume-from-checkpoint", "resume"},
    {"overwrite-output-dir", "overwrite"},
    {"save-only-model", "export-every"},
    {"full-determinism", "deterministic"},
    {"num-processes", "gpus"},
    {"torch-dtype", "dtype"},
};

/// Other programs have these options for what megatrain always does.
constexpr std::string_view needless_names[]{
    "activation-offloading",   "assistant-only-loss", "bf16",    "completion-only-loss", "eval-on-start",
    "gradient-checkpointing",  "logging-steps",       "packing", "padding-free",         "log-completions",
    "precompute-ref-log-probs"};

/// Returns the fewest letters to add, remove or replace to turn one word into the other.
std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), std::size_t{0});
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string hint_for_unknown_option(const std::string& unknown, const std::vector<std::string>& known) {
  for (const auto& [theirs, ours] : other_names) {
    const bool verb_has_it = std::ranges::count(known, ours.substr(0, ours.find_first_of(" ,"))) > 0;
    if (theirs == unknown && verb_has_it) return text("its name here is --", ours);
  }
  if (std::ranges::count(needless_names, unknown) > 0)
    return "megatrain does that by itself, so leave it out";
  const auto distance = [&](const std::string& name) { return edit_distance(unknown, name); };
  const auto nearest = std::ranges::min_element(known, {}, distance);
  const std::size_t most_typos = std::min<std::size_t>(2, unknown.size() / 3);
  if (nearest == known.end() || distance(*nearest) > most_typos) return "";
  return "perhaps you mean --" + *nearest;
}

}  // namespace command
