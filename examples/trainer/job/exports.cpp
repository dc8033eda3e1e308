#include "job/exports.hpp"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "job/job.hpp"
#include "megatrain/io/models/model_export.hpp"
#include "reports/text.hpp"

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

}  // namespace

Export::Export(const ModelSource& model, ExportChoices choices)
    : model_(&model), choices_(std::move(choices)) {
  using megatrain::ModelExport;
  const ModelOrigin& origin = model.origin();
  const megatrain::ExportOptions options{.type = dtype_named(choices_.type),
                                         .source = model.folder(),
                                         .byte_level = choices_.byte_level,
                                         .threads = choices_.threads,
                                         .chat = model.chat,
                                         .base = origin.model};
  export_ = std::make_shared<ModelExport>(
      choices_.adapter ? ModelExport::adapter(model.architecture(), origin.tuning, origin.name, options)
                       : ModelExport(model.architecture(), options));
}

Index Export::bytes() const { return export_->bytes(); }

const std::map<std::string, std::string>& Export::files() const { return export_->files(); }

void Export::check(const std::filesystem::path& folder) const {
  try {
    export_->check(folder);
  } catch (const megatrain::IoError& error) {
    throw megatrain::IoError(
        text(error.what(), " (--out names the place, and --export none writes no model)"));
  }
}

std::string Export::write(const std::filesystem::path& folder, const megatrain::ParameterStore* store) const {
  const Stopwatch clock;
  const megatrain::TensorSource weights =
      store != nullptr ? unrounded(*store, model_->weights()) : model_->weights();
  export_->write(
      choices_.adapter ? weights : megatrain::merged(megatrain::tensors_of(model_->layouts()), weights),
      folder);
  return field("exported",
               text(folder.string(), ", ", format_bytes(bytes()), " of ",
                    choices_.adapter ? "fp32" : choices_.type, " in ", duration(clock.seconds())));
}

void Export::remove_leftovers(const std::filesystem::path& folder) {
  megatrain::ModelExport::remove_leftovers(folder);
}

}  // namespace command
