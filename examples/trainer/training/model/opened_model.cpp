#include "training/model/opened_model.hpp"

#include <algorithm>
#include <filesystem>
#include <memory>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include "megatrain/io/checkpoints/checkpoint.hpp"
#include "megatrain/io/models/added_tokens.hpp"
#include "megatrain/io/models/longer_context.hpp"
#include "megatrain/io/models/model_folder.hpp"
#include "megatrain/memory/pooled_experts.hpp"
#include "training/model/base_model.hpp"
#include "training/model/frozen_matrices.hpp"
#include "training/model/model_tuning.hpp"
#include "training/stored/provenance.hpp"
#include "training/support/suggested_commands.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

constexpr const char* adapter_is_gone_failure = "it is gone";

/// Notes in `origin` that the base is the model `name`, whose files lie in `folder`.
void set_base(ModelOrigin& origin, const std::string& name, const fs::path& folder) {
  origin.model = fs::absolute(folder);
  origin.name = fs::is_directory(name) ? origin.model.string() : name;
}

bool has_adapter_config(const fs::path& folder) {
  std::error_code missing;
  return !folder.empty() && fs::exists(folder / "adapter_config.json", missing);
}

/// Returns the origin of the run that is resumed, if its checkpoint has one.
std::optional<ModelOrigin> stored_origin(const StoredRun* resumed) {
  if (resumed == nullptr || !resumed->files.contains(ModelOrigin::file_name)) return std::nullopt;
  return ModelOrigin::from_json(resumed->files.at(ModelOrigin::file_name), resumed->checkpoint.string());
}

/// Returns the adapter to apply to the weights in `base`, or an empty path. A resumed run remembers its own.
/// As in transformers, an adapter that lies beside the weights is applied without being named. As in PEFT, a
/// named one takes its place.
fs::path choose_adapter(const ModelRequest& request, const fs::path& base,
                        const std::optional<ModelOrigin>& stored, Listener& listener) {
  const ModelOptions& source = request.source;
  const fs::path named = source.adapter.empty() ? fs::path() : fs::absolute(source.adapter);
  const bool base_has_one = has_adapter_config(base) && !request.resumes_version_0_1();
  if (base_has_one && request.tuning.lora) {
    throw UsageError(
        text(source.name,
             " has an adapter beside its weights. Leave out --lora to train that one further, "
             "or merge it first, and give the result as --model:",
             suggested_command({"export", "--model", base, "--adapter", base, "--out", "merged"})));
  }
  if (stored && !stored->adapter.empty() && !request.tuning.lora && !has_adapter_config(named)) {
    const bool has_moved_with_base = base_has_one && stored->adapter == stored->model;
    return has_moved_with_base ? base : stored->adapter;
  }
  if (!base_has_one) return named;
  if (named.empty() || is_same_file(named, base)) return base;
  listener.on_warning("--adapter takes the place of the adapter beside the weights of " + source.name);
  return named;
}

/// A stored run keeps its tower. An adapter's changes to the tower matter to a model that only runs if that
/// is given images.
bool needs_tower(const ModelRequest& request, const megatrain::Architecture& base, const fs::path& adapter,
                 const std::optional<ModelOrigin>& stored) {
  if (request.needs_tower || (stored && stored->has_tower && base.takes_images())) return true;
  return request.use != ModelUse::inference && has_adapter_config(adapter) &&
         megatrain::adapter_needs_tower(adapter, base);
}

megatrain::AdapterFolder read_adapter(const fs::path& folder, const megatrain::Architecture& base,
                                      ModelUse use) {
  return {folder, base, {.may_change_architecture = true, .text_only = use == ModelUse::inference}};
}

/// Returns the folder with the adapter's tokenizer and chat templates. If the adapter is gone, the checkpoint
/// has a copy of those. Version 0.1 passed them over.
fs::path tokenizer_of_adapter(const ModelRequest& request, const OpenedModel& model) {
  if (request.resumes_version_0_1()) return {};
  return model.adapter_failure.empty() ? model.origin.adapter : request.resumed->checkpoint;
}

/// Gives the model a row for each added token of the tokenizer in `folder`.
megatrain::Architecture with_added_tokens(const megatrain::Architecture& model, const fs::path& folder,
                                          const ModelRequest& request) {
  if (request.source.keep_vocabulary || folder.empty()) return model;
  const Index own_rows = model.model().vocabulary();
  // A run that began without the new rows can go on with no other table.
  if (request.resumed && request.resumed->integer("the model's vocab_size") == own_rows) return model;
  const Index rows = megatrain::rows_for_added_tokens(folder);
  return rows > own_rows ? model.with({{"vocab_size", rows}}) : model;
}

/// Stretches the model's positions by the factor of --yarn, if that was given.
megatrain::Architecture with_stretched_positions(const megatrain::Architecture& model,
                                                 std::optional<double> factor) {
  try {
    return factor ? megatrain::with_yarn(model, *factor) : model;
  } catch (const megatrain::InvalidArgument& error) {
    throw UsageError(text("--yarn: ", error.what()));
  }
}

/// Reads the adapter that `origin` names, and takes over its tuning.
megatrain::AdapterFolder take_over_adapter(ModelOrigin& origin, const megatrain::Architecture& architecture,
                                           const ModelRequest& request, Listener& listener) {
  megatrain::AdapterFolder adapter = read_adapter(origin.adapter, architecture, request.use);
  warn_of_folder(adapter.notes(), request, listener);
  origin.tuning = adapter.tuning();
  origin.extras = adapter.extras();
  if (request.resumes_version_0_1()) origin.extras.yarn = 0;  // That version passed it over.
  return adapter;
}

/// Returns how many rows the embedding has gained that neither the base nor the adapter has values for.
Index count_added_rows(const megatrain::Architecture& base, const megatrain::Architecture& changed,
                       const megatrain::AdapterExtras& extras) {
  const std::string embedding = changed.layouts().front().params().front().name;
  if (extras.saved.contains(embedding) || extras.replaced.contains(embedding)) return 0;
  return std::max<Index>(changed.model().vocabulary() - base.model().vocabulary(), 0);
}

/// Lays the adapter that a checkpoint's run began with over `model.weights`. Only the adapter's frozen
/// tensors are needed, and it may have none, so a failure is noted and not thrown.
void apply_stored_adapter(OpenedModel& model, const megatrain::Architecture& saved, ModelUse use) {
  ModelOrigin& origin = model.origin;
  try {
    // Whether the base is tied decides what the adapter's tables mean.
    const megatrain::Architecture& base =
        origin.extras.untied && model.base ? model.base->architecture() : saved;
    const megatrain::AdapterFolder adapter = read_adapter(origin.adapter, base, use);
    model.weights = adapter.over(model.weights);
    // Version 0.1 did not note the frozen tensors that an adapter had brought.
    origin.extras.replaced.insert(adapter.extras().replaced.begin(), adapter.extras().replaced.end());
  } catch (const megatrain::Error& error) {
    model.adapter_failure = has_adapter_config(origin.adapter) ? error.what() : adapter_is_gone_failure;
  }
}

/// Returns whether drawn weights take their experts from pools. A stored run and an adapter get the weights
/// that they had. A new run pools the experts if it rounds them, and its preset stands for the published
/// model.
bool should_pool_experts(const OpenedModel& model, const megatrain::Architecture& architecture,
                         const std::optional<ModelOrigin>& stored, bool is_as_published) {
  const ModelOrigin& origin = model.origin;
  if (model.pretrained) return false;
  if (stored) return stored->pools_experts;
  if (!origin.adapter.empty()) {
    const std::optional<Provenance> adapter = verified_provenance(origin.adapter);
    return adapter && ModelOrigin::describes_pooled_experts(adapter->base);
  }
  if (!(origin.tuning.lora || is_as_published) || !model.encoding) return false;
  return std::ranges::any_of(megatrain::tensors_in(architecture.layouts()),
                             [&](const megatrain::Param& tensor) {
                               if (!megatrain::is_expert_matrix(tensor)) return false;
                               const megatrain::AnyEncoding encoding = model.encoding(tensor);
                               return encoding && !encoding.is_lossless();
                             });
}

/// Gives `model` the weights that its origin began with, without its adapter.
void open_weights_of_base(OpenedModel& model) {
  const ModelOrigin& origin = model.origin;
  const megatrain::TensorSource drawn = megatrain::initial_weights(origin.seed);
  model.weights = drawn;
  if (origin.pools_experts) {
    model.weights = megatrain::weights_with_pooled_experts(origin.seed);
    // An adapter may bring an expert's matrix of its own, which no pool has.
    if (origin.extras.replaced.empty()) model.encoded_weights = megatrain::pooled_expert_rows(origin.seed);
  }
  if (origin.model.empty()) return;
  const megatrain::ModelFolder folder = folder_of_base(model);
  const megatrain::FolderWeights opened = folder.open_weights();
  const megatrain::TensorSource stored = megatrain::with_mean_rows(opened.values, folder.architecture());
  model.weights = megatrain::with_table_rows(
      [stored, drawn](const megatrain::Param& tensor, Index offset, megatrain::HostView<float> values) {
        const megatrain::TensorSource& source = tensor.is_adapter ? drawn : stored;
        source(tensor, offset, values);
      });
  model.encoded_weights = opened.encoded;
}

}  // namespace

megatrain::ModelFolder folder_of_base(const OpenedModel& model) {
  if (model.base) return *model.base;
  const megatrain::ModelFolder folder(model.origin.model);
  return model.origin.has_tower ? folder.with_tower() : folder;
}

megatrain::TensorSource weights_of_base(const OpenedModel& model) {
  OpenedModel base{.origin = model.origin, .base = model.base};
  open_weights_of_base(base);
  return base.weights;
}

OpenedModel open_model(const ModelRequest& request, Listener& listener) {
  const ModelOptions& source = request.source;
  OpenedModel model{.name = source.name.empty() ? source.preset : source.name,
                    .origin = {.seed = request.seed},
                    .pretrained = !source.name.empty() && !source.from_scratch};
  ModelOrigin& origin = model.origin;

  // 1. Find the base and the adapter. A resumed run can do without its adapter, since the checkpoint has the
  //    trained tensors.
  const BaseModel found = find_base(request);
  model.published = std::make_shared<megatrain::Architecture>(found.architecture);
  if (model.pretrained) set_base(origin, source.name, found.folder);
  const std::optional<ModelOrigin> stored = stored_origin(request.resumed.get());
  origin.adapter = choose_adapter(request, origin.model, stored, listener);
  const bool is_stored_adapter = stored && !origin.adapter.empty() && origin.adapter == stored->adapter;
  if (is_stored_adapter && !has_adapter_config(origin.adapter))
    model.adapter_failure = adapter_is_gone_failure;

  // 2. Open the base, with its tower if that is needed.
  origin.has_tower = needs_tower(request, found.architecture, origin.adapter, stored);
  BaseModel base = open_base(found, origin.has_tower, request, listener);
  if (source.layers) base.architecture = base.architecture.with_layers(*source.layers);
  model.base = base.pretrained;

  // 3. Find the tokenizer, which may be the adapter's, and make rows for the tokens that were added to it.
  model.tokenizer = TokenizerFolder(base.folder, tokenizer_of_adapter(request, model));
  megatrain::Architecture architecture =
      with_added_tokens(base.architecture, model.tokenizer.path(), request);

  // 4. Decide which tensors are trained: those of the adapter, as changed by the options.
  std::optional<megatrain::AdapterFolder> adapter;
  if (!model.adapter_failure.empty()) {
    origin.tuning = stored->tuning;
    origin.extras = stored->extras;
  } else {
    if (!origin.adapter.empty()) adapter = take_over_adapter(origin, architecture, request, listener);
    origin.tuning = with_typed_tuning(origin.tuning, request, architecture);
    if (stored && stored->tuning.lora && origin.tuning.lora)
      origin.tuning.token_rows = stored->tuning.token_rows;
  }

  // 5. Decide how the frozen matrices are held.
  origin.frozen = choose_frozen_matrices(request, origin, model.base.get(), architecture, stored);
  model.encoding = frozen_encoding(origin, model.base.get(), architecture);

  // 6. Lay the adapter over the base's weights.
  origin.pools_experts =
      should_pool_experts(model, architecture, stored, request.takes_preset_as_published());
  if (request.use == ModelUse::planning) {
    model.weights = megatrain::initial_weights(origin.seed);
  } else {
    open_weights_of_base(model);
  }
  if (adapter) model.weights = adapter->over(model.weights);

  // 7. Make the changes to the shape that the adapter and --yarn ask for.
  architecture = megatrain::adapted_architecture(architecture, origin.extras);
  architecture = with_stretched_positions(architecture, source.yarn);
  model.added_rows = count_added_rows(base.architecture, architecture, origin.extras);
  model.architecture = std::make_shared<megatrain::Architecture>(std::move(architecture));
  return model;
}

OpenedModel open_saved_model(const ModelRequest& request, const megatrain::Checkpoint& checkpoint,
                             Listener& listener) {
  const ModelOptions& source = request.source;
  const auto& files = checkpoint.state().files;
  OpenedModel model{.name = checkpoint.path(), .tokenizer = TokenizerFolder(checkpoint.path())};
  if (!files.contains("config.json"))
    throw megatrain::InvalidArgument(model.name +
                                     " was saved without a config.json, so its model is unknown");
  if (!source.adapter.empty())
    throw UsageError("--adapter needs a model, but " + model.name + " is a checkpoint; export it first");

  // 1. The checkpoint's config.json gives the shape, and its origin.json says whether the run had the tower.
  ModelOrigin& origin = model.origin;
  const bool has_origin = files.contains(ModelOrigin::file_name);
  if (has_origin) origin = ModelOrigin::from_json(files.at(ModelOrigin::file_name), model.name);
  origin.has_tower = origin.has_tower || request.needs_tower;
  model.published =
      std::make_shared<megatrain::Architecture>(megatrain::ModelFolder(checkpoint.path()).architecture());
  const megatrain::Architecture saved = origin.has_tower ? model.published->with_tower() : *model.published;
  model.architecture =
      std::make_shared<megatrain::Architecture>(with_stretched_positions(saved, source.yarn));
  if (!has_origin) {
    if (origin.has_tower)
      throw UsageError(model.name + " does not say where its tower lies; export it first");
    origin.tuning = tuning_without_origin(checkpoint, saved);
    return model;
  }

  // 2. The origin also says where the run began, unless --base says that the base has moved.
  if (!source.base.empty()) {
    const bool adapter_lies_in_base = !origin.adapter.empty() && origin.adapter == origin.model;
    set_base(origin, source.base, megatrain::find_model(source.base));
    if (adapter_lies_in_base) origin.adapter = origin.model;
  }

  // 3. The base and the adapter are needed only for frozen tensors, and for those that an export carries
  // along.
  const auto is_stored = [&](const megatrain::Param& tensor) { return checkpoint.holds(tensor.name); };
  const std::vector<megatrain::Layout> tuned = megatrain::tune(saved.layouts(), origin.tuning);
  const bool has_all_tensors = std::ranges::all_of(megatrain::tensors_in(tuned), is_stored);
  const bool needs_base = !has_all_tensors || (saved.carries() && request.use == ModelUse::exporting);
  if (needs_base && !origin.model.empty() && !fs::is_directory(origin.model)) {
    throw megatrain::IoError(text(model.name, " holds only what was trained, and the rest lay in ",
                                  origin.model.string(), ", which is gone; name that model with --base"));
  }
  if (has_all_tensors) return model;
  if (!origin.model.empty()) {
    model.base =
        std::make_shared<const megatrain::ModelFolder>(with_open_weights(folder_of_base(model), listener));
  }
  open_weights_of_base(model);
  if (!origin.adapter.empty()) apply_stored_adapter(model, saved, request.use);
  origin.frozen = continue_frozen_matrices(origin.frozen, model.base.get(), source.frozen_format);
  model.encoding = frozen_encoding(origin, model.base.get(), saved);
  return model;
}

}  // namespace command
