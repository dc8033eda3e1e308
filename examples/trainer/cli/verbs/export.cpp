// megatrain export: a checkpoint's weights, or a model with an adapter merged, as a Hugging Face folder. It
// allocates no training state.
#include <filesystem>
#include <iostream>

#include "cli/folder/earlier_outputs.hpp"
#include "cli/folder/export_lock.hpp"
#include "cli/folder/ownership.hpp"
#include "cli/verbs/verbs.hpp"
#include "megatrain/io/checkpoints/checkpoint_folder.hpp"
#include "training/model/model_identity.hpp"
#include "training/saving/exports.hpp"
#include "training/stored/stored_run.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

/// What the checkpoint, the adapter or the model has recorded of itself. Those of version 0.1 and of other
/// programs have recorded nothing, so their export can only name what it is made from.
Provenance provenance_of_source(const ModelSource& model, const megatrain::Checkpoint* checkpoint) {
  if (checkpoint != nullptr) {
    const megatrain::RunState& state = checkpoint->state();
    if (const std::optional<Provenance> saved = provenance_in(state.notes)) return *saved;
    Provenance unrecorded = model.has_frozen_weights() ? starting_provenance(model) : Provenance{};
    unrecorded.step = state.step;
    if (state.notes.contains("--dtype")) unrecorded.dtype = state.notes.at("--dtype");
    return unrecorded;
  }
  const ModelOrigin& origin = model.origin();
  const std::optional<Provenance> own =
      verified_provenance(origin.adapter.empty() ? origin.model : origin.adapter);
  if (own && origin.adapter.empty()) return *own;
  const Provenance made_from = starting_provenance(model);
  return own && own->kind == "adapter" && own->base == made_from.base ? *own : made_from;
}

void write_export(const Options& options, const megatrain::Checkpoint* checkpoint) {
  const ModelSource model(options, checkpoint);
  if (options.no_merge && !model.has_adapters())
    throw UsageError("--no-merge exports adapters, but " + model.name() + " has none");
  if (checkpoint == nullptr) check_adapter_base(model, options);
  refuse_replacing_base(model, options.out);
  Provenance provenance = provenance_of_source(model, checkpoint);
  // A run's folder stands for its checkpoints too, so its weights get the type that those would.
  const bool is_run = checkpoint != nullptr || options.stands_for_run;
  const std::string type = !options.export_type.empty() ? options.export_type
                           : is_run                     ? provenance.dtype
                                                        : "bf16";
  const bool is_exported = checkpoint == nullptr && !model.has_adapters();
  if (options.yarn) provenance.evaluation.reset();  // It was evaluated with other positions.
  const Export result(model, {.type = type,
                              .adapter = options.no_merge,
                              .copies = is_exported && provenance.type == type,
                              .threads = static_cast<int>(options.threads.value_or(0))});
  const ExportLock lock(options.out);
  if (lock.held()) Export::remove_leftovers(options.out);  // This may put a model back.
  refuse_foreign_model(options.out, result.files());
  if (!options.overwrite &&
      std::filesystem::exists(std::filesystem::path(options.out) /
                              (options.no_merge ? "adapter_config.json" : "config.json"))) {
    throw megatrain::IoError(text(options.out, " holds ", options.no_merge ? "an adapter" : "a model",
                                  "; choose another --out, or add --overwrite to replace it"));
  }
  const std::string written = result.write(options.out, provenance);
  if (checkpoint != nullptr)
    std::cout << field("checkpoint", text(model.name(), ", after step ", checkpoint->state().step));
  std::cout << written;
}

}  // namespace

void export_checkpoint(const Options& options) {
  namespace fs = std::filesystem;
  for (fs::path out = fs::weakly_canonical(fs::absolute(options.out)); out.has_relative_path();
       out = out.parent_path()) {
    if (fs::exists(out / "state-00001.safetensors")) {
      throw megatrain::IoError(out.string() + " is a checkpoint; choose an --out outside it");
    }
  }

  if (options.checkpoint.empty()) return write_export(options, nullptr);
  if (use_checkpoint(options.checkpoint,
                     [&](const megatrain::Checkpoint& newest) { write_export(options, &newest); }))
    return;
  throw megatrain::IoError("there is no checkpoint in " + options.checkpoint +
                           "; name a run that has saved or exported weights, or one of its checkpoints");
}

}  // namespace command
