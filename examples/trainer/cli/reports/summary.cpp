#include "cli/reports/summary.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <iomanip>

#include "cli/reports/reports.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

/// Remedies for the largest loss of time. `other` is the time outside the compute stream's work and waits.
std::string advice(const Job& job, const megatrain::Plan& plan, const megatrain::TimeSplit& time,
                   double other) {
  const Options& options = job.options;
  const megatrain::Machine machine = job.machine();
  const auto on_disk = [](const megatrain::TilePlan& tile) { return tile.tier == megatrain::Tier::disk; };
  // Updates of tiles on disk wait for the disk too.
  if (std::ranges::any_of(plan.tiles, on_disk) && time.disk_wait + time.optimizer_wait > 0.05 * time.compute)
    return "more host memory, a faster --disk, or a larger --batch-size to hide the disk's work";
  if (!machine.is_gpu) return "a GPU: the CPU backend is for small models and for tests";

  const std::string memory = options.gpu_memory.empty() ? "a GPU with more memory" : "a larger --gpu-memory";
  const double largest = std::max({time.upload_wait, time.optimizer_wait, time.download_wait, other});
  if (largest < 0.05 * time.compute) {
    if (options.dtype == "fp32") return "--dtype bf16, whose matrix products are many times faster";
    if (!machine.kernels.fused_attention)
      return options.no_fused_attention ? "leaving out --no-fused-attention"
                                        : "fused attention, but " + machine.why_tiled;
    const auto is_streamed = [](const megatrain::TilePlan& tile) {
      return tile.tier != megatrain::Tier::device;
    };
    if (std::ranges::none_of(plan.tiles, is_streamed)) return "little: the GPU hardly waits";
    return "little: the GPU hardly waits; " + memory + " may let it recompute less";
  }
  if (largest == other) return "a larger --batch-size, over which each step's fixed costs would spread";
  if (largest == time.optimizer_wait) {
    if (options.no_update_overlap) return "leaving out --no-update-overlap";
    return "a larger --batch-size, more cores, or " + memory + " to hold more of the optimizer's state";
  }
  if (plan.ring_depth == 1) return "--ring-depth 2, so that copies overlap with computing";
  return "a larger --batch-size to hide the copies, or " + memory + " to need fewer of them";
}

}  // namespace

void Summary::add(const StepRecord& record) {
  if (++steps_ == 1) first_ = record;
  last_ = record;
  tokens_ += record.result.tokens;
  if (record.result.skipped()) ++incomplete_steps_;
  peak_gpu_bytes_ = std::max(peak_gpu_bytes_, record.usage.gpu_bytes);

  // A step of the warm-up counts only until another one follows it.
  const auto slot = static_cast<std::size_t>(std::max<Index>(steps_ - warm_up_steps - 1, 0) % most_timings);
  timings_.resize(std::max(timings_.size(), slot + 1));
  timings_[slot] = {record.seconds, record.tokens_per_second(), record.result.time};
}

std::string Summary::describe(const Job& job, const megatrain::Forecast& forecast) const {
  std::vector<double> seconds;
  std::vector<double> speeds;
  megatrain::TimeSplit time{};
  double total = 0;
  for (const Timing& timing : timings_) {
    seconds.push_back(timing.seconds);
    speeds.push_back(timing.tokens_per_second);
    time.compute += timing.split.compute;
    time.upload_wait += timing.split.upload_wait;
    time.optimizer_wait += timing.split.optimizer_wait;
    time.download_wait += timing.split.download_wait;
    time.disk_wait += timing.split.disk_wait;
    total += timing.seconds;
  }
  const double other = std::max(0.0, total - time.compute - time.upload_wait - time.optimizer_wait -
                                         time.download_wait - time.disk_wait);
  const double speed = median(speeds);
  const std::string basis = steps_ > warm_up_steps
                                ? "median of the last " + counted(std::ssize(timings_), "step")
                                : "the last step, still warming up";
  const std::string refusal = job.device->attention_refusal();

  return field("trained",
               text(counted(steps_, "step"), first_.step > 1 ? text(" from step ", first_.step) : "", ", ",
                    counted(tokens_, "token"),
                    incomplete_steps_ > 0 ? text("; ", incomplete_steps_, " skipped or applied in part")
                                          : "")) +
         field("loss",
               text(fixed(first_.result.loss, 4), " at first, ", fixed(last_.result.loss, 4), " at last",
                    last_.evaluation ? "; eval loss " + describe_scores(*last_.evaluation) : "")) +
         field("speed", text(grouped(std::llround(speed)), " tokens/s, ", std::setprecision(3),
                             speed * forecast.flops_per_token / 1e12, " TFLOP/s (", basis, ')')) +
         field("step time",
               duration(median(seconds)) + " measured, " + duration(forecast.step_seconds) + " predicted") +
         field("peak memory",
               text(device_word(job), ' ', format_bytes(peak_gpu_bytes_), " (planned ",
                    format_bytes(forecast.gpu_bytes), "), host ",
                    format_bytes(job.device->usage().peak_host_bytes), " (planned ",
                    format_bytes(forecast.host_bytes), ')',
                    forecast.disk_bytes > 0 ? ", disk " + format_bytes(forecast.disk_bytes) : "")) +
         field("time",
               text("compute ", percent(time.compute, total), "; waiting for upload ",
                    percent(time.upload_wait, total), ", optimizer ", percent(time.optimizer_wait, total),
                    ", download ", percent(time.download_wait, total),
                    forecast.disk_bytes > 0 ? ", disk " + percent(time.disk_wait, total) : "", "; other ",
                    percent(other, total))) +
         (refusal.empty() ? "" : field("attention", "ran tiled, which is slower: " + refusal)) +
         field("would help", advice(job, forecast.plan, time, other));
}

}  // namespace command
