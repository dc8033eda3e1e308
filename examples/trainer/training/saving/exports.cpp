#include "training/saving/exports.hpp"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "megatrain/io/models/model_folder.hpp"
#include "training/support/stopwatch.hpp"

namespace command {
namespace {

/// Returns whether `rounded` lies within half a step of bf16 from `exact`.
bool rounds_to(float exact, float rounded) {
  return std::abs(exact - rounded) <= 0x1p-8F * std::abs(exact) + 0x1p-133F;
}

/// Gives the weights in `store`, and takes the bits that its frozen bf16 tensors lack from `origin`. The
/// files of the origin may have been overwritten since, so it is believed only where it rounds to what the
/// run has.
megatrain::TensorSource unrounded(const megatrain::ParameterStore& store,
                                  const megatrain::TensorSource& origin) {
  const auto encoded = std::make_shared<std::set<std::string>>();  // The store has all bits of these.
  for (const megatrain::Param& tensor : store.tensors()) {
    if (tensor.group.encoding && !tensor.group.encoding.is_lossless()) encoded->insert(tensor.name);
  }
  return [&store, origin, encoded](const megatrain::Param& tensor, Index offset,
                                   megatrain::HostView<float> values) {
    store.read(tensor.name, offset, values);
    const megatrain::TileStorage& storage = store.storage_of(tensor.name);
    if (!storage.frozen || storage.type == DType::fp32 || encoded->contains(tensor.name)) return;
    std::vector<float> exact(static_cast<std::size_t>(values.size));
    try {
      origin(tensor, offset, megatrain::view_of(exact));
    } catch (const megatrain::Error&) {
      return;
    }
    if (std::ranges::equal(exact, values, rounds_to)) std::ranges::copy(exact, values.data);
  };
}

/// Returns the tensors of the model's folder that no step, merge or rounding changes.
std::set<std::string> unchanged_tensors(const ModelSource& model, bool copies) {
  if (model.origin().model.empty()) return {};
  if (!copies || rounds_values(model.origin().frozen.format))
    return megatrain::unchanged_tensors(model.layouts(), model.origin().extras);
  std::set<std::string> names;
  for (const megatrain::Param& tensor : megatrain::tensors_in(model.layouts())) names.insert(tensor.name);
  return names;
}

}  // namespace

Export::Export(std::shared_ptr<const ModelSource> model, ExportChoices choices)
    : model_(std::move(model)), choices_(choices) {
  using megatrain::ModelExport;
  if (choices.kind == ExportKind::model) unchanged_ = unchanged_tensors(*model_, choices.copies);
  const ModelOrigin& origin = model_->origin();
  const megatrain::Architecture& architecture = model_->architecture();
  const megatrain::ModelFolder* base = model_->base();
  const megatrain::ExportOptions options{.type = choices.type,
                                         .source = model_->folder(),
                                         .byte_level = choices.byte_level,
                                         .threads = choices.threads,
                                         .chat = model_->chat(),
                                         .base = origin.model,
                                         .unchanged = unchanged_,
                                         .extras = origin.extras,
                                         .all_plain = origin.frozen.format == FrozenFormat::bf16,
                                         .opened_base = base != nullptr ? base->held_weights() : nullptr,
                                         .from_scratch = origin.model.empty()};
  const megatrain::Tuning tuning = model_->language_model().tuning;  // An adapter records its encoding.
  export_ = std::make_shared<ModelExport>(
      choices.kind == ExportKind::adapter ? ModelExport::adapter(architecture, tuning, origin.name, options)
                                          : ModelExport(architecture, options));
}

ExportForm Export::form() const {
  return {.kind = choices_.kind, .type = choices_.kind == ExportKind::adapter ? DType::fp32 : choices_.type};
}

Index Export::bytes() const {
  constexpr Index provenance_bytes = megatrain::KiB;
  return export_->bytes() + provenance_bytes;
}

const std::map<std::string, std::string>& Export::files() const { return export_->files(); }

void Export::check(const std::filesystem::path& folder) const {
  try {
    export_->check(folder);
  } catch (const megatrain::IoError& error) {
    throw megatrain::IoError(
        text(error.what(), " (--out names the place, and --export none writes no model)"));
  }
}

/// Gives the values to write. `computed` is the type that the run computed with.
megatrain::TensorSource Export::values(const megatrain::ParameterStore* store, DType computed) const {
  megatrain::TensorSource exact =
      store != nullptr ? unrounded(*store, model_->weights()) : model_->held_weights();
  if (choices_.kind == ExportKind::adapter) return exact;
  const std::vector<megatrain::Param> tensors = megatrain::tensors_of(model_->layouts());
  if (choices_.type == DType::fp32) return megatrain::merged(tensors, exact);

  // In bf16, a changed tensor is rounded from what the run computed with. An unchanged one keeps its bits.
  const megatrain::TensorSource rounded =
      megatrain::merged_in_bf16(tensors, store != nullptr ? store->source() : exact, computed);
  return
      [this, exact, rounded](const megatrain::Param& tensor, Index offset, megatrain::HostView<float> out) {
        const megatrain::TensorSource& source = unchanged_.contains(tensor.name) ? exact : rounded;
        source(tensor, offset, out);
      };
}

ExportWritten Export::write(const std::filesystem::path& folder, Provenance provenance, Listener& listener,
                            const megatrain::ParameterStore* store) const {
  const ScopedTask task(listener, text("exporting the ", name()));
  const Stopwatch clock;
  provenance.form = form();
  try {
    export_->write(values(store, provenance.dtype), folder, nlohmann::json::parse(provenance.to_json()),
                   task.progress());
  } catch (const megatrain::NumericError& error) {
    throw megatrain::NumericError(text("the weights are not exported, since ", error.what()));
  }
  return {.folder = folder,
          .bytes = export_->bytes(),
          .type = dtype_name(form().type),
          .seconds = clock.seconds()};
}

void Export::remove_leftovers(const std::filesystem::path& folder) {
  megatrain::ModelExport::remove_leftovers(folder);
}

void refuse_replacing_base(const ModelSource& model, const std::filesystem::path& folder) {
  const ModelOrigin& origin = model.origin();
  const bool needs_base = model.has_frozen_weights() && is_same_file(origin.model, folder);
  const bool adapter_has_frozen_tensors =
      !origin.tuning.freeze.empty() || !origin.extras.replaced.empty() || origin.extras.untied;
  const bool needs_adapter = adapter_has_frozen_tensors && is_same_file(origin.adapter, folder);
  if (!needs_base && !needs_adapter) return;
  throw UsageError(text("the export would replace ", folder.string(),
                        ", whose frozen weights the adapter and the checkpoints need; choose another --out"));
}

}  // namespace command
