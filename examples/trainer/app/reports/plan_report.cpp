#include "app/reports/plan_report.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <iomanip>
#include <map>
#include <vector>

#include "app/reports/frozen_model_report.hpp"
#include "app/reports/generation_report.hpp"
#include "app/reports/run_report.hpp"
#include "app/reports/terminal.hpp"
#include "app/reports/tower_report.hpp"
#include "training/team/team.hpp"

namespace command {
namespace {

/// Maps a description, such as "on the host, frozen", to the tiles that it fits, in ascending order.
using TilesByDescription = std::map<std::string, std::vector<std::size_t>>;

std::string describe_rates(const Workload& workload) {
  const megatrain::Machine machine = workload.hardware.measured_machine(engine_options(workload));
  if (!machine.measured) return "";
  const double flops = workload.precision.dtype == DType::fp32 ? machine.fp32_flops : machine.bf16_flops;
  std::string line = text("products ", fixed(flops / 1e12, 0), " TFLOP/s, link ",
                          fixed(machine.link_bandwidth / 1e9, 0), " GB/s each way");
  if (team() != nullptr) line += text(", other GPUs ", fixed(machine.peer_rate() / 1e9, 0), " GB/s");
  return field("measured", line);
}

/// Tile 0 is the embedding. The tower's layers follow it, and then those of the text.
struct TileNumbers {
  std::size_t tower_layers = 0;
  std::size_t head = 0;
};

/// Gives "embedding, tower 1-14, 1-4, 7, head". The text's layers count from 1, with a tower or without.
std::string list_tiles(const std::vector<std::size_t>& tiles, TileNumbers numbers) {
  Words ranges;
  for (std::size_t i = 0; i < tiles.size(); ++i) {
    const std::size_t first = tiles[i];
    if (first == 0 || first == numbers.head) {
      ranges.emplace_back(first == 0 ? "embedding" : "head");
      continue;
    }
    const bool is_in_tower = first <= numbers.tower_layers;
    const std::size_t before = is_in_tower ? 0 : numbers.tower_layers;
    const std::size_t last = is_in_tower ? numbers.tower_layers : numbers.head - 1;
    while (i + 1 < tiles.size() && tiles[i + 1] == tiles[i] + 1 && tiles[i] != last) ++i;
    ranges.push_back(text(is_in_tower ? "tower " : "", first - before,
                          tiles[i] == first ? "" : text('-', tiles[i] - before)));
  }
  return join(ranges, ", ");
}

std::string describe_tiles(std::string_view label, const TilesByDescription& tiles, TileNumbers numbers) {
  std::string lines;
  for (const auto& [description, members] : tiles)
    lines += field(lines.empty() ? label : "", description + ": " + list_tiles(members, numbers));
  return lines;
}

std::string describe_tier(megatrain::Tier tier, const std::string& device) {
  if (tier == megatrain::Tier::disk) return "on disk";
  return tier == megatrain::Tier::host ? "on the host" : "on the " + device;
}

std::string describe_update(megatrain::UpdateSite site, const std::string& device) {
  if (site == megatrain::UpdateSite::shared) return "updated by host and " + device;
  return site == megatrain::UpdateSite::host ? "updated on the host" : "updated on the " + device;
}

/// Says where a tile's weights lie, and who updates them. This leaves out its small groups, such as adapters.
std::string describe_weights(const megatrain::TilePlan& tile, const megatrain::Layout& layout, bool trains,
                             const std::string& device) {
  const auto is_large_and_trained = [](const auto& group) { return !group.kind.frozen && !group.kind.small; };
  const bool is_streamed = tile.tier != megatrain::Tier::device;
  std::string description = describe_tier(tile.tier, device);
  if (trains && std::ranges::none_of(layout.groups(), is_large_and_trained)) {
    description += ", frozen";
  } else if (trains && is_streamed) {
    description += ", " + describe_update(tile.update, device);
  }
  if (is_streamed && tile.resident_segments > 0)
    description +=
        text(", but ", tile.resident_segments, " of ", layout.segments(), " segments on the ", device);
  return description;
}

/// Gives a line for each way in which weights lie, and for each way in which activations are saved.
std::string describe_placement(const Workload& workload, const std::vector<megatrain::TilePlan>& tiles,
                               const std::string& device) {
  const std::size_t head = tiles.size() - 1;
  const TileNumbers numbers{
      .tower_layers = static_cast<std::size_t>(workload.model->language_model().tower_layers()),
      .head = head};
  const auto is_trained = [](const auto& group) { return !group.kind.frozen; };
  const bool trains_embedding = std::ranges::any_of(workload.model->layouts().front().groups(), is_trained);
  TilesByDescription weights;
  TilesByDescription adapters;
  TilesByDescription activations;
  TilesByDescription rounded;
  bool backward_reaches = false;  // The backward pass ends at the lowest tile that has anything to train.
  for (std::size_t i = 0; i <= head; ++i) {
    const megatrain::TilePlan& tile = tiles[i];
    const megatrain::Layout& layout = workload.model->layouts()[i];
    weights[describe_weights(tile, layout, workload.trains, device)].push_back(i);
    // The embedding's gradient does not pass the tower.
    backward_reaches = backward_reaches || (i > 0 && std::ranges::any_of(layout.groups(), is_trained)) ||
                       (i > numbers.tower_layers && trains_embedding);
    if (std::ranges::any_of(layout.groups(), [](const auto& group) { return group.kind.small; }))
      adapters[describe_tier(tile.small_tier, device)].push_back(i);
    if (workload.trains && backward_reaches && i > 0 && i < head)
      activations[text(describe_tier(tile.activations, device), ", save level ", tile.save_level)].push_back(
          i);
    if (tile.keeps_rounded == megatrain::KeepRounded::visit) rounded["rounded once a pass"].push_back(i);
    if (tile.keeps_rounded == megatrain::KeepRounded::step) rounded["rounded once a step"].push_back(i);
  }
  return describe_tiles("weights", weights, numbers) + describe_tiles("adapters", adapters, numbers) +
         describe_tiles("activations", activations, numbers) +
         describe_tiles("fp8 weights", rounded, numbers);
}

std::string describe_memory(const std::string& label, Index bytes, Index budget,
                            std::vector<megatrain::Allocation> allocations, MemoryDetail detail) {
  std::string lines = field(label, format_bytes(bytes) + " of " + format_bytes(budget));
  if (detail == MemoryDetail::totals) return lines;
  std::ranges::sort(allocations, std::greater{}, &megatrain::Allocation::bytes);
  for (const megatrain::Allocation& each : allocations)
    lines += field("", text(std::setw(10), format_bytes(each.bytes), "  ", each.name));
  return lines;
}

std::string describe_predicted_speed(const Workload& workload, double step_seconds) {
  const double speed = static_cast<double>(workload.batch.sequences * workload.batch.seq_len) / step_seconds;
  return field("predicted",
               text(duration(step_seconds), " a step, ", grouped(std::llround(speed)), " tokens/s"));
}

std::string describe_assumed_speed(const Workload& workload) {
  if (!assumes_default_card(workload.hardware)) return "";
  return field("", "that assumes an H100's speed, whatever --gpu-memory is; name your card with --gpu");
}

}  // namespace

std::string device_word(const megatrain::Machine& machine) { return machine.is_gpu ? "GPU" : "device"; }

std::string describe_memory_use(const Workload& workload, const megatrain::Forecast& forecast,
                                MemoryDetail detail) {
  const std::string device = device_word(workload.hardware.machine());
  std::string lines = describe_memory(device + " memory", forecast.gpu_bytes, forecast.gpu_budget,
                                      forecast.gpu_allocations, detail);
  lines += describe_memory("host memory", forecast.host_bytes, forecast.host_budget,
                           forecast.host_allocations, detail);
  if (forecast.disk_bytes > 0 || forecast.disk_budget > 0) {
    lines += describe_memory("disk space", forecast.disk_bytes, forecast.disk_budget,
                             forecast.disk_allocations, detail);
  }
  return lines;
}

std::string describe_plan(const Workload& workload, const megatrain::Forecast& forecast,
                          MemoryDetail detail) {
  std::string lines = describe_rates(workload);
  const std::string device = device_word(workload.hardware.machine());
  const megatrain::Plan& plan = forecast.plan;
  if (!plan.tiles.empty() && !workload.only_generates()) {
    lines += field("plan",
                   text("micro-batch ", plan.micro_batch, ", ", counted(plan.waves, "wave"),
                        plan.holds ? ", holding all weights and gradient sums on the " + device : "",
                        ", ring depth ", plan.ring_depth,
                        plan.segment_slots > 0 ? text(", ", plan.segment_slots, " slots for segments") : "",
                        plan.ample_scratch ? ", ample scratch" : ""));
    lines += describe_placement(workload, plan.tiles, device);
    lines += describe_frozen_plan(workload, forecast, device);
  }
  if (forecast.fits && forecast.generation) lines += describe_generation_plan(workload, *forecast.generation);
  if (forecast.fits && workload.only_generates()) lines += describe_assumed_speed(workload);
  lines += describe_memory_use(workload, forecast, detail);
  if (forecast.fits && workload.trains) {
    lines += describe_predicted_speed(workload, forecast.step_seconds) + describe_tower_time(forecast) +
             describe_assumed_speed(workload);
  }
  return lines;
}

}  // namespace command
