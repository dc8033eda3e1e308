#include "app/reports/frozen_model_report.hpp"

#include <algorithm>
#include <cmath>

#include "app/reports/terminal.hpp"

namespace command {
namespace {

std::string describe_divergence(const DistillOptions& distill) {
  const double beta = distill.beta_or_default();
  std::string kind = text("the Jensen-Shannon divergence with beta ", beta);
  if (beta == 0) kind = "the forward KL divergence";
  if (beta == 1) kind = "the reverse KL divergence";
  return text(kind, " at temperature ", distill.temperature);
}

Index tiles_in(megatrain::Tier tier, const megatrain::Plan& plan) {
  return std::ranges::count(plan.tiles, tier, &megatrain::TilePlan::tier);
}

}  // namespace

std::string describe_teacher(const Workload& workload) {
  if (!workload.has_teacher()) return "";
  const ModelSource& teacher = *workload.frozen_model;
  const ModelShape& shape = teacher.shape();
  const FrozenFormat format = teacher.origin().frozen.format;
  std::string lines =
      field("teacher", text(teacher.name(), ": ", abbreviated(shape.parameters), " parameters, ",
                            counted(shape.layers, "layer"), " of width ", shape.width,
                            teacher.pretrained() ? "" : ", random weights",
                            rounds_values(format) ? text(", rounded to ", name_of(format)) : ""));
  const bool is_padded_alike = shape.vocabulary == workload.model->shape().vocabulary;
  return lines + field("", text("the loss is ", describe_divergence(workload.objective.distill), ", over ",
                                is_padded_alike ? "all " : "the ", counted(workload.vocabulary(), "token"),
                                is_padded_alike ? "" : " that both have rows for"));
}

std::string describe_frozen_plan(const Workload& workload, const megatrain::Forecast& both,
                                 const std::string& device) {
  if (!both.frozen_model) return "";
  const megatrain::Forecast& frozen = *both.frozen_model;
  const megatrain::Plan& plan = frozen.plan;
  std::string memory = text(format_bytes(frozen.gpu_bytes), " of the ", device, " and ",
                            format_bytes(frozen.host_bytes), " of the host");
  if (frozen.disk_bytes > 0) memory += ", and " + format_bytes(frozen.disk_bytes) + " on disk";
  std::string lines =
      field(workload.has_teacher() ? "teacher" : "frozen copy",
            text("micro-batch ", plan.micro_batch, ", ", counted(plan.waves, "wave"), ", ring depth ",
                 plan.ring_depth, ", ", tiles_in(megatrain::Tier::device, plan), " of ", plan.tiles.size(),
                 " tiles on the ", device));
  lines += field(
      "", text("it takes ", memory, ", and works in ", format_bytes(frozen.idle_bytes), " that are idle"));
  if (both.fits && workload.trains)
    lines += field("", "its pass is predicted to take " + duration(frozen.step_seconds) + " of a step");
  return lines;
}

OrderedJson frozen_plan_json(const Workload& workload, const megatrain::Forecast& both) {
  if (!both.frozen_model) return {};
  const megatrain::Forecast& frozen = *both.frozen_model;
  const ModelSource& model = *workload.frozen_model;
  return {{"role", workload.has_teacher() ? "teacher" : "reference"},
          {"model", model.name()},
          {"params", model.shape().parameters},
          {"frozen_format", name_of(model.origin().frozen.format)},
          {"gpu_bytes", frozen.gpu_bytes},
          {"borrowed_gpu_bytes", frozen.idle_bytes},
          {"host_bytes", frozen.host_bytes},
          {"disk_bytes", frozen.disk_bytes},
          {"predicted_seconds", both.fits ? frozen.step_seconds : NAN},
          {"micro_batch", frozen.plan.micro_batch},
          {"waves", frozen.plan.waves},
          {"ring_depth", frozen.plan.ring_depth},
          {"resident_tiles", tiles_in(megatrain::Tier::device, frozen.plan)},
          {"disk_tiles", tiles_in(megatrain::Tier::disk, frozen.plan)}};
}

}  // namespace command
