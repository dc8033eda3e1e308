#include "app/reports/tower_report.hpp"

#include <cmath>

#include "app/reports/terminal.hpp"

namespace command {
namespace {

std::string describe_training(const Workload& workload) {
  if (!workload.trains) return "";
  const Index trained = workload.model->shape().trainable_in_tower;
  if (trained > 0) return text(", and ", abbreviated(trained), " trainable");
  return ", frozen; --unfreeze projector or --unfreeze tower would train it";
}

}  // namespace

double image_tokens_per_step(const Workload& workload) {
  if (!workload.images) return 0;
  const BatchSpec& batch = workload.batch;
  const auto seq_len = static_cast<double>(batch.seq_len);
  const auto most = static_cast<double>(workload.images->within(batch.seq_len).tokens_per_sequence);
  return static_cast<double>(batch.sequences) * seq_len * batch.makeup.image_share.value_or(most / seq_len);
}

std::string describe_tower(const Workload& workload) {
  const ModelSource& model = *workload.model;
  if (!model.has_tower()) return "";
  std::string lines = field(
      "tower", text(abbreviated(model.shape().tower_parameters), " parameters", describe_training(workload)));
  const double tokens = image_tokens_per_step(workload);
  if (tokens == 0 || !workload.images) return lines;
  const megatrain::ImageLimits limits = workload.images->within(workload.batch.seq_len);
  return lines +
         field("images", text("about ", grouped(std::llround(tokens)), " of a step's tokens, and at most ",
                              grouped(limits.tokens_per_image), " for one image"));
}

std::string describe_tower_time(const megatrain::Forecast& forecast) {
  if (forecast.tower_seconds == 0) return "";
  return field("", "the tower computes for " + duration(forecast.tower_seconds) + " of a step");
}

}  // namespace command
