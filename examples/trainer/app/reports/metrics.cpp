#include "app/reports/metrics.hpp"

#include "app/reports/json_line.hpp"
#include "training/support/text.hpp"

namespace command {

Figures figures_of(const Scores& scores, const std::string& prefix) {
  Figures all{{prefix + "loss", scores.loss}};
  for (const auto& [name, value] : scores.others) all.emplace_back(prefix + name, value);
  return all;
}

std::string describe_figures(const Figures& figures) {
  std::string all;
  for (const auto& [name, value] : figures) {
    // Times, and the figures of single rewards, are only for the metrics, or a step's line would have no end.
    const bool is_detail = name.ends_with("_s") || name.find('/') != std::string::npos;
    if (!is_detail) all += text("  ", name, ' ', fixed(value, 3));
  }
  return all;
}

std::string describe_scores(const Scores& scores) {
  return fixed(scores.loss, 4) + describe_figures(scores.others);
}

std::string metrics_json(const StepRecord& record) {
  const megatrain::StepResult& result = record.result;
  const megatrain::TimeSplit& time = result.time;
  OrderedJson line{{"step", record.step},
                   {"loss", result.loss},
                   {"grad_norm", result.grad_norm},
                   {"lr", record.learning_rate},
                   {"tokens", result.tokens},
                   {"seconds", record.seconds},
                   {"tokens_per_s", record.tokens_per_second()},
                   {"tflops", record.tflops()},
                   {"gpu_wait_s", time.waiting()},
                   {"gpu_bytes", record.usage.gpu_bytes},
                   {"host_bytes", record.usage.peak_host_bytes},
                   {"targets", result.targets},
                   {"compute_s", time.compute},
                   {"upload_wait_s", time.upload_wait},
                   {"optimizer_wait_s", time.optimizer_wait},
                   {"download_wait_s", time.download_wait},
                   {"disk_wait_s", time.disk_wait},
                   {"launch_wait_s", time.launch_wait},
                   {"predicted_s", record.predicted_seconds},
                   {"planned_gpu_bytes", record.planned_gpu_bytes},
                   {"planned_host_bytes", record.planned_host_bytes}};
  if (result.skipped()) {
    line["skipped"] = true;
    line["updated_tiles"] = result.updated_tiles;
    line["tiles"] = result.tiles;
  }
  if (record.experts) {
    line["router_loss"] = record.experts->router_loss;
    line["expert_load"] = record.experts->largest;
  }
  const auto add = [&](const Figures& figures) {
    for (const auto& [name, value] : figures) line[name] = value;
  };
  add(record.figures);
  if (record.initial_evaluation) add(figures_of(*record.initial_evaluation, "initial_eval_"));
  if (record.evaluation) add(figures_of(*record.evaluation, "eval_"));
  return json_line(line) + '\n';
}

}  // namespace command
