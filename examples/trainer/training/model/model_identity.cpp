#include "training/model/model_identity.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string_view>
#include <vector>

#include "megatrain/io/models/model_folder.hpp"
#include "megatrain/io/models/weights_fingerprint.hpp"
#include "training/support/field_hash.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

constexpr const char* setting_prefix = "the model's ";
constexpr const char* fingerprint_prefix = "weights with the fingerprint ";
/// If a model had its tower, `Provenance::base` goes on with this, and with that tower's fingerprint.
constexpr std::string_view tower_infix = ", tower ";

std::string without_tower(const std::string& base) { return base.substr(0, base.find(tower_infix)); }

std::string describe_base(const ModelSource& model, Listener& listener) {
  const std::string& tower = model.tower_fingerprint(listener);
  return model.base_fingerprint(listener) + (tower.empty() ? "" : text(tower_infix, tower));
}

/// Hashes the adapter's tensors, and the scale of each module. Returns "" if there is no adapter to read.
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
  for (const megatrain::Param& tensor : megatrain::tensors_in(model.layouts())) {
    if (tensor.projection && tensor.projection->adapter) hash.add(exact(tensor.projection->adapter->scale));
  }
  return hash.hex();
}

Notes settings_of(const megatrain::Architecture& architecture) {
  Notes notes;
  for (const auto& [name, value] : architecture.settings()) notes[setting_prefix + name] = value;
  return notes;
}

/// An export may be published, so it does not tell where its base lay on the user's machine.
std::string name_without_path(const std::string& name) {
  return fs::path(name).is_absolute() ? last_name(name).string() : name;
}

}  // namespace

Notes note_model(const ModelSource& model, Listener& listener) {
  Notes notes = settings_of(model.architecture());
  notes["--model"] =
      model.pretrained() ? fingerprint_prefix + model.base_fingerprint(listener) : "random weights";
  if (const std::string& tower = model.tower_fingerprint(listener); !tower.empty())
    notes["the tower"] = fingerprint_prefix + tower;
  for (const auto& [name, value] : model.architecture().composition().tower_settings)
    notes["the tower's " + name] = value;

  const ModelOrigin& origin = model.origin();
  if (origin.adapter.empty()) {
    notes["--adapter"] = "";
    return notes;
  }
  // A resume can do without the adapter's folder. What is not there cannot have changed, so it gets no note.
  const std::string adapter = adapter_fingerprint(model);
  if (!adapter.empty()) notes["--adapter"] = fingerprint_prefix + adapter;
  if (origin.tuning.lora) notes["the adapter's scale"] = text(origin.tuning.lora->scale());
  return notes;
}

bool is_model_setting(const std::string& note_name) { return note_name.starts_with(setting_prefix); }

std::string config_text(const ModelSource& model) {
  return model.architecture().export_config(megatrain::DType::bf16).dump();
}

Notes note_settings(const std::string& config) {
  return settings_of(megatrain::Architecture(nlohmann::json::parse(config), "the stored run's config.json"));
}

std::string weights_note_of_version_0_1(const ModelSource& model) {
  if (!model.pretrained()) return "random weights";
  constexpr Index values_per_tensor = 256;
  const fs::path single_file = model.origin().model / "model.safetensors";
  const fs::path index_file = model.origin().model / "model.safetensors.index.json";
  const megatrain::SafetensorsReader reader(fs::exists(single_file) ? single_file : index_file);
  std::uint64_t sum = 0;
  for (const megatrain::StoredTensor& tensor : reader.tensors()) {
    if (tensor.type != "F32" && tensor.type != "F16" && tensor.type != "BF16") continue;
    std::vector<float> values(static_cast<std::size_t>(std::min(tensor.size, values_per_tensor)));
    reader.read(tensor.name, 0, megatrain::view_of(values));
    megatrain::Random hash = megatrain::Random(0).fork(tensor.name);
    for (const float value : values) hash = hash.fork(Index{std::bit_cast<std::int32_t>(value)});
    sum += hash.bits(0);
  }
  return text(fingerprint_prefix, std::hex, sum);
}

bool is_note_of_expanded_weights(const std::string& note, const ModelSource& model, Listener& listener) {
  const std::string prefix = fingerprint_prefix;
  return note.starts_with(prefix) && model.has_expanded_fingerprint(note.substr(prefix.size()), listener);
}

Provenance starting_provenance(const ModelSource& model, Listener& listener) {
  return {.base_name = name_without_path(model.origin().name),
          .base = describe_base(model, listener),
          .adapter = adapter_fingerprint(model)};
}

bool is_base_of(const Provenance& weights, const ModelSource& model, Listener& listener) {
  // The towers are compared only if both sides have one.
  const std::string own = describe_base(model, listener);
  return weights.base == own || weights.base == without_tower(own) || without_tower(weights.base) == own;
}

void check_adapter_base(const ModelSource& model, Listener& listener) {
  const ModelRequest& request = model.request();
  const ModelOrigin& origin = model.origin();
  if (origin.adapter.empty() || request.source.allow_other_base || request.resumes_checkpoint()) return;
  const std::optional<Provenance> adapter = verified_provenance(origin.adapter);
  if (!adapter || !adapter->is_adapter() || is_base_of(*adapter, model, listener)) return;
  if (model.has_expanded_fingerprint(adapter->base, listener)) return;

  // `--steps 0` exports the base itself, which is how random weights get a folder.
  const std::optional<Provenance> given =
      model.pretrained() ? verified_provenance(origin.model) : std::nullopt;
  const bool is_export_of_base = given && given->step == 0 && given->adapter.empty() &&
                                 without_tower(given->base) == without_tower(adapter->base);
  if (is_export_of_base) return;

  const bool is_merge_of_adapter = given && given->run == adapter->run && !given->run.empty();
  throw megatrain::InvalidArgument(text(
      "the adapter ", origin.adapter.string(), " was trained on ",
      adapter->base_name.empty() ? adapter->base : printable(adapter->base_name), ", and ", model.name(),
      is_merge_of_adapter ? " has that adapter merged already, so leave out --adapter" : " has other weights",
      "; name its base with --model, or add --allow-other-base to apply it all the same"));
}

}  // namespace command
