#include "training/saving/exports.hpp"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "megatrain/io/models/model_export.hpp"
#include "training/support/text.hpp"
#include "training/workload/workload.hpp"

namespace command {
namespace {

/// A run holds frozen weights in bf16 alone, so `origin` gives them their other bits back. It is believed
/// only where it rounds to what the run has: its files may have been overwritten since.
megatrain::TensorSource unrounded(const megatrain::ParameterStore& store,
                                  const megatrain::TensorSource& origin) {
  return [&store, origin](const megatrain::Param& tensor, Index offset, megatrain::HostView<float> values) {
    store.read(tensor.name, offset, values);
    const megatrain::TileStorage& storage = store.storage_of(tensor.name);
    if (!storage.frozen || storage.type == megatrain::DType::fp32) return;
    std::vector<float> exact(static_cast<std::size_t>(values.size));
    try {
      origin(tensor, offset, megatrain::view_of(exact));
    } catch (const megatrain::Error&) {
      return;
    }
    const auto rounds_to = [](float whole, float rounded) {
      return std::abs(whole - rounded) <= 0x1p-8F * std::abs(whole) + 0x1p-133F;
    };
    if (std::ranges::equal(exact, values, rounds_to)) std::ranges::copy(exact, values.data);
  };
}

/// Of a model that was read from a folder, the tensors that neither a step nor a merge changes.
std::set<std::string> unchanged_tensors(const ModelSource& model, bool copies) {
  std::set<std::string> names;
  if (model.origin().model.empty()) return names;
  const std::vector<megatrain::Param> tensors = megatrain::tensors_of(model.layouts());
  for (const megatrain::Param& tensor : tensors) {
    const bool is_adapted = tensor.projection && tensor.projection->adapter;
    if (copies || (tensor.group.frozen && !tensor.is_adapter && !is_adapted)) names.insert(tensor.name);
  }
  for (const megatrain::Param& tensor : tensors) {
    if (tensor.rows_of) names.erase(tensor.rows_of->table);
  }
  for (const std::string& name : model.origin().extras.saved) names.erase(name);
  for (const std::string& name : model.origin().extras.replaced) names.erase(name);
  return names;
}

}  // namespace

Export::Export(const ModelSource& model, ExportChoices choices)
    : model_(&model), choices_(std::move(choices)), unchanged_(unchanged_tensors(model, choices_.copies)) {
  using megatrain::ModelExport;
  const ModelOrigin& origin = model.origin();
  const megatrain::ExportOptions options{.type = dtype_named(choices_.type),
                                         .source = model.folder(),
                                         .byte_level = choices_.byte_level,
                                         .threads = choices_.threads,
                                         .chat = model.chat,
                                         .base = origin.model,
                                         .unchanged = unchanged_,
                                         .extras = origin.extras};
  export_ = std::make_shared<ModelExport>(
      choices_.adapter ? ModelExport::adapter(model.architecture(), origin.tuning, origin.name, options)
                       : ModelExport(model.architecture(), options));
}

Index Export::bytes() const { return export_->bytes() + megatrain::KiB; }  // With the provenance.

const std::map<std::string, std::string>& Export::files() const { return export_->files(); }

void Export::check(const std::filesystem::path& folder) const {
  try {
    export_->check(folder);
  } catch (const megatrain::IoError& error) {
    throw megatrain::IoError(
        text(error.what(), " (--out names the place, and --export none writes no model)"));
  }
}

megatrain::TensorSource Export::values(const megatrain::ParameterStore* store,
                                       megatrain::DType computed) const {
  megatrain::TensorSource exact = store != nullptr ? unrounded(*store, model_->weights()) : model_->weights();
  if (choices_.adapter) return exact;
  const std::vector<megatrain::Param> tensors = megatrain::tensors_of(model_->layouts());
  if (choices_.type == "fp32") return megatrain::merged(tensors, exact);
  const megatrain::TensorSource rounded =
      megatrain::merged_in_bf16(tensors, store != nullptr ? store->source() : exact, computed);
  return
      [this, exact, rounded](const megatrain::Param& tensor, Index offset, megatrain::HostView<float> part) {
        const megatrain::TensorSource& source = unchanged_.contains(tensor.name) ? exact : rounded;
        source(tensor, offset, part);
      };
}

std::string Export::write(const std::filesystem::path& folder, Provenance provenance,
                          const megatrain::ParameterStore* store) const {
  const Stopwatch clock;
  provenance.kind = name();
  provenance.type = type();
  try {
    export_->write(values(store, dtype_named(provenance.dtype)), folder,
                   nlohmann::json::parse(provenance.to_json()));
  } catch (const megatrain::NumericError& error) {
    throw megatrain::NumericError(text("the weights are not exported, since ", error.what()));
  }
  return field("exported", text(folder.string(), ", ", format_bytes(export_->bytes()), " of ", type(), " in ",
                                duration(clock.seconds())));
}

void Export::remove_leftovers(const std::filesystem::path& folder) {
  megatrain::ModelExport::remove_leftovers(folder);
}

}  // namespace command
