#include "training/run/conversion.hpp"

#include <memory>
#include <optional>

#include "megatrain/io/checkpoints/checkpoint.hpp"
#include "training/model/model_identity.hpp"

namespace command {
namespace {

/// A checkpoint of version 0.1 has no record, so its export can only say what it was made from.
Provenance provenance_of_checkpoint(const ModelSource& model, const megatrain::RunState& state,
                                    Listener& listener) {
  if (const std::optional<Provenance> saved = provenance_in(state.notes)) return *saved;
  Provenance derived = model.has_frozen_weights() ? starting_provenance(model, listener) : Provenance{};
  derived.step = state.step;
  if (state.notes.contains("--dtype") && state.notes.at("--dtype") == "fp32") derived.dtype = DType::fp32;
  return derived;
}

/// Returns the adapter's own record if it was trained on this base, or the model's own if there is no
/// adapter. Folders of version 0.1 and of other programs have none, so their export can only say what it was
/// made from.
Provenance provenance_of_folders(const ModelSource& model, Listener& listener) {
  const ModelOrigin& origin = model.origin();
  const bool has_adapter = !origin.adapter.empty();
  const std::optional<Provenance> own = verified_provenance(has_adapter ? origin.adapter : origin.model);
  if (own && !has_adapter) return *own;
  if (own && own->is_adapter() && is_base_of(*own, model, listener)) return *own;
  return starting_provenance(model, listener);
}

}  // namespace

Conversion resolve_conversion(const ModelRequest& request, const megatrain::Checkpoint* checkpoint,
                              const ExportOptions& wanted, const std::filesystem::path& folder,
                              Listener& listener) {
  const auto model = std::make_shared<const ModelSource>(request, checkpoint, listener);
  if (wanted.no_merge && !model->has_adapters())
    throw UsageError("--no-merge exports adapters, but " + model->name() + " has none");
  if (checkpoint == nullptr) check_adapter_base(*model, listener);
  refuse_replacing_base(*model, folder);

  Provenance provenance = checkpoint != nullptr
                              ? provenance_of_checkpoint(*model, checkpoint->state(), listener)
                              : provenance_of_folders(*model, listener);
  // A recorded loss no longer holds with other positions, or with weights that are rounded now.
  if (request.source.yarn || rounds_values(request.source.frozen_format)) provenance.evaluation.reset();

  // A run's weights get the type that the run computed with, whether they come from a checkpoint or an
  // export.
  const bool is_of_run = checkpoint != nullptr || request.stands_for_run;
  const DType usual_type = is_of_run ? provenance.dtype : DType::bf16;
  const DType type = wanted.type ? weights_type(*wanted.type) : usual_type;
  const bool is_export_of_that_type =
      checkpoint == nullptr && !model->has_adapters() && provenance.form && provenance.form->type == type;
  const ExportChoices choices{.kind = wanted.no_merge ? ExportKind::adapter : ExportKind::model,
                              .type = type,
                              .copies = is_export_of_that_type,
                              .threads = request.threads};
  return {.format = Export(model, choices), .provenance = provenance};
}

Export resolve_merge(const RunSpec& spec, const std::filesystem::path& adapter,
                     const std::filesystem::path& folder, Listener& listener) {
  // The exported adapter brings the run's tuning and its stretched positions, so the options give neither.
  ModelRequest request = spec.workload.model->request();
  request.use = ModelUse::exporting;
  request.source.adapter = adapter;
  request.source.yarn.reset();
  request.tuning = {};
  request.resumed = nullptr;
  const auto model = std::make_shared<const ModelSource>(request, nullptr, listener);
  Export merged(model, spec.exports.choices);
  refuse_replacing_base(*model, folder);
  return merged;
}

}  // namespace command
