#include "training/model/opened_model.hpp"

#include <algorithm>
#include <filesystem>
#include <optional>
#include <system_error>
#include <utility>

#include "megatrain/io/checkpoints/checkpoint.hpp"
#include "megatrain/io/models/added_tokens.hpp"
#include "megatrain/io/models/model_folder.hpp"
#include "training/model/model_changes.hpp"
#include "training/model/model_source.hpp"
#include "training/model/model_tuning.hpp"
#include "training/stored/stored_run.hpp"
#include "training/support/suggested_commands.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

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

bool has_adapter_config(const fs::path& folder) {
  std::error_code missing;
  return !folder.empty() && fs::exists(folder / "adapter_config.json", missing);
}

/// The origin of the run that --resume goes on with, if its checkpoint has one.
std::optional<ModelOrigin> resumed_origin(const Options& options) {
  if (!options.resumed || !options.resumed->files.contains(ModelOrigin::file_name)) return std::nullopt;
  return ModelOrigin::from_json(options.resumed->files.at(ModelOrigin::file_name),
                                options.resumed->checkpoint.string());
}

/// The adapter to apply, or an empty path. A resumed run remembers its own. As in transformers, one that lies
/// beside the model's weights is applied without being named; and as in PEFT, a named one takes its place.
fs::path choose_adapter(const Options& options, const fs::path& model,
                        const std::optional<ModelOrigin>& resumed) {
  const fs::path named = options.adapter.empty() ? fs::path() : fs::absolute(options.adapter);
  const bool has_own = has_adapter_config(model) && !began_in_version_0_1(options);
  if (has_own && options.lora) {
    throw UsageError(text(options.model,
                          " has an adapter beside its weights. Leave out --lora to train that one further, "
                          "or merge it first, and give the result as --model:",
                          command_line({"export", "--model", model, "--adapter", model, "--out", "merged"})));
  }
  if (resumed && !resumed->adapter.empty() && !options.lora && !has_adapter_config(named))
    return has_own && resumed->adapter == resumed->model ? model : resumed->adapter;
  if (!has_own) return named;
  std::error_code missing;
  if (named.empty() || fs::equivalent(named, model, missing)) return model;
  warn("--adapter takes the place of the adapter beside the weights of " + options.model);
  return named;
}

megatrain::AdapterFolder read_adapter(const fs::path& folder, const megatrain::Architecture& base,
                                      const Options& options) {
  return {folder, base, {.may_change_architecture = true, .text_only = options.verb == Verb::eval}};
}

/// The folder with the adapter's tokenizer and templates, of which a checkpoint has a copy. Version 0.1
/// passed them over.
fs::path adapter_tokenizer(const Options& options, const OpenedModel& model) {
  if (began_in_version_0_1(options)) return {};
  return model.adapter_failure.empty() ? model.origin.adapter : options.resumed->checkpoint;
}

}  // namespace

megatrain::TensorSource weights_of_base(const ModelOrigin& origin) {
  megatrain::TensorSource drawn = megatrain::initial_weights(origin.seed);
  if (origin.model.empty()) return drawn;
  const megatrain::ModelFolder folder(origin.model);
  return megatrain::with_table_rows(
      [stored = megatrain::with_mean_rows(folder.weights(), folder.architecture()), drawn = std::move(drawn)](
          const megatrain::Param& tensor, Index offset, megatrain::HostView<float> values) {
        (tensor.is_adapter ? drawn : stored)(tensor, offset, values);
      });
}

OpenedModel open_model(const Options& options) {
  OpenedModel model{.name = options.model.empty() ? options.preset : options.model,
                    .origin = {.seed = static_cast<std::uint64_t>(options.seed.value_or(0))},
                    .pretrained = !options.model.empty() && !options.from_scratch};
  ModelOrigin& origin = model.origin;

  // 1. The base: its shape and its weights.
  std::optional<megatrain::Architecture> base;
  fs::path folder;
  if (options.model.empty()) {
    base = megatrain::preset_architecture(model.name);
  } else {
    if (model.pretrained && options.verb == Verb::train) use_checkpoint(model.name, refuse_as_model);
    const megatrain::ModelFolder found(megatrain::find_model(model.name, needed_files(options)));
    folder = found.path();
    base = model.pretrained ? found.architecture() : found.architecture().unwrapped();
    for (const std::string& note : found.notes()) {
      if (options.verb == Verb::train) warn(note);
    }
  }
  if (options.layers) base = base->with_layers(*options.layers);
  if (model.pretrained) {
    origin.model = fs::absolute(folder);
    origin.name = fs::is_directory(model.name) ? origin.model.string() : model.name;
  }
  model.weights =
      options.verb == Verb::plan ? megatrain::initial_weights(origin.seed) : weights_of_base(origin);

  // 2. The tokenizer, which may be the adapter's, and rows for the tokens that were added to it.
  const std::optional<ModelOrigin> resumed = resumed_origin(options);
  origin.adapter = choose_adapter(options, origin.model, resumed);
  if (resumed && !origin.adapter.empty() && origin.adapter == resumed->adapter &&
      !has_adapter_config(origin.adapter))
    model.adapter_failure = "it is gone";
  model.tokenizer = TokenizerFolder(folder, adapter_tokenizer(options, model));
  megatrain::Architecture architecture = with_added_tokens(*base, model.tokenizer.path(), options);

  // 3. The adapter, and what the options change in its choice of trained tensors.
  if (!model.adapter_failure.empty()) {
    origin.tuning = resumed->tuning;
    origin.extras = resumed->extras;
  } else {
    if (!origin.adapter.empty()) {
      const megatrain::AdapterFolder adapter = read_adapter(origin.adapter, architecture, options);
      for (const std::string& note : adapter.notes()) {
        if (options.verb == Verb::train) warn(note);
      }
      model.weights = adapter.over(model.weights);
      origin.tuning = adapter.tuning();
      origin.extras = adapter.extras();
      if (began_in_version_0_1(options)) origin.extras.yarn = 0;
    }
    origin.tuning = typed_tuning(options, architecture, origin.tuning);
    if (resumed && resumed->tuning.lora && origin.tuning.lora)
      origin.tuning.token_rows = resumed->tuning.token_rows;
  }
  architecture = with_context(megatrain::adapted_architecture(architecture, origin.extras), options);

  const std::string embedding = architecture.model().layouts().front().params().front().name;
  if (!origin.extras.saved.contains(embedding) && !origin.extras.replaced.contains(embedding))
    model.added_rows = std::max<Index>(architecture.model().vocabulary() - base->model().vocabulary(), 0);
  model.architecture = std::make_shared<megatrain::Architecture>(std::move(architecture));
  return model;
}

OpenedModel open_model(const Options& options, const megatrain::Checkpoint& checkpoint) {
  const auto& files = checkpoint.state().files;
  OpenedModel model{.name = checkpoint.path(), .tokenizer = TokenizerFolder(checkpoint.path())};
  if (!files.contains("config.json"))
    throw megatrain::InvalidArgument(model.name +
                                     " was saved without a config.json, so its model is unknown");
  if (!options.adapter.empty())
    throw UsageError("--adapter needs a model, but " + model.name + " is a checkpoint; export it first");
  const megatrain::Architecture saved = megatrain::ModelFolder(checkpoint.path()).architecture();
  model.architecture = std::make_shared<megatrain::Architecture>(with_context(saved, options));

  ModelOrigin& origin = model.origin;
  if (!files.contains(ModelOrigin::file_name)) {
    origin.tuning = tuning_without_origin(checkpoint, saved);
    return model;
  }
  origin = ModelOrigin::from_json(files.at(ModelOrigin::file_name), model.name);
  if (!options.base.empty()) {
    const fs::path moved = fs::absolute(megatrain::find_model(options.base));
    if (!origin.adapter.empty() && origin.adapter == origin.model) origin.adapter = moved;
    origin.model = moved;
    origin.name = fs::is_directory(options.base) ? moved.string() : options.base;
  }

  // The base and the adapter are needed only for frozen tensors, and for those that an export carries along.
  const bool is_whole =
      std::ranges::all_of(megatrain::tensors_of(megatrain::tune(saved.model().layouts(), origin.tuning)),
                          [&](const megatrain::Param& tensor) { return checkpoint.holds(tensor.name); });
  const bool needs_base = !is_whole || (saved.carries() && options.verb == Verb::export_checkpoint);
  if (needs_base && !origin.model.empty() && !fs::is_directory(origin.model)) {
    throw megatrain::IoError(text(model.name, " holds only what was trained, and the rest lay in ",
                                  origin.model.string(), ", which is gone; name that model with --base"));
  }
  if (is_whole) return model;
  model.weights = weights_of_base(origin);
  if (origin.adapter.empty()) return model;
  try {
    // Whether the base is tied decides what the adapter's tables mean.
    const megatrain::Architecture base = origin.extras.untied && !origin.model.empty()
                                             ? megatrain::ModelFolder(origin.model).architecture()
                                             : saved;
    const megatrain::AdapterFolder adapter = read_adapter(origin.adapter, base, options);
    model.weights = adapter.over(model.weights);
    // Version 0.1 did not note the frozen tensors that an adapter had brought.
    origin.extras.replaced.insert(adapter.extras().replaced.begin(), adapter.extras().replaced.end());
  } catch (const megatrain::Error& error) {
    model.adapter_failure = has_adapter_config(origin.adapter) ? error.what() : "it is gone";
  }
  return model;
}

}  // namespace command
