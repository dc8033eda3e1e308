#include "training/data/objectives.hpp"

#include <algorithm>
#include <array>

#include "training/support/text.hpp"

namespace command {
namespace {

constexpr ObjectiveChoice sft_choice{
    .name = "sft",
    .open = [](const auto& files, const auto& set, const Options&) { return open_for_sft(files, set); },
    .describe_batch =
        [](Index size, Index seq_len, const Options&) {
          return text(counted(size, "sequence"), " of ", grouped(seq_len), " = ",
                      counted(size * seq_len, "token"));
        }};

constexpr ObjectiveChoice dpo_choice{
    .name = "dpo",
    .open = [](const auto& files, const auto& set,
               const Options& o) { return open_for_dpo(files, set, o.dpo_beta); },
    .describe_batch =
        [](Index size, Index seq_len, const Options& o) {
          return text(counted(size, "pair"), ", each side of up to ", counted(seq_len, "token"),
                      "; DPO with beta ", o.dpo_beta);
        },
    .takes_pairs = true,
    .keeps_reference = true,
    .gentleness = 10};  // Larger steps lower both answers' likelihood.

}  // namespace

std::span<const ObjectiveChoice> objective_choices() {
  static constexpr std::array all{sft_choice, dpo_choice};
  return all;
}

const ObjectiveChoice& chosen_objective(const Options& options) {
  return *std::ranges::find(objective_choices(), options.objective, &ObjectiveChoice::name);
}

}  // namespace command
