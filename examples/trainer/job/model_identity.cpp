#include "job/model_identity.hpp"

#include <bit>

#include "megatrain/io/models/model_folder.hpp"
#include "reports/text.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

/// A hash of the first values of each tensor. It does not depend on their order in the files.
std::uint64_t sample_weights(const fs::path& folder) {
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
  return sum;
}

}  // namespace

std::string weights_fingerprint(const ModelSource& model) {
  if (model.origin().model.empty()) return "";
  const megatrain::ModelFolder folder(model.origin().model);
  return text(std::hex, megatrain::fingerprint(megatrain::tensors_of(folder.architecture().model().layouts()),
                                               folder.weights()));
}

std::map<std::string, std::string> model_traits(const ModelSource& model) {
  std::map<std::string, std::string> traits{
      {"--model", model.pretrained()
                      ? text("weights with the fingerprint ", std::hex, sample_weights(model.folder()))
                      : "random weights"}};
  if (!model.origin().adapter.empty())
    traits["the adapter's scale"] = text(model.origin().tuning.lora->scale());
  // Where it can, it spells the shape anew, so that only what the library reads of it counts.
  const auto shape = megatrain::model_config(model.architecture());
  auto config = shape ? nlohmann::json::parse(megatrain::ModelExport(*shape).files().at("config.json"))
                      : model.architecture().text_config();
  for (const char* key :
       {"dtype", "torch_dtype", "bos_token_id", "eos_token_id", "transformers_version", "_name_or_path"})
    config.erase(key);
  for (const auto& entry : config.items()) traits["the model's " + entry.key()] = entry.value().dump();
  return traits;
}

}  // namespace command
