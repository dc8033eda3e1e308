// Explains why a trainer has no room to generate, and lists the changes that would each give it some.
#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include "megatrain/engine/planning/joint_search.hpp"
#include "megatrain/engine/planning/remedies.hpp"

namespace megatrain::detail {

/// Returns the `tokens_per_second` of a workload that generates, or nothing if it does not fit.
inline std::optional<double> generation_speed_if_it_fits(const Workload& workload, const Machine& machine) {
  const Forecast forecast = JointSearch(workload, machine).run();
  if (!forecast.fits || !forecast.generation) return std::nullopt;
  return tokens_per_second(workload, forecast);
}

/// Offers the budgets that the closest plan needs. That plan is as slow as can be, so where the device is
/// short, twice its need is offered too.
inline std::string offer_memory_to_generate(Workload workload, const Machine& machine,
                                            const Forecast& closest) {
  std::string lines;
  for (const Index factor : {1, 2}) {
    Budgets& budgets = workload.options.budgets;
    std::string change;
    const auto raise = [&](Index& budget, Index needed, const char* what) {
      const RoundedSize size = RoundedSize::at_least(needed);
      budget = size.bytes;
      change += concat(change.empty() ? "" : " and ", size.text, what);
    };
    const bool device_is_short = closest.gpu_bytes > closest.gpu_budget;
    if (device_is_short) raise(budgets.gpu_bytes, factor * closest.gpu_bytes, " of GPU memory");
    if (closest.host_bytes > closest.host_budget) {
      const Index page = machine.gpus_per_host * Ledger<Space::host>::alignment;
      raise(budgets.host_bytes, closest.host_bytes + page, " of host memory");
    }
    if (closest.disk_bytes > closest.disk_budget)
      raise(budgets.disk_bytes, closest.disk_bytes, " of disk space");
    lines += remedy_line(change, generation_speed_if_it_fits(workload, machine));
    if (!device_is_short) break;
  }
  return lines;
}

/// Offers the disk to a run that lacks host memory, and has no disk.
inline std::string offer_disk_to_generate(Workload workload, const Machine& machine,
                                          const Forecast& closest) {
  if (closest.host_bytes <= closest.host_budget || closest.disk_budget > 0) return "";
  workload.options.budgets.disk_bytes = GenerationRoom::unbounded;
  const Forecast forecast = JointSearch(workload, machine).run();
  if (!forecast.fits || !forecast.generation) return "";
  return remedy_line(RoundedSize::at_least(forecast.disk_bytes).text + " on disk",
                     tokens_per_second(workload, forecast));
}

/// Offers the longest sequences that fit, among a half of the length, an eighth of it, and so on.
inline std::string offer_shorter_sequences(Workload workload, const Machine& machine,
                                           GenerationOptions options) {
  constexpr Index shortest_useful = 16;
  for (Index longest = longest_sequence(options) / 2; longest >= shortest_useful; longest /= 4) {
    options.longest = longest;
    options.new_tokens = std::min(options.new_tokens, longest / 2);
    options.prompt_tokens = std::min(options.prompt_tokens, longest - options.new_tokens);
    workload.options.generation = options;
    if (const std::optional<double> speed = generation_speed_if_it_fits(workload, machine))
      return remedy_line(concat("prompts that have at most ", longest, " tokens with their answers"), speed);
  }
  return "";
}

/// Offers to drop the choices, or the whole plan, that the user has fixed.
inline std::string offer_planners_choices(Workload workload, const Machine& machine,
                                          GenerationOptions options) {
  options.choices = {};
  workload.options.generation = options;
  workload.options.choices = {};
  workload.options.plan.reset();
  return remedy_line("every choice left to the planner", generation_speed_if_it_fits(workload, machine));
}

/// Returns the text of `Forecast::problem`. `closest` is the result of a `JointSearch`, and has a
/// `generation`.
inline std::string explain_generation_misfit(const Workload& workload, const Machine& machine,
                                             const Forecast& closest) {
  const GenerationOptions options = workload.options.generation.value_or(GenerationOptions{});
  const GenerationForecast least = closest.generation.value_or(GenerationForecast{});
  const DecoderShape& shape = least.plan.shape;
  return concat(
      Remedies(workload, machine, closest).shortage(), ". Generating ", shape.sequences,
      shape.sequences == 1 ? " sequence" : " sequences", " of up to ", shape.longest, " tokens takes ",
      format_bytes(least.gpu_bytes), " of the GPU, with ", format_bytes(least.cache_bytes),
      " for the cache.\nIt would fit with any one of these, at the speed predicted for it:",
      offer_memory_to_generate(workload, machine, closest),
      offer_planners_choices(workload, machine, options), offer_disk_to_generate(workload, machine, closest),
      offer_shorter_sequences(workload, machine, options));
}

}  // namespace megatrain::detail
