#include "training/run/run_identity.hpp"

#include <algorithm>
#include <optional>

#include "training/model/model_identity.hpp"
#include "training/options/option_notes.hpp"
#include "training/run/open_teacher.hpp"
#include "training/support/field_hash.hpp"

namespace command {
namespace {

bool is_only_remembered(const std::string& note_name) { return note_name.starts_with("remembered "); }

/// Gives `notes` an empty note for each setting of the model that only `other` has.
void add_missing_settings(Notes& notes, const Notes& other) {
  for (const auto& [name, value] : other) {
    if (is_model_setting(name)) notes.emplace(name, "");
  }
}

std::string shown_note(const std::string& value) {
  constexpr std::size_t most_letters = 200;
  return value.empty() ? "unset" : printable(value.substr(0, most_letters));
}

}  // namespace

Notes identify_run(const Options& recorded, const Workload& workload, const Datasets& data, Index steps,
                   Listener& listener) {
  Notes notes = note_model(*workload.model, listener);
  // A resume can do without the adapter's folder, and then keeps what was noted of it.
  const StoredRun* resumed = workload.resumed();
  if (resumed != nullptr && resumed->notes.contains("--adapter"))
    notes.emplace("--adapter", resumed->notes.at("--adapter"));
  notes[defaults_note] = began_in_version_0_1(resumed) ? "0.1" : "0.2";

  // These two are noted as whole steps, however they were typed. `merge` leaves them as they are.
  notes["--steps"] = text(steps);
  notes["--warmup"] = text(static_cast<Index>(recorded.schedule.warmup.value_or(0)));
  notes.merge(note_decisive_options(recorded));
  notes.merge(note_teacher(workload, listener));

  if (data.training) {
    notes["--data"] = text(data.training->summary().tokens, " tokens with the fingerprint ", std::hex,
                           data.training->fingerprint());
    if (data.training->has_images()) {
      const std::optional<Index> max_pixels = recorded.data.preparation.max_pixels;
      notes["--max-pixels"] = max_pixels ? text(*max_pixels) : "";
      notes["--data"].insert(0, counted(data.training->summary().images.pictures, "image") + " in ");
    }
    notes.merge(data.training->notes_on_run());
    notes.insert(data.remembered.begin(), data.remembered.end());
  }
  return notes;
}

std::string hash_identity(const Notes& identity) {
  FieldHash hash;
  for (const auto& [name, value] : identity) {
    if (!is_only_remembered(name)) hash.add(text(name, '=', value));
  }
  return hash.hex();
}

std::string identify_evaluation(const Data& held_out, const Workload& workload, Listener& listener) {
  const ObjectiveOptions& objective = workload.objective;
  // The sequence length counts only where it changes the loss: by cutting targets, or by dividing plain text.
  const megatrain::DatasetSummary& summary = held_out.summary();
  Notes notes = held_out.notes_on_evaluation();
  notes.insert({{"data", text(held_out.fingerprint())},
                {"targets", text(summary.targets)},
                {"windows", summary.windows > 0 ? text(held_out.options().seq_len) : ""},
                {"objective", text(name_of(objective.kind), ' ', objective.dpo_beta)}});
  if (workload.has_teacher()) {
    const DistillOptions& distill = objective.distill;
    notes.merge(note_teacher(workload, listener));
    notes["divergence"] =
        text(name_of(distill.teacher_format), ' ', distill.beta_or_default(), ' ', distill.temperature);
  }
  return hash_identity(notes);
}

Notes comparable_notes(Notes stored, const std::string& config, const ModelSource& model,
                       Listener& listener) {
  const Notes now = note_model(model, listener);
  const bool is_of_version_0_1 = !stored.contains(defaults_note);
  // Version 0.1 had a weaker fingerprint of the weights. If that matches, today's is taken to match too.
  if (is_of_version_0_1 && stored.contains("--model") &&
      stored["--model"] == weights_note_of_version_0_1(model))
    stored["--model"] = now.at("--model");
  // Until runs had --frozen-format, the fingerprint of a quantized folder was that of its expanded values.
  const bool may_be_expanded =
      !is_of_version_0_1 && !stored.contains("--frozen-format") && stored.contains("--model");
  if (may_be_expanded && is_note_of_expanded_weights(stored["--model"], model, listener))
    stored["--model"] = now.at("--model");
  if (config.empty() && !is_of_version_0_1) return stored;

  // The settings are derived again, since versions differ in which they note and in how they spell them. For
  // example, version 0.1 noted a Mistral as a Llama. Without a config, they are taken to be today's.
  std::erase_if(stored, [](const auto& note) { return is_model_setting(note.first); });
  const Notes derived = config.empty() ? now : note_settings(config);
  for (const auto& [name, value] : derived) {
    if (is_model_setting(name)) stored.emplace(name, value);
  }
  return stored;
}

std::string describe_changes(Notes before, Notes now) {
  before.merge(note_decisive_options(Options()));
  const bool compares_models =
      std::ranges::any_of(now, [](const auto& note) { return is_model_setting(note.first); });
  if (compares_models) {
    add_missing_settings(now, before);
    add_missing_settings(before, now);
  }

  Words changes;
  for (const auto& [name, value] : now) {
    const auto old = before.find(name);
    if (old == before.end() || old->second == value || is_only_remembered(name)) continue;
    changes.push_back(text(name, " was ", shown_note(old->second), " and is now ", shown_note(value)));
  }
  return join(changes, "; ");
}

}  // namespace command
