#include "training/model/model_source.hpp"

#include <algorithm>
#include <utility>

#include "megatrain/io/checkpoints/checkpoint_folder.hpp"
#include "megatrain/io/models/longer_context.hpp"
#include "megatrain/io/models/model_folder.hpp"
#include "megatrain/io/models/weights_fingerprint.hpp"
#include "megatrain/models/mixture.hpp"
#include "training/model/frozen_matrices.hpp"
#include "training/model/model_tuning.hpp"
#include "training/model/untrained_markers.hpp"

namespace command {
namespace {

/// A glob or a target that matches nothing in the text model may mean the tower, so the model then gets that.
OpenedModel open_with_needed_tower(ModelRequest request, const megatrain::Checkpoint* checkpoint,
                                   Listener& listener) {
  if (checkpoint != nullptr) return open_saved_model(request, *checkpoint, listener);
  OpenedModel model = open_model(request, listener);
  if (model.origin.has_tower || !model.published->takes_images() ||
      !reaches_beyond(*model.architecture, model.origin.tuning, request.tuning))
    return model;
  request.needs_tower = true;
  Listener silent;  // The warnings would be the same.
  return open_model(request, silent);
}

/// Leaves out the numbers of trainable parameters, which depend on the tuning.
ModelShape shape_of(const OpenedModel& opened) {
  const megatrain::Architecture& architecture = *opened.architecture;
  const megatrain::LanguageModel& plain = architecture.model();
  Index parameters = 0;
  Index in_tower = 0;
  for (const megatrain::Layout& layout : architecture.layouts()) {
    if (std::ranges::any_of(layout.params(), &megatrain::Param::is_in_tower)) {
      in_tower += layout.parameters();
    } else {
      parameters += layout.parameters();
    }
  }
  return {.parameters = parameters,
          .active = megatrain::active_parameters(plain) - in_tower,
          .layers = architecture.layers(),
          .width = plain.width(),
          .vocabulary = plain.vocabulary(),
          .added_rows = opened.added_rows,
          .positions = megatrain::context_length(architecture),
          .learns_positions = !std::get<0>(plain.stacks).layers.empty(),
          .index_top_k = megatrain::longest_indexed_sequence(plain),
          .yarn_base = megatrain::yarn_base(architecture),
          .tower_parameters = in_tower};
}

}  // namespace

ModelSource::ModelSource(ModelRequest request, const megatrain::Checkpoint* checkpoint, Listener& listener)
    : request_(std::move(request)),
      checkpoint_(checkpoint),
      opened_(open_with_needed_tower(request_, checkpoint, listener)),
      shape_(shape_of(opened_)) {
  router_loss_ = choose_router_loss();
  freezes_all_ = !request_.is_for_training() && opened_.encoding && checkpoint == nullptr && !has_adapters();
  derive_layouts();
  require_frozen_tensors_to_unfreeze(architecture(), origin().tuning, request_.tuning);
  require_matrices_for_format();
  leave_overflows_plain(listener);
  if (checkpoint != nullptr) {
    opened_.weights = weights_with(*checkpoint);
  } else if (adapter_is_gone()) {
    require_frozen_tensors_of_adapter();
  } else if (!freezes_all_) {
    require_something_to_train();
  }
}

ModelSource ModelSource::adapted_to_data(const megatrain::ChatSettings& chat,
                                         const std::map<Index, std::string>& markers,
                                         Listener& listener) const {
  ModelSource adapted = *this;
  adapted.chat_ = chat;

  // A plan reads no weights, and a stored run keeps the trained tensors that it began with.
  const bool has_begun = request_.resumes_checkpoint() || request_.resumes_version_0_1();
  if (request_.use != ModelUse::training || has_begun || !pretrained() || !has_frozen_weights())
    return adapted;

  const MarkerRows needed = rows_for_untrained_markers(*this, markers, listener);
  if (needed.rows == origin().tuning.token_rows) return adapted;
  adapted.opened_.origin.tuning.token_rows = needed.rows;
  adapted.derive_layouts();
  listener.on_token_rows_trained(needed.names);
  return adapted;
}

ModelSource ModelSource::with_tower(Listener& listener) const {
  if (has_tower()) return *this;
  static_cast<void>(published_with_tower());
  ModelRequest request = request_;
  request.needs_tower = true;
  Listener silent;  // Most warnings have been given already.
  ModelSource whole(std::move(request), checkpoint_, silent);
  if (request_.use == ModelUse::training && base() != nullptr) {
    const Words given = base()->notes();
    for (const std::string& note : whole.base()->notes()) {
      if (std::ranges::count(given, note) == 0) listener.on_warning(note);
    }
  }

  // All that was learnt of the data and of the base still holds.
  whole.opened_.tokenizer = opened_.tokenizer;
  whole.chat_ = chat_;
  whole.base_fingerprint_ = base_fingerprint_;
  whole.opened_.origin.tuning.token_rows = origin().tuning.token_rows;
  whole.derive_layouts();
  return whole;
}

bool ModelSource::takes_images() const { return opened_.published->takes_images(); }

ImageInput ModelSource::image_input() const {
  const megatrain::Architecture whole = has_tower() ? architecture() : published_with_tower();
  return {.grid = whole.model().input.tower.shape.grid,
          .image_token = whole.composition().image_token.value(),
          .model_type = whole.family().wrapper_type};
}

megatrain::Architecture ModelSource::published_with_tower() const {
  try {
    return opened_.published->with_tower();
  } catch (const megatrain::InvalidArgument& error) {
    throw UsageError(text(name(), " cannot be given images: ", error.what()));
  }
}

megatrain::LanguageModel ModelSource::language_model() const {
  megatrain::LanguageModel tuned = architecture().model();
  tuned.tuning = origin().tuning;
  tuned.tuning.fp8 = request_.matmul == MatmulType::fp8;
  tuned.tuning.encoding = opened_.encoding;
  if (freezes_all_) tuned.tuning.freeze = {"*"};
  megatrain::set_router_loss(tuned, router_loss_);
  return tuned;
}

bool ModelSource::has_frozen_weights() const {
  return std::ranges::any_of(layouts_, [](const megatrain::Layout& layout) {
    return std::ranges::any_of(layout.groups(), [](const auto& group) { return group.kind.frozen; });
  });
}

const std::string& ModelSource::base_fingerprint(Listener& listener) const {
  std::string& fingerprint = *base_fingerprint_;
  if (!fingerprint.empty()) return fingerprint;
  if (origin().model.empty()) {
    fingerprint = origin().describe_drawn_weights();
  } else {
    const ScopedTask task(listener, "reading the weights");
    fingerprint = text(std::hex, folder_of_base(opened_).fingerprint(0, task.progress()));
  }
  return fingerprint;
}

const std::string& ModelSource::tower_fingerprint(Listener& listener) const {
  std::string& fingerprint = *tower_fingerprint_;
  if (!fingerprint.empty() || !has_tower() || origin().model.empty()) return fingerprint;
  const ScopedTask task(listener, "reading the tower's weights");
  fingerprint = text(std::hex, folder_of_base(opened_).tower_fingerprint(0, task.progress()));
  return fingerprint;
}

bool ModelSource::has_expanded_fingerprint(const std::string& fingerprint, Listener& listener) const {
  if (origin().model.empty()) return false;
  const megatrain::ModelFolder base = folder_of_base(opened_);
  if (!base.encoding()) return false;
  const ScopedTask task(listener, "expanding the weights of " + origin().model.string());
  auto tensors = megatrain::tensors_of(base.architecture().layouts());
  std::erase_if(tensors, [](const megatrain::Param& tensor) { return tensor.is_in_tower; });
  return fingerprint == text(std::hex, megatrain::exact_fingerprint(tensors, base.weights()));
}

megatrain::TensorSource ModelSource::held_weights() const { return weights_as_held(layouts_, weights()); }

void ModelSource::require_starting_weights() const {
  if (!adapter_is_gone()) return;
  throw megatrain::IoError(
      text("the run must score its data with the model that it began with, but its adapter, ",
           origin().adapter.string(), ", is gone; name its new place with --adapter"));
}

/// By default, pretraining balances the experts, and fine-tuning does so only if config.json asks for it.
float ModelSource::choose_router_loss() const {
  const std::optional<double>& typed = request_.tuning.router_loss;
  megatrain::LanguageModel probe = architecture().model();
  const bool has_experts = megatrain::set_router_loss(probe, 0);
  if (typed > 0 && !has_experts) throw UsageError("--router-loss needs experts, and " + name() + " has none");
  if (!request_.is_for_training()) return 0;

  const megatrain::Composition& composition = architecture().composition();
  const bool stands_for_published_model = request_.source.name.empty() && has_adapters();
  double usual = composition.router_loss;
  if (request_.resumes_version_0_1()) {
    if (pretrained()) usual = 0;  // That version passed over what config.json asks for.
  } else if (pretrained() || stands_for_published_model) {
    usual = composition.fine_tuning_router_loss;
  }

  const auto weight = static_cast<float>(typed.value_or(usual));
  if (weight > 0 && request_.asks_for_waves) {
    throw UsageError(
        "the load-balancing loss needs the whole step's routing before any backward pass, so it takes no "
        "--waves; or add --router-loss 0");
  }
  return weight;
}

/// Applies the tuning to the layers, and counts the parameters that it leaves trainable.
void ModelSource::derive_layouts() {
  try {
    layouts_ = megatrain::tune(architecture().layouts(), language_model().tuning);
  } catch (const megatrain::InvalidArgument& error) {
    throw UsageError(error.what());  // The tuning is at fault, and the user's options have made that.
  }
  const auto is_block_matrix = megatrain::block_matrices(architecture().model().head.name);
  shape_.trainable = 0;
  shape_.trainable_matrices = 0;
  shape_.trainable_in_tower = 0;
  for (const megatrain::Param& tensor : megatrain::tensors_in(layouts_)) {
    if (tensor.group.frozen) continue;
    shape_.trainable += tensor.size();
    if (tensor.is_in_tower) shape_.trainable_in_tower += tensor.size();
    if (is_block_matrix(tensor) != 0) shape_.trainable_matrices += tensor.size();
  }
}

/// A format that was typed must have something to apply to.
void ModelSource::require_matrices_for_format() const {
  const FrozenFormat typed = request_.source.frozen_format;
  if (typed == FrozenFormat::automatic || typed == FrozenFormat::bf16) return;
  const auto is_encoded = [](const megatrain::Param& tensor) {
    return static_cast<bool>(tensor.group.encoding);
  };
  if (std::ranges::any_of(megatrain::tensors_in(layouts_), is_encoded)) return;
  const bool trains = request_.is_for_training();
  throw UsageError(text("--frozen-format ", name_of(typed), " applies to frozen matrices, and ", name(),
                        " has none; ",
                        trains ? "add --lora or --freeze" : "export it, and use the result as --model"));
}

/// The lossless format has a fixed size, which a matrix with many tiny weights can overflow. Only its values
/// tell, so a plan assumes that none does.
void ModelSource::leave_overflows_plain(Listener& listener) {
  const bool loads_weights = request_.use == ModelUse::training || request_.use == ModelUse::inference;
  if (origin().frozen.format != FrozenFormat::lossless || !opened_.encoding || !pretrained() ||
      !loads_weights)
    return;
  const ScopedTask task(listener, "checking which matrices suit the lossless format");
  opened_.encoding = megatrain::leaving_overflows_plain(opened_.encoding, megatrain::tensors_of(layouts_),
                                                        weights(), request_.threads);
  derive_layouts();
}

void ModelSource::require_something_to_train() const {
  if (shape_.trainable == 0)
    throw UsageError("--freeze leaves nothing to train; narrow it, or add --unfreeze");
  if (!request_.resumes_version_0_1() && !trains_anything(layouts_, weights())) {
    throw UsageError(
        "--freeze leaves nothing that could learn: an adapter's lora_A gets no gradient while its lora_B is "
        "frozen at zero. Narrow it, or freeze '*lora_A*' instead");
  }
}

/// A checkpoint has no frozen tensors. So a run cannot go on without its adapter if that had brought some.
void ModelSource::require_frozen_tensors_of_adapter() const {
  const megatrain::AdapterExtras& extras = origin().extras;
  const auto is_frozen_and_of_adapter = [&](const megatrain::Param& tensor) {
    const bool is_of_adapter =
        tensor.is_adapter || extras.saved.contains(tensor.name) || extras.replaced.contains(tensor.name);
    return tensor.group.frozen && is_of_adapter;
  };
  if (request_.use != ModelUse::training) return;
  if (std::ranges::none_of(megatrain::tensors_in(layouts_), is_frozen_and_of_adapter)) return;
  // This reads all frozen weights, and throws unless they happen to be those that the run had.
  static_cast<void>(weights_with(megatrain::Checkpoint(request_.resumed->checkpoint)));
}

/// Returns the checkpoint's weights, completed by the frozen ones. Throws if those are not the run's.
megatrain::TensorSource ModelSource::weights_with(const megatrain::Checkpoint& checkpoint) const {
  try {
    // The checkpoint knows the frozen weights as they were held. A store rounds them itself, and only once.
    const megatrain::TensorSource saved =
        checkpoint.weights(megatrain::tensors_of(layouts_), held_weights(), request_.threads);
    return [&checkpoint, saved, frozen = weights()](const megatrain::Param& tensor, Index offset,
                                                    megatrain::HostView<float> values) {
      const megatrain::TensorSource& source = checkpoint.holds(tensor.name) ? saved : frozen;
      source(tensor, offset, values);
    };
  } catch (const megatrain::InvalidArgument& error) {
    if (!adapter_is_gone()) throw;
    throw megatrain::InvalidArgument(
        text(error.what(), ". A checkpoint lacks the frozen parts of an adapter, and ",
             "the one that this run began with, ", origin().adapter.string(),
             ", cannot be read: ", opened_.adapter_failure, ". Put it back there"));
  }
}

}  // namespace command
