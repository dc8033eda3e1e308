#include "training/model/model_identity.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "cli/reports/progress.hpp"
#include "megatrain/io/models/model_folder.hpp"
#include "megatrain/io/models/weights_fingerprint.hpp"
#include "training/stored/stored_run.hpp"
#include "training/support/field_hash.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

std::string base_fingerprint(const ModelSource& model) {
  const fs::path& path = model.origin().model;
  if (path.empty()) return text("random weights from seed ", model.origin().seed);
  static std::map<fs::path, std::string> known;  // A folder is read once, however often it is asked for.
  std::string& fingerprint = known[path];
  if (fingerprint.empty()) {
    StatusLine status(Output::errors);
    status.show("reading the weights of " + path.string());
    const megatrain::ModelFolder folder(path);
    const auto tensors = megatrain::tensors_of(folder.architecture().model().layouts());
    fingerprint = text(std::hex, megatrain::exact_fingerprint(tensors, folder.weights()));
  }
  return fingerprint;
}

/// It covers the adapter's tensors, and the scale of each module. Empty if there is no adapter to read.
std::string adapter_fingerprint(const ModelSource& model) {
  const fs::path file = model.origin().adapter / "adapter_model.safetensors";
  if (model.origin().adapter.empty() || !fs::exists(file)) return "";
  const megatrain::SafetensorsReader reader(file);
  std::vector<megatrain::Param> tensors;
  for (const megatrain::StoredTensor& stored : reader.tensors())
    tensors.push_back({stored.name, stored.shape});
  const auto read = [&](const megatrain::Param& tensor, Index offset, megatrain::HostView<float> values) {
    reader.read(tensor.name, offset, values);
  };
  FieldHash hash;
  hash.add(text(megatrain::exact_fingerprint(tensors, read)));
  for (const megatrain::Param& tensor : megatrain::tensors_of(model.layouts())) {
    if (tensor.projection && tensor.projection->adapter) hash.add(exact(tensor.projection->adapter->scale));
  }
  return hash.hex();
}

std::map<std::string, std::string> settings_notes(const megatrain::Architecture& architecture) {
  std::map<std::string, std::string> notes;
  for (const auto& [name, value] : architecture.settings()) notes[setting_prefix + name] = value;
  return notes;
}

std::string name_without_path(const std::string& name) {
  const fs::path path = fs::path(name).lexically_normal();
  if (!path.is_absolute()) return name;
  return (path.has_filename() ? path : path.parent_path()).filename();
}

}  // namespace

std::map<std::string, std::string> model_traits(const ModelSource& model) {
  std::map<std::string, std::string> traits = settings_notes(model.architecture());
  traits["--model"] =
      model.pretrained() ? "weights with the fingerprint " + base_fingerprint(model) : "random weights";
  const std::string adapter = adapter_fingerprint(model);
  // A resume can do without the adapter's folder. What is not there cannot have changed, and gets no note.
  if (!adapter.empty()) traits["--adapter"] = "weights with the fingerprint " + adapter;
  if (model.origin().adapter.empty()) traits["--adapter"] = "";
  if (const auto& lora = model.origin().tuning.lora; lora && !model.origin().adapter.empty())
    traits["the adapter's scale"] = text(lora->scale());
  return traits;
}

std::string config_text(const ModelSource& model) {
  return model.architecture().export_config(megatrain::DType::bf16).dump();
}

std::map<std::string, std::string> config_traits(const std::string& config) {
  return settings_notes(
      megatrain::Architecture(nlohmann::json::parse(config), "the stored run's config.json"));
}

std::string sampled_weights_note(const ModelSource& model) {
  if (!model.pretrained()) return "random weights";
  const fs::path& folder = model.origin().model;
  const fs::path single = folder / "model.safetensors";
  const megatrain::SafetensorsReader reader(fs::exists(single) ? single
                                                               : folder / "model.safetensors.index.json");
  std::uint64_t sum = 0;
  for (const megatrain::StoredTensor& tensor : reader.tensors()) {
    if (tensor.type != "F32" && tensor.type != "F16" && tensor.type != "BF16") continue;
    std::vector<float> values(static_cast<std::size_t>(std::min<Index>(tensor.size, 256)));
    reader.read(tensor.name, 0, megatrain::view_of(values));
    megatrain::Random hash = megatrain::Random(0).fork(tensor.name);
    for (const float value : values) hash = hash.fork(Index{std::bit_cast<std::int32_t>(value)});
    sum += hash.bits(0);
  }
  return text("weights with the fingerprint ", std::hex, sum);
}

Provenance starting_provenance(const ModelSource& model) {
  return {.base_name = name_without_path(model.origin().name),
          .base = base_fingerprint(model),
          .adapter = adapter_fingerprint(model)};
}

void check_adapter_base(const ModelSource& model, const Options& options) {
  const bool resumes = options.resumed && !options.resumed->checkpoint.empty();
  if (model.origin().adapter.empty() || options.allow_other_base || resumes) return;
  const std::optional<Provenance> adapter = verified_provenance(model.origin().adapter);
  if (!adapter || adapter->kind != "adapter" || adapter->base == base_fingerprint(model)) return;

  const std::optional<Provenance> given =
      model.pretrained() ? verified_provenance(model.origin().model) : std::nullopt;
  // `--steps 0` exports the base itself, which is how random weights get a folder.
  if (given && given->step == 0 && given->adapter.empty() && given->base == adapter->base) return;
  const bool is_merge = given && given->run == adapter->run && !given->run.empty();
  throw megatrain::InvalidArgument(
      text("the adapter ", model.origin().adapter.string(), " was trained on ",
           adapter->base_name.empty() ? adapter->base : printable(adapter->base_name), ", and ", model.name(),
           is_merge ? " has that adapter merged already, so leave out --adapter" : " has other weights",
           "; name its base with --model, or add --allow-other-base to apply it all the same"));
}

}  // namespace command
