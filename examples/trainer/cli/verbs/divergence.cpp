#include "cli/verbs/divergence.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

#include "training/support/text.hpp"

namespace command {

bool gives_finite_logits(const CheckedRun& run, Engine& engine) {
  std::vector<megatrain::Token> tokens = run.lessons.data->first_tokens();
  tokens.resize(static_cast<std::size_t>(std::min({std::ssize(tokens), run.job.seq_len(), Index{16}})));
  return std::ranges::all_of(engine.predict(tokens), [](float logit) { return std::isfinite(logit); });
}

void refuse_diverged_end(const CheckedRun& run, Engine& engine, Index skipped_steps) {
  constexpr const char* way_out =
      ", so nothing is exported; lower the learning rate, or check the weights and the data";
  // A single bad gradient can be a fluke, unless it is the run's only one.
  if (skipped_steps >= std::min<Index>(2, run.steps)) {
    throw megatrain::NumericError(
        text("the gradient was not finite in the last ", counted(skipped_steps, "step"), way_out));
  }
  const std::optional<RecordedEvaluation>& evaluation = run.provenance.evaluation;
  if ((evaluation && !std::isfinite(evaluation->loss)) || !gives_finite_logits(run, engine))
    throw megatrain::NumericError(text("after the last step the model's output is not finite", way_out));
}

std::string keep_after_divergence(const CheckedRun& run, Engine& engine, RunSaver& saver) {
  const Index step = run.provenance.step;
  // Under clipping the bad steps have changed nothing, so the weights may still be of use.
  const bool is_all_there_is = step < run.steps && run.job.options.clip > 0 && !saver.has_checkpoint();
  if (step > 0 && (is_all_there_is || gives_finite_logits(run, engine)))
    saver.try_to_save(engine, RunCheckpoints::Cause::request);
  return saver.has_checkpoint() ? ". The newest checkpoint is " + run.checkpoints->newest().string() : "";
}

}  // namespace command
