#include "training/run/run_identity.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <iterator>
#include <nlohmann/json.hpp>
#include <ranges>
#include <string_view>

#include "training/model/model_identity.hpp"
#include "training/stored/stored_run.hpp"
#include "training/support/field_hash.hpp"
#include "training/support/suggested_commands.hpp"
#include "training/support/text.hpp"
#include "training/tokens/token_keys.hpp"

namespace command {
namespace {

// In the order of the enumerations. The notes hold the names, which never change.
constexpr std::array<std::string_view, 3> tier_names{"host", "gpu", "disk"};
constexpr std::array<std::string_view, 3> site_names{"host", "gpu", "shared"};

template <class Enum>
Enum value_named(const std::array<std::string_view, 3>& names, const nlohmann::json& name) {
  const auto found = std::ranges::find(names, name.get<std::string>());
  if (found == names.end()) throw megatrain::InvalidArgument("it has an unknown placement");
  return static_cast<Enum>(found - names.begin());
}

std::string plan_text(const megatrain::Plan& plan) {
  const auto name = [](const auto& names, auto value) { return names.at(static_cast<std::size_t>(value)); };
  nlohmann::json root{
      {"micro_batch", plan.micro_batch}, {"waves", plan.waves}, {"ring_depth", plan.ring_depth}};
  if (plan.holds) root["holds"] = true;
  for (const megatrain::TilePlan& tile : plan.tiles) {
    root["tiles"].push_back({name(tier_names, tile.tier), name(site_names, tile.update), tile.save_level,
                             name(tier_names, tile.activations)});
    if (tile.small_tier != megatrain::Tier::device || tile.resident_segments > 0)
      root["tiles"].back().push_back(name(tier_names, tile.small_tier));
    if (tile.resident_segments > 0) root["tiles"].back().push_back(tile.resident_segments);
  }
  return root.dump();
}

megatrain::Plan read_plan(const std::string& note) {
  const auto root = nlohmann::json::parse(note);
  megatrain::Plan plan{.micro_batch = root.at("micro_batch"),
                       .waves = root.at("waves"),
                       .ring_depth = root.at("ring_depth"),
                       .holds = root.value("holds", false)};
  for (const nlohmann::json& tile : root.at("tiles")) {
    plan.tiles.push_back({.tier = value_named<megatrain::Tier>(tier_names, tile.at(0)),
                          .update = value_named<megatrain::UpdateSite>(site_names, tile.at(1)),
                          .save_level = tile.at(2),
                          .activations = value_named<megatrain::Tier>(tier_names, tile.at(3))});
    if (tile.size() > 4) plan.tiles.back().small_tier = value_named<megatrain::Tier>(tier_names, tile[4]);
    if (tile.size() > 5) plan.tiles.back().resident_segments = tile[5];
  }
  return plan;
}

/// A checkpoint's plan is of use only while these stay.
Notes circumstances(const Job& job) {
  const megatrain::Machine machine = job.machine();
  const std::string overrides = typed_options(job.options, OnResume::replans);
  return {{"device", machine.is_gpu ? printable(machine.name) : "the CPU"},
          {"attention", machine.kernels.fused_attention ? "fused" : "tiled"},
          {"the number of ranks", text(machine.gpus)},
          {"override", overrides.empty() ? "none" : overrides}};
}

/// The options that decide the mathematics.
Notes decisive_options(const Options& options) {
  Notes notes = note_options(options, OnResume::asks);
  notes.merge(note_options(options, OnResume::refused));
  return notes;
}

}  // namespace

Notes identify(const Job& job, const Data* data, Index steps) {
  Notes notes = model_traits(job.model);
  // A resume can do without the adapter's folder, and then keeps what was noted of it.
  if (const auto& stored = job.options.resumed; stored && stored->notes.contains("--adapter"))
    notes.emplace("--adapter", stored->notes.at("--adapter"));
  notes[defaults_note] = began_in_version_0_1(job.options) ? "0.1" : "0.2";
  notes.insert(
      {{"--steps", text(steps)}, {"--warmup", text(static_cast<Index>(job.options.warmup.value_or(0)))}});
  notes.merge(decisive_options(job.options));
  if (data != nullptr) {
    notes["--data"] =
        text(data->summary().tokens, " tokens with the fingerprint ", std::hex, data->fingerprint());
    notes.insert(data->remembered.begin(), data->remembered.end());
  }
  return notes;
}

std::string hash_identity(const Notes& identity) {
  FieldHash hash;
  for (const auto& [name, value] : identity) {
    if (!name.starts_with("remembered ")) hash.add(text(name, '=', value));
  }
  return hash.hex();
}

std::string identify_evaluation(const Job& job, const Data& held_out) {
  const Options& options = job.options;
  // The sequence length counts through the rows and targets that it leaves, so one that cuts nothing does
  // not.
  const megatrain::DatasetSummary& summary = held_out.summary();
  return hash_identity({{"data", text(held_out.fingerprint())},
                        {"targets", text(summary.targets)},
                        {"windows", summary.windows > 0 ? text(job.seq_len()) : ""},
                        {"objective", text(options.objective, ' ', options.dpo_beta)}});
}

Notes comparable_notes(Notes stored, const std::string& config, const Job& job) {
  const Notes now = model_traits(job.model);
  const bool is_of_0_1 = !stored.contains(defaults_note);
  if (is_of_0_1 && stored.contains("--model") && stored["--model"] == sampled_weights_note(job.model))
    stored["--model"] = now.at("--model");
  if (config.empty() && !is_of_0_1) return stored;
  // The settings are derived again, since versions differ in which they note and in how they spell them.
  const auto is_setting = [](const auto& note) { return note.first.starts_with(setting_prefix); };
  std::erase_if(stored, is_setting);
  std::ranges::copy_if(config.empty() ? now : config_traits(config), std::inserter(stored, stored.end()),
                       is_setting);
  return stored;
}

std::string describe_changes(Notes before, Notes now) {
  before.merge(decisive_options({}));
  const auto is_setting = [](const auto& note) { return note.first.starts_with(setting_prefix); };
  if (std::ranges::any_of(now, is_setting)) {
    for (const auto& note : before | std::views::filter(is_setting)) now.emplace(note.first, "");
    for (const auto& note : now | std::views::filter(is_setting)) before.emplace(note.first, "");
  }
  const auto shown = [](const std::string& value) {
    return value.empty() ? "unset" : printable(value.substr(0, 200));
  };
  std::string changes;
  for (const auto& [name, value] : now) {
    const auto old = before.find(name);
    if (old == before.end() || old->second == value || name.starts_with("remembered ")) continue;
    changes +=
        text(changes.empty() ? "" : "; ", name, " was ", shown(old->second), " and is now ", shown(value));
  }
  return changes;
}

bool check_changes(const Job& job, const std::string& checkpoint, Notes before, const Notes& now) {
  const Options& options = job.options;
  if (!before.contains("--steps")) {
    throw megatrain::InvalidArgument(checkpoint + " was not saved by megatrain train; choose another --out");
  }
  const std::string changes = describe_changes(before, now);
  if (changes.empty()) return false;
  const std::string difference = "this run differs from that of " + checkpoint + ": " + changes;
  for (const auto& note : note_options(options, OnResume::refused)) {
    if (describe_changes(before, {note}).empty()) continue;
    throw UsageError(text(difference, ". Its state suits no other ",
                          note.first == "--optimizer" ? "optimizer" : note.first,
                          ". This gives its weights, for a new run:", export_line(checkpoint)));
  }
  if (options.lr_schedule == "constant") before["--steps"] = now.at("--steps");  // It then changes no step.
  if (!options.allow_changes && !describe_changes(before, now).empty()) {
    throw UsageError(
        difference +
        ". Give what it had, or add --allow-changes to go on with the new, or choose another --out" +
        corrected_tokenization(before, now));
  }
  warn(difference);
  return true;
}

Notes note_plan(const Job& job, const megatrain::Plan& plan) {
  Notes notes = circumstances(job);
  notes["plan"] = plan_text(plan);
  return notes;
}

void adopt_plan(Job& job, const Notes& notes) {
  job.use_plan(std::nullopt);
  Notes before = notes;
  before.emplace("the number of ranks", "1");  // The first release left no such note.
  std::string obstacle = describe_changes(before, circumstances(job));
  try {
    if (obstacle.empty()) job.use_plan(read_plan(notes.at("plan")));
  } catch (const std::exception& error) {
    obstacle = error.what();
  }
  if (obstacle.empty()) return;
  warn("the checkpoint's plan cannot be used (" + obstacle +
       "), so the run is planned anew and may round differently from an unbroken one");
}

}  // namespace command
