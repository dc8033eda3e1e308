#include "job/model_source.hpp"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>
#include <variant>
#include <vector>

#include "megatrain/io/models/model_folder.hpp"
#include "reports/text.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

void set_layers(megatrain::ModelConfig& config, Index layers) {
  std::visit([&](auto& shape) { shape.layers = layers; }, config);
  auto* llama = std::get_if<megatrain::LlamaConfig>(&config);
  if (llama == nullptr || llama->windows.empty()) return;
  const Index last = llama->windows.back();  // Added layers are like the last one.
  llama->windows.resize(static_cast<std::size_t>(layers), last);
}

Shape shape_of(const megatrain::ModelConfig& config) {
  return std::visit(
      [](const auto& c) {
        return Shape{.parameters = megatrain::make_model(c).parameters(),
                     .layers = c.layers,
                     .width = c.width,
                     .vocabulary = c.vocabulary,
                     .positions = c.positions};
      },
      config);
}

megatrain::ModelFiles needed_files(const Options& options) {
  if (options.verb == Verb::plan) return megatrain::ModelFiles::config;
  return options.from_scratch ? megatrain::ModelFiles::all_but_weights : megatrain::ModelFiles::all;
}

/// Whether a tokenizer is the one that a byte-level export gets. Such a model reads text as it did before
/// its export, with no need of Python.
bool is_byte_tokenizer(const fs::path& file) {
  using Json = nlohmann::json;
  std::error_code missing;
  if (fs::file_size(file, missing) > 16 * megatrain::KiB) return false;
  const Json tokenizer = Json::parse(std::ifstream(file), nullptr, false);
  const auto at = [&](const char* path) {
    const Json::json_pointer pointer(path);
    return tokenizer.contains(pointer) ? tokenizer[pointer] : Json();
  };
  return at("/pre_tokenizer/type") == "ByteLevel" && at("/pre_tokenizer/add_prefix_space") == false &&
         at("/model/vocab").size() == 256 && at("/model/vocab/A") == 'A' && at("/model/vocab/\u0100") == 0 &&
         at("/model/merges").empty() && at("/added_tokens").empty() && at("/normalizer").is_null();
}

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

ModelSource::ModelSource(const Options& options)
    : name_(options.model.empty() ? options.preset : options.model),
      pretrained_(!options.model.empty() && !options.from_scratch) {
  if (options.model.empty()) {
    config_ = megatrain::preset(name_);
  } else {
    folder_ = std::make_shared<megatrain::ModelFolder>(megatrain::find_model(name_, needed_files(options)));
    config_ = folder_->config();
    if (pretrained_ && options.verb != Verb::plan) folder_->check_weights();
    for (const std::string& note : folder_->notes()) {
      if (options.verb == Verb::train || (options.verb == Verb::eval && !note.ends_with("dropout")))
        warn(note);
    }
  }
  if (options.layers) set_layers(config_, *options.layers);
  shape_ = shape_of(config_);
}

fs::path ModelSource::folder() const { return folder_ ? folder_->path() : ""; }

bool ModelSource::tokenizes() const {
  return folder_ && folder_->has_tokenizer() && !is_byte_tokenizer(folder() / "tokenizer.json");
}

std::map<std::string, std::string> ModelSource::traits() const {
  std::map<std::string, std::string> traits{
      {"--model", pretrained_ ? text("weights with the fingerprint ", std::hex, sample_weights(folder()))
                              : "random weights"}};
  try {
    auto config = nlohmann::json::parse(megatrain::ModelExport(config_).files().at("config.json"));
    for (const char* key : {"dtype", "torch_dtype", "bos_token_id", "eos_token_id"}) config.erase(key);
    for (const auto& entry : config.items()) traits["the model's " + entry.key()] = entry.value().dump();
  } catch (const megatrain::InvalidArgument&) {  // No config.json describes it.
    traits["the model's parameters"] = text(shape_.parameters);
  }
  return traits;
}

void ModelSource::set_weights(megatrain::ParameterStore& store, std::uint64_t seed, int threads) const {
  if (pretrained_) return folder_->load(store, threads);
  store.initialize(seed, threads);
}

Export::Export(const ModelSource& model, megatrain::DType type, bool byte_level, int threads)
    : export_(std::make_shared<megatrain::ModelExport>(model.config(),
                                                       megatrain::ExportOptions{.type = type,
                                                                                .source = model.folder(),
                                                                                .byte_level = byte_level,
                                                                                .threads = threads,
                                                                                .chat = model.chat})) {}

const std::map<std::string, std::string>& Export::files() const { return export_->files(); }

Index Export::bytes() const { return export_->bytes(); }

void Export::check(const fs::path& folder) const {
  try {
    export_->check(folder);
  } catch (const megatrain::IoError& error) {
    throw megatrain::IoError(
        text(error.what(), " (--out names the place, and --export none writes no model)"));
  }
}

void Export::write(const megatrain::ParameterStore& store, const fs::path& folder) const {
  export_->write(store, folder);
}

void Export::remove_leftovers(const fs::path& folder) { megatrain::ModelExport::remove_leftovers(folder); }

}  // namespace command
