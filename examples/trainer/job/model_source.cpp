#include "job/model_source.hpp"

#include <algorithm>
#include <cstddef>
#include <fstream>
#include <iterator>
#include <nlohmann/json.hpp>
#include <optional>
#include <system_error>
#include <utility>
#include <variant>
#include <vector>

#include "job/model_changes.hpp"
#include "megatrain/io/checkpoints/checkpoint_folder.hpp"
#include "megatrain/io/models/added_tokens.hpp"
#include "megatrain/io/models/longer_context.hpp"
#include "megatrain/io/models/model_folder.hpp"
#include "megatrain/models/mixture.hpp"
#include "reports/command_lines.hpp"
#include "reports/text.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

/// A folder's weights, and those that it lacks: rows for added tokens, and adapters that nobody has trained
/// yet.
megatrain::TensorSource starting_weights(const megatrain::ModelFolder& folder, std::uint64_t seed) {
  return [weights = megatrain::with_mean_rows(folder.weights(), folder.architecture()),
          drawn = megatrain::initial_weights(seed)](const megatrain::Param& tensor, Index offset,
                                                    megatrain::HostView<float> values) {
    (tensor.is_adapter ? drawn : weights)(tensor, offset, values);
  };
}

void refuse_as_model(const megatrain::Checkpoint& checkpoint) {
  throw UsageError(
      text(checkpoint.path().string(),
           " is a checkpoint, which --resume goes on from. For a new run, this gives a folder for --model:",
           export_line(checkpoint.path())));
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

}  // namespace

ModelSource::ModelSource(const Options& options, const megatrain::Checkpoint* checkpoint)
    : fp8_(options.matmul == "fp8") {
  checkpoint != nullptr ? open(options, *checkpoint) : open(options);
  const megatrain::LanguageModel& plain = architecture_->model();
  shape_ = {.parameters = plain.parameters(),
            .active = megatrain::active_parameters(plain),
            .layers = architecture_->layers(),
            .width = plain.width(),
            .vocabulary = plain.vocabulary(),
            .positions = megatrain::context_length(*architecture_),
            .learns_positions = !std::get<0>(plain.stacks).layers.empty(),
            .yarn_base = megatrain::yarn_base(*architecture_),
            .added_rows = shape_.added_rows};
  if (megatrain::LanguageModel copy = plain; options.router_loss > 0 && !megatrain::set_router_loss(copy, 0))
    throw UsageError("--router-loss needs experts, and " + name_ + " has none");
  if (options.verb == Verb::train || options.verb == Verb::plan)
    router_loss_ = static_cast<float>(
        options.router_loss.value_or(pretrained_ ? 0 : architecture_->composition().router_loss));
  if (router_loss_ > 0 && options.waves > 1)
    throw UsageError(
        "the load-balancing loss needs the whole step's routing before any backward pass, so it takes no "
        "--waves; or add --router-loss 0");
  try {
    layouts_ = model().layouts();
  } catch (const megatrain::InvalidArgument& error) {
    throw UsageError(error.what());
  }
  const auto is_matrix = megatrain::block_matrices(plain.head.name);
  for (const megatrain::Param& tensor : megatrain::tensors_of(layouts_)) {
    if (tensor.group.frozen) continue;
    shape_.trainable += tensor.size();
    shape_.trainable_matrices += is_matrix(tensor) * tensor.size();
  }
  if (shape_.trainable == 0)
    throw UsageError("--freeze leaves nothing to train; narrow it, or add --unfreeze");
  if (options.verb == Verb::train && shape_.added_rows > 0)
    warn_of_frozen_rows(megatrain::tensors_of(layouts_), shape_.vocabulary);
  if (checkpoint != nullptr)
    weights_ = checkpoint->weights(megatrain::tensors_of(layouts_), weights_,
                                   static_cast<int>(options.threads.value_or(0)));
}

void ModelSource::open(const Options& options) {
  name_ = options.model.empty() ? options.preset : options.model;
  pretrained_ = !options.model.empty() && !options.from_scratch;
  origin_ = {.name = name_, .seed = static_cast<std::uint64_t>(options.seed.value_or(0))};
  weights_ = megatrain::initial_weights(origin_.seed);
  std::optional<megatrain::Architecture> architecture;
  if (options.model.empty()) {
    architecture = megatrain::preset_architecture(name_);
  } else {
    if (pretrained_ && options.verb == Verb::train) use_checkpoint(name_, refuse_as_model);
    const megatrain::ModelFolder folder(megatrain::find_model(name_, needed_files(options)));
    folder_ = folder.path();
    architecture = with_added_tokens(pretrained_ ? folder.architecture() : folder.architecture().unwrapped(),
                                     folder_, options);
    shape_.added_rows = architecture->model().vocabulary() - folder.architecture().model().vocabulary();
    if (pretrained_) origin_.model = fs::absolute(folder_);
    if (fs::is_directory(name_)) origin_.name = fs::absolute(name_);
    if (pretrained_ && options.verb != Verb::plan) weights_ = starting_weights(folder, origin_.seed);
    for (const std::string& note : folder.notes()) {
      if (options.verb == Verb::train || (options.verb == Verb::eval && !note.ends_with("dropout")))
        warn(note);
    }
  }
  if (options.layers) architecture = architecture->with_layers(*options.layers);
  architecture_ = std::make_shared<megatrain::Architecture>(with_context(*architecture, options));

  megatrain::Tuning& tuning = origin_.tuning;
  if (!options.adapter.empty()) {
    origin_.adapter = fs::absolute(options.adapter);
    tuning = apply_adapter(options.verb == Verb::train);
  }
  if (options.lora) tuning.lora = {*options.lora, options.lora_alpha.value_or(0), options.lora_targets};
  // A vision-language folder's own prefix is understood too.
  const auto own = [&](const std::string& glob) { return architecture_->text_name(glob).value_or(glob); };
  std::ranges::transform(options.freeze, std::back_inserter(tuning.freeze), own);
  std::ranges::transform(options.unfreeze, std::back_inserter(tuning.unfreeze), own);
}

void ModelSource::open(const Options& options, const megatrain::Checkpoint& checkpoint) {
  const auto& files = checkpoint.state().files;
  name_ = folder_ = checkpoint.path();
  if (!files.contains("config.json"))
    throw megatrain::InvalidArgument(name_ + " was saved without a config.json, so its model is unknown");
  architecture_ = std::make_shared<megatrain::Architecture>(
      with_context(megatrain::ModelFolder(folder_).architecture(), options));
  if (!options.adapter.empty())
    throw UsageError("--adapter needs a model, but " + name_ + " is a checkpoint; export it first");
  if (!files.contains(ModelOrigin::file_name)) return;

  origin_ = ModelOrigin::from_json(files.at(ModelOrigin::file_name), name_);
  weights_ = megatrain::initial_weights(origin_.seed);
  if (!options.base.empty()) origin_.model = megatrain::find_model(origin_.name = options.base);
  if (!origin_.model.empty()) {
    if (!fs::is_directory(origin_.model)) {
      throw megatrain::IoError(text(name_, " holds only what was trained, and the rest lay in ",
                                    origin_.model.string(), ", which is gone; name that model with --base"));
    }
    weights_ = starting_weights(megatrain::ModelFolder(origin_.model), origin_.seed);
  }
  // It matters only if some of it was frozen, and then the checkpoint's fingerprint misses it.
  if (fs::is_directory(origin_.adapter) && !origin_.model.empty()) {
    try {
      apply_adapter(false);
    } catch (const megatrain::Error& error) {
      warn(text("the adapter that the run started from is passed over: ", error.what()));
    }
  }
}

megatrain::Tuning ModelSource::apply_adapter(bool warns) {
  const megatrain::AdapterFolder adapter(origin_.adapter, *architecture_);
  for (const std::string& note : adapter.notes()) {
    if (warns) warn(note);
  }
  weights_ = adapter.over(weights_);
  return adapter.tuning();
}

megatrain::LanguageModel ModelSource::model() const {
  megatrain::LanguageModel tuned = architecture_->model();
  tuned.tuning = origin_.tuning;
  tuned.tuning.fp8 = fp8_;
  megatrain::set_router_loss(tuned, router_loss_);
  return tuned;
}

bool ModelSource::has_frozen_weights() const {
  return std::ranges::any_of(layouts_, [](const megatrain::Layout& layout) {
    return std::ranges::any_of(layout.groups(), [](const auto& group) { return group.kind.frozen; });
  });
}

bool ModelSource::tokenizes() const {
  return !folder_.empty() && megatrain::ModelFolder(folder_).has_tokenizer() &&
         !is_byte_tokenizer(folder_ / "tokenizer.json");
}

std::vector<std::string> preset_names() { return megatrain::architecture_names(); }

bool use_checkpoint(const fs::path& path, const std::function<void(const megatrain::Checkpoint&)>& use) {
  if (!fs::is_directory(path) || fs::exists(path / "model.safetensors") ||
      fs::exists(path / "model.safetensors.index.json"))
    return false;
  if (fs::exists(path / "manifest.json")) return use(megatrain::Checkpoint(path)), true;
  return megatrain::CheckpointFolder(fs::exists(path / "checkpoints") ? path / "checkpoints" : path)
      .use_newest(use);
}

}  // namespace command
