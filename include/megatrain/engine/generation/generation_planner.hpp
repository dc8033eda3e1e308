// Plans one decoder of a trainer that exists already, and whose plan for training is therefore fixed.
#pragma once

#include "megatrain/engine/planning/agreement.hpp"

namespace megatrain::detail {

/// Returns this rank's own choice, or throws OutOfMemory.
inline GenerationForecast plan_decoder_alone(const Workload& workload, const Machine& machine,
                                             const Forecast& trainer, const GenerationOptions& options) {
  // A block of the decoder's own is taken only if it makes generation so many times as fast.
  constexpr double worthwhile_gain = 1.25;
  const GenerationSearch search(workload, machine, trainer.plan, options);
  const Index reserved_host_bytes = trainer.generation ? trainer.generation->host_bytes : 0;

  // 1. Plan within the memory that the trainer leaves idle.
  GenerationRoom idle = room_within_budgets(trainer, machine, trainer.idle_bytes, reserved_host_bytes);
  idle.device = trainer.idle_bytes;
  GenerationForecast best = search.run(idle);

  // 2. If the trainer has reserved little or nothing for this, its budget may have more to spare.
  const GenerationRoom spare = room_within_budgets(trainer, machine, 0, reserved_host_bytes);
  if (spare.device > idle.device) {
    const GenerationForecast apart = search.run(spare);
    if (apart.fits && (!best.fits || worthwhile_gain * apart.seconds < best.seconds)) best = apart;
  }

  const DecoderShape& shape = best.plan.shape;
  require<OutOfMemory>(
      best.fits, "generating ", shape.sequences, shape.sequences == 1 ? " sequence" : " sequences",
      " of up to ", shape.longest, " tokens needs ", format_bytes(best.gpu_bytes), " on the GPU and ",
      format_bytes(best.host_bytes), " on the host, but training leaves only ",
      format_bytes(std::max(idle.device, std::min(spare.device, spare.both))), " and ",
      format_bytes(idle.host),
      "; generate shorter sequences, or make the trainer with TrainerOptions::generation, so that "
      "its plan has room for them");
  return best;
}

/// Returns the plan by which a trainer with this forecast generates, or throws OutOfMemory. All ranks call it
/// together, and get the same plan. `ranks` is null for a rank that is alone.
///
/// The work for which the trainer was planned always fits into its idle memory. Other work may need a block
/// of its own, which is the case if the result's `gpu_bytes` exceed the trainer's `idle_bytes`. That block
/// stays within the trainer's budget.
inline GenerationForecast plan_in_idle_memory(const Workload& workload, const Machine& machine,
                                              const Forecast& trainer, GenerationOptions options,
                                              Ranks* ranks) {
  if (trainer.generation && workload.options.generation == options) return *trainer.generation;
  if (ranks == nullptr) return plan_decoder_alone(workload, machine, trainer, options);

  GenerationForecast forecast;
  ranks->together([&] {
    if (ranks->rank() == 0) forecast = plan_decoder_alone(workload, machine, trainer, options);
  });
  options.choices = broadcast_generation_plan(*ranks, forecast.plan);
  ranks->together([&] {
    if (ranks->rank() > 0) forecast = plan_decoder_alone(workload, machine, trainer, options);
  });
  return forecast;
}

}  // namespace megatrain::detail
