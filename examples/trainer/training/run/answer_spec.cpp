#include "training/run/answer_spec.hpp"

#include <algorithm>

#include "training/data/objectives.hpp"

namespace command {

void add_answers(Workload& workload, const SamplingOptions& typed) {
  constexpr Index usual_length = 512;
  const ObjectiveOptions& objective = workload.objective;
  AnswerSpec answers{.per_prompt = answers_per_prompt(objective), .sampling = typed};
  answers.sampling.max_new_tokens = typed.max_new_tokens.value_or(usual_length);
  answers.sampling.temperature = typed.temperature.value_or(1);
  if (objective.kind == ObjectiveKind::grpo) {
    answers.loss_temperature = static_cast<float>(*answers.sampling.temperature);
    // The reference of the KL term is the starting model. Under adapters, that differs from the trained one
    // in so few weights that the engine keeps those. Otherwise a frozen copy streams beside it.
    const bool has_reference = objective.grpo.kl_beta > 0;
    answers.keeps_starting_weights = has_reference && workload.model->has_adapters();
    if (has_reference && !answers.keeps_starting_weights) workload.frozen_model = workload.model;
  }
  workload.answers = answers;

  // Without data, the prompts are taken to fill what the answers leave of a sequence.
  BatchSpec& batch = workload.batch;
  const Index new_tokens = std::min(*answers.sampling.max_new_tokens, batch.seq_len);
  batch.makeup.target_share = static_cast<double>(new_tokens) / static_cast<double>(batch.seq_len);
  workload.generation = {.sequences = batch.sequences,
                         .prompt_tokens = batch.seq_len + 1 - new_tokens,
                         .new_tokens = new_tokens,
                         .samples_per_prompt = answers.per_prompt,
                         .rounds_per_step = 1 / static_cast<double>(objective.grpo.updates_per_batch)};
}

}  // namespace command
