#include "training/run/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <string>

#include "training/data/objectives.hpp"
#include "training/run/batch_defaults.hpp"
#include "training/workload/optimizers.hpp"

namespace command {
namespace {

constexpr Index steps_of_tiny_preset = 300;

/// Returns `share` times `whole`, rounded up. In floating point, 0.1 times 30 comes out a little above 3, so
/// the last bits are discounted.
double share_rounded_up(double share, Index whole) {
  return std::ceil(share * static_cast<double>(whole) * (1 - 1e-14));
}

/// The default is 5% of the run. A short run gets 10 steps, or a quarter of its own if that is less.
Index warmup_steps(std::optional<double> typed, Index steps) {
  if (!typed) return std::clamp<Index>(steps / 20, std::min<Index>(10, steps / 4), 2000);
  // A share is rounded up, as transformers does.
  return static_cast<Index>(*typed < 1 ? share_rounded_up(*typed, steps) : *typed);
}

/// Adam moves every weight by about the learning rate, so a layer's output moves in proportion to its width.
double usual_rate_of_adamw(const ModelSource& model, Index warmup) {
  // A step of an adapter moves the model far less than a step of the model's own weights would.
  if (model.has_adapters()) return 2e-4;
  const auto width = static_cast<double>(model.shape().width);
  if (model.pretrained()) return std::min(0.05 / width, 1e-4);

  // In the first steps from random weights all moves agree, and a wide model overshoots unless the rate rises
  // slowly: over one step for each 128 of its width. A shorter warm-up keeps that slope, and ends lower.
  const double share_reached = std::min(1.0, static_cast<double>(std::max<Index>(warmup, 1)) * 128 / width);
  return std::min(0.45 / width, 4e-3) * share_reached;
}

/// The result has two significant digits, so that it reads well in reports and records.
double usual_learning_rate(const Workload& workload, Index warmup) {
  const double of_adamw =
      usual_rate_of_adamw(*workload.model, warmup) / traits_of(workload.objective).learning_rate_divisor;
  const double rate = traits_of(workload.optimizer.kind).usual_learning_rate(of_adamw);
  return std::stod(text(std::setprecision(2), rate));
}

}  // namespace

RunLength choose_length(const Options& options) {
  if (options.schedule.steps) return {.steps = *options.schedule.steps};
  if (options.schedule.epochs) return {.epochs = *options.schedule.epochs};
  if (is_tiny_preset(options.model)) return {.steps = steps_of_tiny_preset};
  return {.epochs = 1};
}

Index count_steps(RunLength length, const Data& data) {
  if (!length.counts_epochs()) return length.steps;
  const Index rows_per_epoch = data.summary().rows;
  const double asked_rows = share_rounded_up(length.epochs, rows_per_epoch);
  if (asked_rows > 0x1p62) throw UsageError("--epochs asks for more steps than can be counted");
  const auto rows = static_cast<Index>(asked_rows);

  const Index batch_size = data.options().batch_size;
  const auto steps_for = [&](Index some_rows) {
    return (some_rows + batch_size - 1) / batch_size * data.steps_per_batch();
  };
  if (!data.options().whole_epochs) return steps_for(rows);
  // No batch spans two epochs, so each epoch is rounded up by itself.
  return rows / rows_per_epoch * steps_for(rows_per_epoch) + steps_for(rows % rows_per_epoch);
}

ScheduleSpec choose_schedule(const ScheduleOptions& typed, const Workload& workload, Index steps,
                             Listener& listener) {
  const Index warmup = warmup_steps(typed.warmup, steps);
  const double peak = typed.lr.value_or(usual_learning_rate(workload, warmup));
  if (steps > 0 && warmup > steps) {
    listener.on_warning(text("--warmup ", warmup, " is longer than the run's ", counted(steps, "step"),
                             ", so the rate stays below --lr"));
  }
  if (typed.min_lr > peak)
    throw UsageError(text("--min-lr ", typed.min_lr, " is above --lr ", peak, "; lower it"));

  const Index tenth_of_run = (steps + 9) / 10;
  const Index decay_steps = typed.kind == ScheduleKind::wsd ? typed.decay_steps.value_or(tenth_of_run) : 0;
  return {.learning_rate = {.peak = peak,
                            .kind = typed.kind,
                            .warmup = warmup,
                            .steps = steps,
                            .final_fraction = peak > 0 ? typed.min_lr / peak : 0,
                            .decay_steps = decay_steps},
          .min_learning_rate = typed.min_lr};
}

ScheduleOptions with_schedule(ScheduleOptions typed, RunLength length, const ScheduleSpec& schedule) {
  if (length.counts_epochs()) {
    typed.epochs = length.epochs;
  } else {
    typed.steps = length.steps;
  }
  typed.lr = schedule.learning_rate.peak;
  typed.warmup = static_cast<double>(schedule.learning_rate.warmup);
  if (typed.kind == ScheduleKind::wsd) typed.decay_steps = schedule.learning_rate.decay_steps;
  return typed;
}

}  // namespace command
