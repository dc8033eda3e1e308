#include "training/model/base_model.hpp"

#include <string>

#include "megatrain/io/checkpoints/checkpoint.hpp"
#include "training/stored/stored_run.hpp"
#include "training/support/suggested_commands.hpp"

namespace command {
namespace {

void refuse_checkpoint_as_model(const megatrain::Checkpoint& checkpoint) {
  throw UsageError(
      text(checkpoint.path().string(),
           " is a checkpoint, which --resume goes on from. For a new run, this gives a folder for --model:",
           suggested_export(checkpoint.path())));
}

megatrain::ModelFiles needed_files(const ModelRequest& request) {
  if (request.use == ModelUse::planning) return megatrain::ModelFiles::config;
  return request.source.from_scratch ? megatrain::ModelFiles::all_but_weights : megatrain::ModelFiles::all;
}

}  // namespace

void warn_of_folder(const Words& remarks, const ModelRequest& request, Listener& listener) {
  if (request.use != ModelUse::training) return;
  for (const std::string& remark : remarks) listener.on_warning(remark);
}

megatrain::ModelFolder with_open_weights(const megatrain::ModelFolder& folder, Listener& listener) {
  const ScopedTask task(listener, "checking the weights");
  return folder.opened(task.progress());
}

BaseModel find_base(const ModelRequest& request) {
  const ModelOptions& source = request.source;
  if (source.name.empty()) return {.architecture = megatrain::preset_architecture(source.preset)};
  if (!source.from_scratch && request.use == ModelUse::training)
    use_checkpoint(source.name, refuse_checkpoint_as_model);
  const megatrain::ModelFolder found(megatrain::find_model(source.name, needed_files(request)));
  return {.architecture = found.architecture(),
          .folder = found.path(),
          .pretrained = std::make_shared<const megatrain::ModelFolder>(found)};
}

BaseModel open_base(const BaseModel& found, bool has_tower, const ModelRequest& request, Listener& listener) {
  if (!found.pretrained)
    return {.architecture = has_tower ? found.architecture.with_tower() : found.architecture};
  const bool from_scratch = request.source.from_scratch;
  megatrain::ModelFolder folder = has_tower ? found.pretrained->with_tower() : *found.pretrained;
  if (!from_scratch && request.use != ModelUse::planning) folder = with_open_weights(folder, listener);
  if (request.use == ModelUse::training) warn_of_folder(folder.notes(), request, listener);
  const megatrain::Architecture& architecture = folder.architecture();
  if (from_scratch)
    return {.architecture = has_tower ? architecture : architecture.unwrapped(), .folder = found.folder};
  return {.architecture = architecture,
          .folder = found.folder,
          .pretrained = std::make_shared<const megatrain::ModelFolder>(folder)};
}

}  // namespace command
