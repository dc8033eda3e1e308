#include "app/reports/summary.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <iomanip>
#include <optional>
#include <string_view>
#include <utility>

#include "app/reports/metrics.hpp"
#include "app/reports/plan_report.hpp"
#include "app/reports/terminal.hpp"

namespace command {
namespace {

/// Where the time of some steps went, in seconds.
struct TimeSpent {
  megatrain::TimeSplit split{};
  double generating = 0;  ///< It is no part of `split`.
  double total = 0;

  void add(const megatrain::TimeSplit& step, double generation_seconds, double seconds) {
    split += step;
    generating += generation_seconds;
    total += seconds;
  }

  /// Returns the time in which the compute stream neither worked nor waited.
  [[nodiscard]] double other() const {
    return std::max(0.0, total - generating - split.compute - split.waiting());
  }
};

std::optional<double> figure_of_step(const StepRecord& record, std::string_view name) {
  for (const auto& [own_name, value] : record.figures) {
    if (own_name == name) return value;
  }
  return std::nullopt;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

std::string describe_time(const TimeSpent& time, bool uses_disk) {
  const megatrain::TimeSplit& split = time.split;
  const auto share = [&](double seconds) { return percent(seconds, time.total); };
  return field("time",
               text(time.generating > 0 ? "generating " + share(time.generating) + "; " : "", "compute ",
                    share(split.compute), "; waiting for upload ", share(split.upload_wait), ", optimizer ",
                    share(split.optimizer_wait), ", download ", share(split.download_wait),
                    uses_disk ? ", disk " + share(split.disk_wait) : "", ", launches ",
                    share(split.launch_wait), "; other ", share(time.other())));
}

std::string more_gpu_memory(const Hardware& hardware) {
  return hardware.asked().gpu_memory.empty() ? "a GPU with more memory" : "a larger --gpu-memory";
}

/// Says what would speed up a run whose GPU hardly waits.
std::string advice_on_compute(const Workload& workload, const megatrain::Machine& machine,
                              const megatrain::Plan& plan) {
  if (workload.precision.dtype == DType::fp32)
    return "--dtype bf16, whose matrix products are many times faster";
  if (!machine.kernels.fused_attention) {
    return workload.hardware.asked().no_fused_attention ? "leaving out --no-fused-attention"
                                                        : "fused attention, but " + machine.why_tiled;
  }
  const auto is_resident = [](const megatrain::TilePlan& tile) {
    return tile.tier == megatrain::Tier::device;
  };
  if (std::ranges::all_of(plan.tiles, is_resident)) return "little: the GPU hardly waits";
  return "little: the GPU hardly waits; " + more_gpu_memory(workload.hardware) + " may let it recompute less";
}

/// Says what would give each kernel more work, so that the host could launch them as fast as they run.
std::string advice_on_launches(const Workload& workload, const megatrain::Plan& plan) {
  const std::string purpose = ", since the GPU runs its kernels faster than the host launches them";
  if (plan.micro_batch >= workload.batch.batch_size) return "a larger --batch-size" + purpose;
  if (workload.placement.choices.micro_batch) return "a larger --micro-batch" + purpose;
  return "a larger --batch-size, or " + more_gpu_memory(workload.hardware) + " for larger micro-batches" +
         purpose;
}

/// Names the remedies for the largest loss of time.
std::string advice(const Workload& workload, const megatrain::Plan& plan, const TimeSpent& time) {
  const megatrain::TimeSplit& split = time.split;
  const double negligible = 0.05 * split.compute;
  // The updates of tiles on disk wait for the disk too.
  const auto is_on_disk = [](const megatrain::TilePlan& tile) { return tile.tier == megatrain::Tier::disk; };
  if (std::ranges::any_of(plan.tiles, is_on_disk) && split.disk_wait + split.optimizer_wait > negligible)
    return "more host memory, a faster --disk, or a larger --batch-size to hide the disk's work";
  const megatrain::Machine machine = workload.hardware.machine();
  if (!machine.is_gpu) return "a GPU: the CPU backend is for small models and for tests";

  if (time.generating > time.total / 2)
    return "a larger --batch-size, since generating takes most of the time, and more answers share its cost";

  const double other = time.other();
  const double largest =
      std::max({split.upload_wait, split.optimizer_wait, split.download_wait, split.launch_wait, other});
  if (largest < negligible) return advice_on_compute(workload, machine, plan);
  if (largest == other && workload.objective.kind == ObjectiveKind::grpo)
    return "faster reward functions, since the GPU waits for them";
  if (largest == other) return "a larger --batch-size, over which each step's fixed costs would spread";
  if (largest == split.launch_wait) return advice_on_launches(workload, plan);
  const std::string memory = more_gpu_memory(workload.hardware);
  if (largest == split.optimizer_wait) {
    if (!workload.placement.overlaps_updates) return "leaving out --no-update-overlap";
    return "a larger --batch-size, more cores, or " + memory + " to hold more of the optimizer's state";
  }
  if (plan.ring_depth == 1) return "--ring-depth 2, so that copies overlap with computing";
  return "a larger --batch-size to hide the copies, or " + memory + " to need fewer of them";
}

}  // namespace

void Summary::add(const StepRecord& record) {
  if (steps_ == 0) first_ = record;
  last_ = record;
  ++steps_;
  tokens_ += record.result.tokens;
  if (record.result.skipped()) ++incomplete_steps_;
  peak_gpu_bytes_ = std::max(peak_gpu_bytes_, record.usage.gpu_bytes);

  // A step of the warm-up goes into the first slot, so it counts only until another step follows it.
  const auto slot = static_cast<std::size_t>(std::max<Index>(steps_ - warm_up_steps - 1, 0) % most_timings);
  timings_.resize(std::max(timings_.size(), slot + 1));
  timings_[slot] = {.seconds = record.seconds,
                    .generation_seconds = figure_of_step(record, "generation_s").value_or(0),
                    .tokens_per_second = record.tokens_per_second(),
                    .split = record.result.time};
}

std::string Summary::describe(const Workload& workload, const megatrain::Forecast& forecast) const {
  TimeSpent time;
  for (const Timing& timing : timings_) time.add(timing.split, timing.generation_seconds, timing.seconds);

  std::string lines = describe_work() + describe_speed(forecast);
  lines += describe_peaks(workload.hardware, forecast);
  lines += describe_time(time, forecast.disk_bytes > 0);
  const std::string refusal = workload.hardware.device()->run(calls::GetAttentionRefusal{});
  if (!refusal.empty()) lines += field("attention", "ran tiled, which is slower: " + refusal);
  // The first step also waits while its kernels are loaded, which no option would change.
  if (steps_ == 1) time.split.compute += std::exchange(time.split.launch_wait, 0);
  return lines + field("would help", advice(workload, forecast.plan, time));
}

std::string Summary::describe_work() const {
  std::string trained = counted(steps_, "step");
  if (first_.step > 1) trained += text(" from step ", first_.step);
  trained += ", " + counted(tokens_, "token");
  if (incomplete_steps_ > 0) trained += text("; ", incomplete_steps_, " skipped or applied in part");

  // The loss of GRPO says nothing of how the run has gone.
  const std::optional<double> first_reward = figure_of_step(first_, "reward");
  const double first = first_reward.value_or(first_.result.loss);
  const double last = figure_of_step(last_, "reward").value_or(last_.result.loss);
  std::string course = text(fixed(first, 4), " at first, ", fixed(last, 4), " at last");
  if (last_.evaluation) course += "; eval loss " + describe_scores(*last_.evaluation);
  return field("trained", trained) + field(first_reward ? "reward" : "loss", course);
}

std::string Summary::describe_speed(const megatrain::Forecast& forecast) const {
  std::vector<double> seconds;
  std::vector<double> speeds;
  for (const Timing& timing : timings_) {
    seconds.push_back(timing.seconds);
    speeds.push_back(timing.tokens_per_second);
  }
  const double speed = median(speeds);
  const std::string basis = steps_ > warm_up_steps
                                ? "median of the last " + counted(std::ssize(timings_), "step")
                                : "the last step, still warming up";
  return field("speed", text(grouped(std::llround(speed)), " tokens/s, ", std::setprecision(3),
                             speed * forecast.flops_per_token / 1e12, " TFLOP/s (", basis, ')')) +
         field("step time",
               duration(median(seconds)) + " measured, " + duration(forecast.step_seconds) + " predicted");
}

std::string Summary::describe_peaks(const Hardware& hardware, const megatrain::Forecast& forecast) const {
  const std::string device = device_word(hardware.machine());
  const Index peak_host_bytes = hardware.device()->run(calls::GetUsage{}).peak_host_bytes;
  std::string line =
      text(device, ' ', format_bytes(peak_gpu_bytes_), " (planned ", format_bytes(forecast.gpu_bytes),
           "), host ", format_bytes(peak_host_bytes), " (planned ", format_bytes(forecast.host_bytes), ')');
  if (forecast.disk_bytes > 0) line += ", disk " + format_bytes(forecast.disk_bytes);
  return field("peak memory", line);
}

}  // namespace command
