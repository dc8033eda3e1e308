// megatrain export: a checkpoint's weights as a Hugging Face folder. It allocates no training state.
#include <filesystem>
#include <iostream>

#include "job/job.hpp"
#include "megatrain/io/checkpoints/checkpoint_folder.hpp"
#include "megatrain/io/models/model_folder.hpp"
#include "reports/text.hpp"
#include "run/export_lock.hpp"
#include "run/ownership.hpp"
#include "verbs/verbs.hpp"

namespace command {
namespace {

void write_export(const Options& options, const megatrain::Checkpoint& checkpoint) {
  const megatrain::RunState& state = checkpoint.state();
  const std::string name = checkpoint.path().string();
  if (!state.files.contains("config.json")) {
    throw megatrain::InvalidArgument(name + " was saved without a config.json, so its model is unknown");
  }
  std::string type = options.export_type;
  if (type.empty())
    type = state.notes.contains("--dtype") && state.notes.at("--dtype") == "fp32" ? "fp32" : "bf16";

  const megatrain::ModelExport result(megatrain::ModelFolder(checkpoint.path()).config(),
                                      {.type = dtype_named(type),
                                       .source = checkpoint.path(),
                                       .threads = static_cast<int>(options.threads.value_or(0))});
  const ExportLock lock(options.out);
  if (lock.held()) megatrain::ModelExport::remove_leftovers(options.out);  // This may put a model back.
  refuse_foreign_model(options.out, result.files());
  if (!options.overwrite && std::filesystem::exists(std::filesystem::path(options.out) / "config.json")) {
    throw megatrain::IoError(options.out +
                             " holds a model; choose another --out, or add --overwrite to replace it");
  }
  const Stopwatch clock;
  result.write(
      [&](const megatrain::Param& tensor, Index offset, megatrain::HostView<float> values) {
        if (checkpoint.shape(tensor.name) != tensor.shape) {
          throw megatrain::InvalidArgument(text(name, ": '", tensor.name, "' does not fit its config.json"));
        }
        checkpoint.read(tensor.name, offset, values);
      },
      options.out);
  std::cout << field("checkpoint", text(name, ", after step ", state.step))
            << field("exported", text(options.out, ", ", format_bytes(result.bytes()), " of ", type, " in ",
                                      duration(clock.seconds())));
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

  const fs::path path = options.checkpoint;
  if (fs::exists(path / "manifest.json")) return write_export(options, megatrain::Checkpoint(path));
  megatrain::CheckpointFolder folder(fs::exists(path / "checkpoints") ? path / "checkpoints" : path);
  if (folder.use_newest([&](const megatrain::Checkpoint& newest) { write_export(options, newest); })) return;
  throw megatrain::IoError("there is no checkpoint in " + path.string() +
                           "; name a run that had --save-every or --stop-after, or one of its checkpoints");
}

}  // namespace command
