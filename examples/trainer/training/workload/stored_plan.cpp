#include "training/workload/stored_plan.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <nlohmann/json.hpp>
#include <string_view>

#include "training/support/text.hpp"

namespace command {
namespace {

constexpr const char* plan_note = "plan";
constexpr const char* device_note = "device";
constexpr const char* ranks_note = "the number of ranks";
constexpr const char* cpu_device_name = "the CPU";

// These are in the order of `Tier`, `UpdateSite` and `KeepRounded`. Checkpoints store the names, so those
// never change.
using PlacementNames = std::array<std::string_view, 3>;
constexpr PlacementNames tier_names{"host", "gpu", "disk"};
constexpr PlacementNames site_names{"host", "gpu", "shared"};
constexpr PlacementNames keep_rounded_names{"call", "visit", "step"};

template <class Enum>
std::string_view placement_name(const PlacementNames& names, Enum value) {
  return names.at(static_cast<std::size_t>(value));
}

template <class Enum>
Enum placement_named(const PlacementNames& names, const nlohmann::json& name) {
  const auto found = std::ranges::find(names, name.get<std::string>());
  if (found == names.end()) throw megatrain::InvalidArgument("it has an unknown placement");
  return static_cast<Enum>(found - names.begin());
}

/// A tile is the list [tier, update, save level, tier of activations, tier of small groups, resident
/// segments, how long rounded weights are kept]. Of the last three, those at the end that have their defaults
/// are left out.
nlohmann::json tile_to_json(const megatrain::TilePlan& tile) {
  nlohmann::json list{placement_name(tier_names, tile.tier), placement_name(site_names, tile.update),
                      tile.save_level, placement_name(tier_names, tile.activations)};
  const bool has_keeps_rounded = tile.keeps_rounded != megatrain::KeepRounded::call;
  const bool has_segments = has_keeps_rounded || tile.resident_segments > 0;
  if (has_segments || tile.small_tier != megatrain::Tier::device)
    list.push_back(placement_name(tier_names, tile.small_tier));
  if (has_segments) list.push_back(tile.resident_segments);
  if (has_keeps_rounded) list.push_back(placement_name(keep_rounded_names, tile.keeps_rounded));
  return list;
}

megatrain::TilePlan tile_from_json(const nlohmann::json& list) {
  megatrain::TilePlan tile{.tier = placement_named<megatrain::Tier>(tier_names, list.at(0)),
                           .update = placement_named<megatrain::UpdateSite>(site_names, list.at(1)),
                           .save_level = list.at(2),
                           .activations = placement_named<megatrain::Tier>(tier_names, list.at(3))};
  if (list.size() > 4) tile.small_tier = placement_named<megatrain::Tier>(tier_names, list[4]);
  if (list.size() > 5) tile.resident_segments = list[5];
  if (list.size() > 6)
    tile.keeps_rounded = placement_named<megatrain::KeepRounded>(keep_rounded_names, list[6]);
  return tile;
}

nlohmann::json plan_to_json(const megatrain::Plan& plan) {
  nlohmann::json root{
      {"micro_batch", plan.micro_batch}, {"waves", plan.waves}, {"ring_depth", plan.ring_depth}};
  if (plan.holds) root["holds"] = true;
  if (plan.segment_slots > 0) root["segment_slots"] = plan.segment_slots;
  if (plan.ample_scratch) root["ample_scratch"] = true;
  for (const megatrain::TilePlan& tile : plan.tiles) root["tiles"].push_back(tile_to_json(tile));
  if (plan.frozen_model) root["frozen_model"] = plan_to_json(*plan.frozen_model);
  return root;
}

megatrain::Plan plan_from_json(const nlohmann::json& root) {
  megatrain::Plan plan{.micro_batch = root.at("micro_batch"),
                       .waves = root.at("waves"),
                       .ring_depth = root.at("ring_depth"),
                       .holds = root.value("holds", false),
                       .segment_slots = root.value("segment_slots", 0),
                       .ample_scratch = root.value("ample_scratch", false)};
  for (const nlohmann::json& tile : root.at("tiles")) plan.tiles.push_back(tile_from_json(tile));
  if (root.contains("frozen_model"))
    plan.frozen_model = std::make_shared<const megatrain::Plan>(plan_from_json(root["frozen_model"]));
  return plan;
}

}  // namespace

Notes note_plan_circumstances(const megatrain::Machine& machine, const std::string& overrides) {
  return {{device_note, machine.is_gpu ? printable(machine.name) : cpu_device_name},
          {"attention", machine.kernels.fused_attention ? "fused" : "tiled"},
          {ranks_note, text(machine.gpus)},
          {"override", overrides.empty() ? "none" : overrides}};
}

Notes stored_plan_circumstances(Notes notes) {
  notes.emplace(ranks_note, "1");
  return notes;
}

bool was_planned_for_cpu(const Notes& notes) {
  const auto device = notes.find(device_note);
  return device == notes.end() || device->second == cpu_device_name;
}

Notes note_plan(const megatrain::Plan& plan) { return {{plan_note, plan_to_json(plan).dump()}}; }

megatrain::Plan read_plan(const Notes& notes) {
  return plan_from_json(nlohmann::json::parse(notes.at(plan_note)));
}

}  // namespace command
