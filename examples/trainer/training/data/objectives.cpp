#include "training/data/objectives.hpp"

#include "training/support/text.hpp"

namespace command {
namespace {

std::string describe_sft_batch(Index batch_size, Index seq_len, const ObjectiveOptions& /*options*/) {
  return text(counted(batch_size, "sequence"), " of ", grouped(seq_len), " = ",
              counted(batch_size * seq_len, "token"));
}

std::string describe_dpo_batch(Index batch_size, Index seq_len, const ObjectiveOptions& options) {
  return text(counted(batch_size, "pair"), ", each side of up to ", counted(seq_len, "token"),
              "; DPO with beta ", options.dpo_beta);
}

constexpr ObjectiveTraits sft_traits{.open = open_for_sft, .describe_batch = describe_sft_batch};

// At the usual learning rate, DPO lowers the likelihood of both answers.
constexpr ObjectiveTraits dpo_traits{.open = open_for_dpo,
                                     .describe_batch = describe_dpo_batch,
                                     .takes_pairs = true,
                                     .keeps_reference = true,
                                     .learning_rate_divisor = 10};

}  // namespace

const ObjectiveTraits& traits_of(ObjectiveKind kind) {
  switch (kind) {
    case ObjectiveKind::sft:
      return sft_traits;
    case ObjectiveKind::dpo:
      return dpo_traits;
  }
  throw megatrain::InvalidArgument("there is no such objective");
}

}  // namespace command
