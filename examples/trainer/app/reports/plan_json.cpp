#include "app/reports/plan_json.hpp"

#include <array>
#include <cmath>
#include <vector>

#include "app/reports/frozen_model_report.hpp"
#include "app/reports/generation_report.hpp"
#include "app/reports/json_line.hpp"
#include "app/reports/tower_report.hpp"

namespace command {
namespace {

/// These say nothing of an engine that only generates.
constexpr std::array fields_of_training{"trainable_params",
                                        "matmul",
                                        "seq_len",
                                        "batch_size",
                                        "tokens_per_step",
                                        "image_tokens_per_step",
                                        "checkpoint_bytes",
                                        "flops_per_token",
                                        "predicted_step_seconds",
                                        "predicted_compute_seconds",
                                        "predicted_tower_seconds",
                                        "predicted_launch_wait_seconds",
                                        "predicted_tokens_per_s",
                                        "steps",
                                        "predicted_total_seconds",
                                        "micro_batch",
                                        "waves",
                                        "holds",
                                        "ring_depth",
                                        "segment_slots",
                                        "ample_scratch",
                                        "frozen_model",
                                        "placements"};

OrderedJson allocations_json(const std::vector<megatrain::Allocation>& allocations) {
  OrderedJson list = OrderedJson::array();
  for (const auto& [name, bytes] : allocations) list.push_back({{"name", name}, {"bytes", bytes}});
  return list;
}

const char* tier_name(megatrain::Tier tier) {
  if (tier == megatrain::Tier::disk) return "disk";
  return tier == megatrain::Tier::host ? "host" : "gpu";
}

const char* updater_name(const megatrain::TilePlan& tile) {
  using megatrain::UpdateSite;
  if (tile.tier == megatrain::Tier::device || tile.update == UpdateSite::device) return "gpu";
  return tile.update == UpdateSite::host ? "host" : "shared";
}

OrderedJson rates_json(const megatrain::Machine& machine) {
  return {{"machine", machine.name},
          {"measured", machine.measured},
          {"bf16_flops", machine.bf16_flops},
          {"fp32_flops", machine.fp32_flops},
          {"fp8_flops", machine.fp8_flops},
          {"memory_bandwidth", machine.memory_bandwidth},
          {"link_bandwidth", machine.link_bandwidth},
          {"busy_link_bandwidth", machine.busy_link_bandwidth},
          {"one_way_link_bandwidth", machine.one_way_link_gain * machine.link_bandwidth},
          {"host_updates", machine.host_updates},
          {"host_launch_seconds", machine.host_launch_seconds},
          {"peer_bandwidth", machine.gpus > 1 ? OrderedJson(machine.peer_rate()) : OrderedJson()}};
}

OrderedJson placements_json(const megatrain::Plan& plan) {
  OrderedJson list = OrderedJson::array();
  for (const megatrain::TilePlan& tile : plan.tiles) {
    list.push_back({{"tile", list.size()},
                    {"weights", tier_name(tile.tier)},
                    {"update", updater_name(tile)},
                    {"save_level", tile.save_level},
                    {"activations", tier_name(tile.activations)}});
    if (tile.resident_segments > 0) list.back()["resident_segments"] = tile.resident_segments;
    if (tile.keeps_rounded != megatrain::KeepRounded::call)
      list.back()["keeps_rounded"] = tile.keeps_rounded == megatrain::KeepRounded::visit ? "visit" : "step";
  }
  return list;
}

}  // namespace

std::string plan_json(const Workload& workload, const megatrain::Forecast& forecast,
                      std::optional<Index> steps) {
  const ModelShape& shape = workload.model->shape();
  const Hardware& hardware = workload.hardware;
  const megatrain::Machine machine = hardware.machine();
  const char* dtype = dtype_name(workload.precision.dtype);
  const Index tokens = workload.batch.sequences * workload.batch.seq_len;
  const double seconds = forecast.fits ? forecast.step_seconds : NAN;  // JSON has null for NaN.
  const OrderedJson null;

  OrderedJson plan{{"model", workload.model->name()},
                   {"params", shape.parameters},
                   {"trainable_params", shape.trainable},
                   {"active_params", shape.active},
                   {"tower_params", shape.tower_parameters},
                   {"fits", forecast.fits},
                   {"problem", forecast.fits ? null : OrderedJson(forecast.problem)},
                   {"backend", machine.is_gpu ? "cuda" : "cpu"},
                   {"device", hardware.device() ? OrderedJson(machine.name) : null},
                   {"gpus", machine.gpus},
                   {"dtype", dtype},
                   {"matmul", workload.precision.matmul == MatmulType::fp8 ? "fp8" : dtype},
                   {"frozen_format", name_of(workload.model->origin().frozen.format)},
                   {"seq_len", workload.batch.seq_len},
                   {"batch_size", workload.batch.batch_size},
                   {"tokens_per_step", tokens},
                   {"image_tokens_per_step", std::llround(image_tokens_per_step(workload))},
                   {"gpu_bytes", forecast.gpu_bytes},
                   {"host_bytes", forecast.host_bytes},
                   {"disk_bytes", forecast.disk_bytes},
                   {"checkpoint_bytes", checkpoint_bytes(workload)},
                   {"gpu_budget", forecast.gpu_budget},
                   {"host_budget", forecast.host_budget},
                   {"disk_budget", forecast.disk_budget},
                   {"flops_per_token", forecast.flops_per_token},
                   {"predicted_step_seconds", seconds},
                   {"predicted_compute_seconds", forecast.fits ? forecast.compute_seconds : NAN},
                   {"predicted_tower_seconds", forecast.fits ? forecast.tower_seconds : NAN},
                   {"predicted_launch_wait_seconds", forecast.fits ? forecast.launch_wait_seconds : NAN},
                   {"predicted_tokens_per_s", static_cast<double>(tokens) / seconds},
                   {"steps", steps ? OrderedJson(*steps) : null},
                   {"predicted_total_seconds", steps ? static_cast<double>(*steps) * seconds : NAN},
                   {"micro_batch", forecast.plan.micro_batch},
                   {"waves", forecast.plan.waves},
                   {"holds", forecast.plan.holds},
                   {"ring_depth", forecast.plan.ring_depth},
                   {"segment_slots", forecast.plan.segment_slots},
                   {"ample_scratch", forecast.plan.ample_scratch},
                   {"frozen_model", frozen_plan_json(workload, forecast)},
                   {"generation",
                    forecast.fits && forecast.generation ? generation_plan_json(*forecast.generation) : null},
                   {"rates", rates_json(hardware.measured_machine(engine_options(workload)))},
                   {"gpu_allocations", allocations_json(forecast.gpu_allocations)},
                   {"host_allocations", allocations_json(forecast.host_allocations)},
                   {"disk_allocations", allocations_json(forecast.disk_allocations)},
                   {"placements", placements_json(forecast.plan)}};
  if (workload.only_generates()) {
    for (const char* name : fields_of_training) plan.erase(name);
  }
  return json_line(plan) + '\n';
}

}  // namespace command
