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

std::string describe_kto_batch(Index batch_size, Index seq_len, const ObjectiveOptions& options) {
  return text(counted(batch_size, "sample"), " of up to ", counted(seq_len, "token"), "; KTO with beta ",
              options.kto.beta);
}

std::string describe_grpo_batch(Index batch_size, Index seq_len, const ObjectiveOptions& options) {
  const GrpoOptions& grpo = options.grpo;
  return text(counted(batch_size, "prompt"), " x ", counted(grpo.generations, "answer"), ", in sequences of ",
              grouped(seq_len), "; GRPO with ", counted(grpo.updates_per_batch, "update"), " a batch",
              grpo.kl_beta > 0 ? text(" and a KL term of ", grpo.kl_beta) : "");
}

std::string describe_on_policy_batch(Index batch_size, Index seq_len, const ObjectiveOptions& /*options*/) {
  return text(counted(batch_size, "prompt"), " with the student's own answers, in sequences of ",
              grouped(seq_len));
}

constexpr ObjectiveTraits sft_traits{.open = open_for_sft, .describe_batch = describe_sft_batch};

// At the usual learning rate, DPO lowers the likelihood of both answers.
constexpr ObjectiveTraits dpo_traits{.open = open_for_dpo,
                                     .describe_batch = describe_dpo_batch,
                                     .records = RecordKind::pairs,
                                     .keeps_reference = true,
                                     .learning_rate_divisor = 10};

// This gives adapters 1e-5, and all weights of a model of a few billion about TRL's 1e-6.
constexpr ObjectiveTraits kto_traits{.open = open_for_kto,
                                     .describe_batch = describe_kto_batch,
                                     .records = RecordKind::labelled,
                                     .keeps_reference = true,
                                     .learning_rate_divisor = 20};

constexpr ObjectiveTraits grpo_traits{.open = open_for_grpo,
                                      .describe_batch = describe_grpo_batch,
                                      .records = RecordKind::prompts,
                                      .learning_rate_divisor = kto_traits.learning_rate_divisor};

// The engine asks the teacher, so the data is that of plain fine-tuning.
constexpr ObjectiveTraits distill_traits{.open = open_for_sft, .describe_batch = describe_sft_batch};

constexpr ObjectiveTraits on_policy_traits{
    .open = open_for_on_policy, .describe_batch = describe_on_policy_batch, .records = RecordKind::prompts};

}  // namespace

const ObjectiveTraits& traits_of(const ObjectiveOptions& options) {
  switch (options.kind) {
    case ObjectiveKind::sft:
      return sft_traits;
    case ObjectiveKind::dpo:
      return dpo_traits;
    case ObjectiveKind::kto:
      return kto_traits;
    case ObjectiveKind::grpo:
      return grpo_traits;
    case ObjectiveKind::distill:
      return options.distill.on_policy ? on_policy_traits : distill_traits;
  }
  throw megatrain::InvalidArgument("there is no such objective");
}

Index answers_per_prompt(const ObjectiveOptions& options) {
  return options.kind == ObjectiveKind::grpo ? options.grpo.generations : 1;
}

const char* unit_of_batch(RecordKind records) {
  if (records == RecordKind::pairs) return "pair";
  if (records == RecordKind::labelled) return "sample";
  return records == RecordKind::prompts ? "prompt" : "sequence";
}

}  // namespace command
