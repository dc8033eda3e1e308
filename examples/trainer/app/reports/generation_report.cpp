#include "app/reports/generation_report.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "app/reports/plan_report.hpp"
#include "app/reports/run_report.hpp"
#include "app/reports/terminal.hpp"

namespace command {
namespace {

double per_second(Index count, double seconds) {
  return seconds > 0 ? static_cast<double>(count) / seconds : 0;
}

std::string describe_token_rate(double rate) {
  return (rate < 100 ? fixed(rate, 1) : grouped(std::llround(rate))) + " tokens/s";
}

/// The cache always has room for one whole sequence, whatever the plan asks for.
Index room_of_cache(const megatrain::DecoderShape& shape) {
  return std::max(shape.cache_tokens, shape.longest);
}

std::string describe_staying_weights(const megatrain::GenerationForecast& forecast,
                                     const std::string& device) {
  if (forecast.streamed_bytes == 0)
    return text("all stay on the ", device, ", in ", format_bytes(forecast.staying_bytes));
  return text(format_bytes(forecast.staying_bytes), " stay on the ", device, ", and ",
              format_bytes(forecast.streamed_bytes), " stream for each token of the batch");
}

}  // namespace

std::string describe_prompts(const Prompts& prompts, Index count, Index samples) {
  const Index chats = std::ranges::count_if(prompts.all, &PromptRecord::is_chat);
  std::string line = count == 1 ? counted(prompts.longest(), "token")
                                : text(grouped(count), ", of up to ", counted(prompts.longest(), "token"));
  if (chats > 0)
    line += chats == count ? ", in the chat template" : text(", ", grouped(chats), " in the chat template");
  if (samples > 1) line += text("; ", samples, count == 1 ? " samples" : " samples of each");
  const megatrain::ImageSummary images = prompts.images();
  return field(count == 1 ? "prompt" : "prompts", line) +
         (images.pictures > 0 ? field("", describe_images(images)) : "");
}

std::string describe_sampling(const AnswerSettings& settings) {
  const megatrain::Sampling& sampling = settings.sampling;
  Words steps;
  if (sampling.temperature == 0) {
    steps.emplace_back("greedy");
  } else {
    steps.push_back(text("temperature ", sampling.temperature));
    if (sampling.top_k > 0) steps.push_back(text("top-k ", sampling.top_k));
    if (sampling.top_p < 1) steps.push_back(text("top-p ", sampling.top_p));
    if (sampling.min_p > 0) steps.push_back(text("min-p ", sampling.min_p));
    steps.push_back(text("seed ", sampling.seed));
  }
  if (sampling.repetition_penalty != 1)
    steps.push_back(text("repetition penalty ", sampling.repetition_penalty));
  return field("sampling",
               text(join(steps, ", "), "; up to ", counted(settings.max_new_tokens, "new token")));
}

std::string describe_generation_plan(const Workload& workload,
                                     const megatrain::GenerationForecast& forecast) {
  const megatrain::Machine machine = workload.hardware.machine();
  const megatrain::DecoderShape& shape = forecast.plan.shape;
  return field("generation", text(counted(shape.sequences, "sequence"), " at once",
                                  machine.gpus > 1 ? text(" on each of ", machine.gpus, " ranks") : "",
                                  ", with a cache of ", counted(room_of_cache(shape), "token"), " in ",
                                  format_bytes(forecast.cache_bytes))) +
         field("", "of the weights, " + describe_staying_weights(forecast, device_word(machine))) +
         field("", text("predicted: ", describe_token_rate(forecast.tokens_per_second), ", and ",
                        duration(forecast.seconds), " if no completion ends early")) +
         (shape.images
              ? field("", text("the images take ", duration(forecast.tower_seconds), " of that in the tower"))
              : "");
}

std::string describe_generated(const Generated& generated) {
  const megatrain::GenerationProgress& progress = generated.progress;
  std::string lines =
      field("generated", text(progress.completions > 1 ? counted(progress.finished, "completion") + ", " : "",
                              counted(progress.new_tokens, "token"), " in ", duration(generated.seconds),
                              ": ", describe_token_rate(per_second(progress.new_tokens, generated.seconds))));
  if (progress.decode_tokens > 0) {
    lines +=
        field("", text("prefill of ", counted(progress.prefill_tokens, "token"), " in ",
                       duration(progress.prefill_seconds), "; decoding alone at ",
                       describe_token_rate(per_second(progress.decode_tokens, progress.decode_seconds))));
  }
  return lines;
}

std::string describe_cuts(const Generated& generated, Index max_new_tokens) {
  Index at_limit = 0;
  Index at_last_position = 0;
  for (const megatrain::Completion& completion : generated.completions) {
    if (completion.finish_reason != megatrain::FinishReason::length) continue;
    Index& count = std::ssize(completion.tokens) == max_new_tokens ? at_limit : at_last_position;
    ++count;
  }
  Words causes;
  if (at_limit > 0)
    causes.push_back(text(counted(at_limit, "completion"), " at --max-new-tokens ", max_new_tokens));
  if (at_last_position > 0)
    causes.push_back(counted(at_last_position, "completion") + " at the model's last position");
  return causes.empty() ? "" : field("cut off", join(causes, ", and "));
}

std::string excerpt_of_text(const std::string& generated) {
  constexpr std::size_t most_bytes = 160;
  std::size_t end = std::min(generated.size(), most_bytes);
  const auto is_within_character = [&] { return end < generated.size() && (generated[end] & 0xC0) == 0x80; };
  while (end > 0 && is_within_character()) --end;
  std::string start = generated.substr(0, end);
  std::ranges::replace(start, '\n', ' ');
  return printable(start) + (end < generated.size() ? "..." : "");
}

std::string generation_status(const megatrain::GenerationProgress& progress, double seconds) {
  std::string status =
      text("generating  ", grouped(progress.finished), '/', grouped(progress.completions), " done  ",
           grouped(progress.running), " running  ", counted(progress.new_tokens, "token"), "  ",
           describe_token_rate(per_second(progress.new_tokens, seconds)));
  // The short completions of a batch end first, so the rate says little until a batch of them has.
  if (progress.finished > 0 && progress.finished >= progress.running) {
    const double rate = per_second(progress.finished, seconds);
    status += "  ETA " + duration(static_cast<double>(progress.completions - progress.finished) / rate);
  }
  return status;
}

OrderedJson generation_plan_json(const megatrain::GenerationForecast& planned) {
  const megatrain::DecoderShape& shape = planned.plan.shape;
  OrderedJson plan{{"batch", shape.sequences},
                   {"pass_tokens", shape.pass_tokens},
                   {"cache_tokens", room_of_cache(shape)},
                   {"cache_bytes", planned.cache_bytes},
                   {"staying_tiles", planned.staying_tiles},
                   {"staying_bytes", planned.staying_bytes},
                   {"streamed_bytes", planned.streamed_bytes},
                   {"graphs", planned.plan.graphs},
                   {"link_bandwidth", planned.link_bandwidth},
                   {"step_seconds", planned.step_seconds},
                   {"prefill_tokens_per_second", planned.prefill_tokens_per_second},
                   {"tokens_per_second", planned.tokens_per_second},
                   {"seconds", planned.seconds}};
  if (shape.images) plan["tower_seconds"] = planned.tower_seconds;
  return plan;
}

std::string generation_summary_json(const Generated& generated, const GenerationCosts& costs,
                                    const megatrain::Forecast& forecast) {
  const megatrain::GenerationProgress& progress = generated.progress;
  OrderedJson plan{{"gpu_bytes", forecast.gpu_bytes}, {"host_bytes", forecast.host_bytes}};
  plan.update(generation_plan_json(*forecast.generation));
  return json_line({{"prompts", costs.prompts},
                    {"completions", progress.finished},
                    {"prompt_tokens", costs.prompt_tokens},
                    {"new_tokens", progress.new_tokens},
                    {"seconds", generated.seconds},
                    {"tokens_per_second", per_second(progress.new_tokens, generated.seconds)},
                    {"prefill", {{"tokens", progress.prefill_tokens}, {"seconds", progress.prefill_seconds}}},
                    {"decoding", {{"tokens", progress.decode_tokens}, {"seconds", progress.decode_seconds}}},
                    {"passes", progress.passes},
                    {"preemptions", progress.preemptions},
                    {"start_up_seconds", costs.start_up_seconds},
                    {"peak_gpu_bytes", costs.usage.gpu_bytes},
                    {"peak_host_bytes", costs.usage.peak_host_bytes},
                    {"plan", plan}}) +
         '\n';
}

}  // namespace command
