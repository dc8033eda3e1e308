// megatrain plan shows what `train` would do with the same options, and megatrain plan generate what
// `generate` would. "It does not fit" is an answer, and no error.
#include <algorithm>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "app/reports/console.hpp"
#include "app/reports/generation_report.hpp"
#include "app/reports/plan_json.hpp"
#include "app/reports/plan_report.hpp"
#include "app/reports/run_report.hpp"
#include "app/reports/tower_report.hpp"
#include "app/verbs/given_prompts.hpp"
#include "app/verbs/verbs.hpp"
#include "megatrain/io/checkpoints/checkpoint.hpp"
#include "training/run/generator.hpp"
#include "training/run/open_workload.hpp"
#include "training/workload/fit.hpp"
#include "training/workload/images.hpp"

namespace command {
namespace {

/// A plan needs no data. If the data cannot be read, the batch stays the usual one, and the length stays
/// open.
FittedRun try_to_fit_to_data(const Options& options, const Workload& opened, Listener& listener) {
  try {
    return fit_to_data(options, opened, listener);
  } catch (const megatrain::Error& error) {
    listener.on_warning(text("the plan goes without the data: ", error.what()));
    return {.workload = opened};
  }
}

std::string describe_outcome(const Workload& workload, const megatrain::Forecast& forecast,
                             std::optional<Index> steps) {
  std::string lines;
  if (forecast.fits && steps > 0) {
    const double seconds = static_cast<double>(*steps) * forecast.step_seconds;
    lines += field("total", text(counted(*steps, "step"), " in about ", duration(seconds),
                                 ", without loading, evaluating and saving"));
  }
  if (workload.trains) lines += field("checkpoint", "about " + format_bytes(checkpoint_bytes(workload)));
  return lines + field("fits", forecast.fits ? "yes" : "no: " + forecast.problem);
}

struct PlannedRun {
  FittedRun run;
  std::optional<Index> steps{};  ///< It is empty if neither the data nor the options give the run's length.
  megatrain::Forecast forecast{};
};

/// Without data, a plan has the images of --image-tokens. If the tower is trained, there must be some.
void assume_images(FittedRun& run, const Options& options, Listener& listener) {
  constexpr Index usual_tokens = 256;
  Workload& workload = run.workload;
  const std::optional<Index>& typed = options.assumed_prompts.image_tokens;
  if (run.data.training || (!typed && workload.model->shape().trainable_in_tower == 0)) return;
  const Index tokens = typed.value_or(std::clamp<Index>(workload.batch.seq_len / 2, 1, usual_tokens));
  workload = with_assumed_images(workload, tokens, listener);
}

PlannedRun plan_run(const Options& options, Listener& listener, StopRequest& stop) {
  const ModelRequest request = request_model(options, ModelUse::planning);
  const Workload opened = open_workload(options, request, nullptr, listener, stop);
  PlannedRun planned{.run = try_to_fit_to_data(options, opened, listener)};
  assume_images(planned.run, options, listener);
  planned.steps = planned.run.data.training ? planned.run.steps : options.schedule.steps;
  planned.forecast = forecast_of(planned.run.workload);
  return planned;
}

/// Returns one prompt of the length that the plan is to assume.
Prompts assumed_prompt(const AssumedPromptOptions& assumed, const ModelSource& model) {
  constexpr Index usual_tokens = 256;
  const Index tokens =
      assumed.tokens.value_or(std::min(usual_tokens, (model.shape().longest_sequence() + 1) / 2)) +
      assumed.image_tokens.value_or(0);
  return {
      .all = {{.tokens = std::vector<Token>(static_cast<std::size_t>(tokens)), .place = "--prompt-tokens"}}};
}

/// Returns the whole output of `plan generate`.
std::string plan_generation(const Options& options, bool as_json, Listener& listener, StopRequest& stop) {
  const ModelRequest request = request_model(options, ModelUse::planning);
  std::string output;
  const auto plan_with = [&](const megatrain::Checkpoint* checkpoint) {
    Generator generator(options, open_workload(options, request, checkpoint, listener, stop), listener);
    const Prompts prompts = has_given_prompts(options)
                                ? read_given_prompts(options, generator.tokenizer(), listener)
                                : assumed_prompt(options.assumed_prompts, generator.model());
    generator.accept(prompts);
    const Index count = options.assumed_prompts.count.value_or(std::ssize(prompts.all));
    const Index samples = options.prompt.samples;
    megatrain::GenerationOptions work = generator.work_for(prompts, count * samples);
    if (const std::optional<Index> tokens = options.assumed_prompts.image_tokens) {
      work.images = {.tokens_per_sequence = *tokens, .tokens_per_image = *tokens};
      work.image_tokens = *tokens;
    }
    generator.plan_for(work);

    const Workload& workload = generator.workload();
    const megatrain::Forecast forecast = forecast_of(workload);
    output = as_json
                 ? plan_json(workload, forecast, std::nullopt)
                 : describe_workload(workload) + describe_tower(workload) +
                       describe_prompts(prompts, count, samples) + describe_sampling(generator.settings()) +
                       describe_plan(workload, forecast, MemoryDetail::every_allocation) +
                       describe_outcome(workload, forecast, std::nullopt);
  };
  const auto with_checkpoint = [&](const megatrain::Checkpoint& checkpoint) { plan_with(&checkpoint); };
  if (request.source.from_scratch || !use_checkpoint(request.source.name, with_checkpoint))
    plan_with(nullptr);
  return output;
}

}  // namespace

std::string plan_as_json(const Options& options, Listener& listener, StopRequest& stop) {
  if (options.only_generates) return plan_generation(options, /*as_json=*/true, listener, stop);
  const PlannedRun planned = plan_run(options, listener, stop);
  return plan_json(planned.run.workload, planned.forecast, planned.steps);
}

void plan(const Options& options, StopRequest& stop) {
  Console console;
  if (options.output.json) {
    print(plan_as_json(options, console, stop));
    return;
  }
  if (options.only_generates) {
    print(plan_generation(options, /*as_json=*/false, console, stop));
    return;
  }
  const auto [run, steps, forecast] = plan_run(options, console, stop);
  const Workload& workload = run.workload;
  print(describe_workload(workload));
  print(describe_batch(workload) + describe_datasets(run.data));
  print(describe_plan(workload, forecast, MemoryDetail::every_allocation));
  print(describe_outcome(workload, forecast, steps));
}

}  // namespace command
