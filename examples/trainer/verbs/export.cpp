// megatrain export: a checkpoint's weights, or a model with an adapter merged, as a Hugging Face folder. It
// allocates no training state.
#include <filesystem>
#include <iostream>

#include "job/exports.hpp"
#include "megatrain/io/checkpoints/checkpoint_folder.hpp"
#include "reports/text.hpp"
#include "run/export_lock.hpp"
#include "run/ownership.hpp"
#include "verbs/verbs.hpp"

namespace command {
namespace {

void write_export(const Options& options, const megatrain::Checkpoint* checkpoint) {
  const ModelSource model(options, checkpoint);
  if (options.no_merge && !model.has_adapters())
    throw UsageError("--no-merge exports adapters, but " + model.name() + " has none");
  std::string type = options.export_type;
  if (type.empty() && checkpoint != nullptr && checkpoint->state().notes.contains("--dtype"))
    type = checkpoint->state().notes.at("--dtype");
  const Export result(model, {.type = type == "fp32" ? type : "bf16",
                              .adapter = options.no_merge,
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
  const std::string written = result.write(options.out);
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
                           "; name a run that had --save-every or --stop-after, or one of its checkpoints");
}

}  // namespace command
