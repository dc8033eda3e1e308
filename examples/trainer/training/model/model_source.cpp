#include "training/model/model_source.hpp"

#include <algorithm>
#include <cstddef>
#include <variant>

#include "megatrain/io/checkpoints/checkpoint_folder.hpp"
#include "megatrain/io/models/longer_context.hpp"
#include "megatrain/models/mixture.hpp"
#include "training/model/model_tuning.hpp"
#include "training/model/untrained_markers.hpp"
#include "training/stored/stored_run.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

/// The embedding, and the head unless it is tied.
std::vector<megatrain::Param> token_tables(const std::vector<megatrain::Layout>& layouts,
                                           const std::string& head) {
  std::vector<megatrain::Param> tables{layouts.front().params().front()};
  for (const megatrain::Param& tensor : layouts.back().params()) {
    if (tensor.name == head && tensor.size() > 0) tables.push_back(tensor);
  }
  return tables;
}

/// The ids of the markers that the model has rows for. A token file may not say which added tokens it holds,
/// and then any of the new ones may occur.
std::vector<megatrain::Token> marker_ids(const std::map<Index, std::string>& markers, const Shape& shape) {
  std::vector<megatrain::Token> ids;
  for (const auto& [id, marker] : markers) {
    if (id >= 0 && id < shape.vocabulary) ids.push_back(static_cast<megatrain::Token>(id));
  }
  if (!markers.empty()) return ids;
  for (Index id = shape.vocabulary - shape.added_rows; id < shape.vocabulary; ++id)
    ids.push_back(static_cast<megatrain::Token>(id));
  return ids;
}

/// Names the first few.
std::string list_markers(const std::vector<megatrain::Token>& ids,
                         const std::map<Index, std::string>& markers) {
  constexpr std::size_t most = 8;
  std::vector<std::string> names;
  for (const megatrain::Token id : ids) {
    if (names.size() < most) names.push_back(markers.contains(id) ? markers.at(id) : text("token ", id));
  }
  return join(names, ", ") + (ids.size() > most ? text(" and ", ids.size() - most, " more") : "");
}

}  // namespace

ModelSource::ModelSource(const Options& options, const megatrain::Checkpoint* checkpoint)
    : opened_(checkpoint != nullptr ? open_model(options, *checkpoint) : open_model(options)),
      fp8_(options.matmul == "fp8") {
  const megatrain::LanguageModel& plain = architecture().model();
  shape_ = {.parameters = plain.parameters(),
            .active = megatrain::active_parameters(plain),
            .layers = architecture().layers(),
            .width = plain.width(),
            .vocabulary = plain.vocabulary(),
            .positions = megatrain::context_length(architecture()),
            .learns_positions = !std::get<0>(plain.stacks).layers.empty(),
            .yarn_base = megatrain::yarn_base(architecture()),
            .added_rows = opened_.added_rows};
  choose_router_loss(options);
  apply_tuning();

  if (checkpoint != nullptr) {
    opened_.weights = weights_with(*checkpoint, options);
  } else if (adapter_is_gone()) {
    // This reads all frozen weights, so it is done only where the adapter had some.
    const bool has_frozen_part =
        std::ranges::any_of(megatrain::tensors_of(layouts_), [&](const megatrain::Param& tensor) {
          return tensor.group.frozen && (tensor.is_adapter || origin().extras.saved.contains(tensor.name) ||
                                         origin().extras.replaced.contains(tensor.name));
        });
    if (has_frozen_part && options.verb == Verb::train)
      static_cast<void>(weights_with(megatrain::Checkpoint(options.resumed->checkpoint), options));
  } else if (shape_.trainable == 0) {
    throw UsageError("--freeze leaves nothing to train; narrow it, or add --unfreeze");
  } else if (!began_in_version_0_1(options) && !trains_anything(layouts_, weights())) {
    throw UsageError(
        "--freeze leaves nothing that could learn: an adapter's lora_A gets no gradient while its lora_B is "
        "frozen at zero. Narrow it, or freeze '*lora_A*' instead");
  }
}

/// Pretraining balances the experts. Fine-tuning does so only if config.json asks for it, which version 0.1
/// passed over. With adapters, a preset stands for the published model.
void ModelSource::choose_router_loss(const Options& options) {
  megatrain::LanguageModel plain = architecture().model();
  if (options.router_loss > 0 && !megatrain::set_router_loss(plain, 0))
    throw UsageError("--router-loss needs experts, and " + name() + " has none");
  if (options.verb != Verb::train && options.verb != Verb::plan) return;
  const megatrain::Composition& composition = architecture().composition();
  double usual = composition.router_loss;
  if (began_in_version_0_1(options)) {
    if (pretrained()) usual = 0;
  } else if (pretrained() || (options.model.empty() && has_adapters())) {
    usual = composition.fine_tuning_router_loss;
  }
  router_loss_ = static_cast<float>(options.router_loss.value_or(usual));
  if (router_loss_ > 0 && options.waves > 1) {
    throw UsageError(
        "the load-balancing loss needs the whole step's routing before any backward pass, so it takes no "
        "--waves; or add --router-loss 0");
  }
}

void ModelSource::apply_tuning() {
  try {
    layouts_ = model().layouts();
  } catch (const megatrain::InvalidArgument& error) {
    throw UsageError(error.what());
  }
  const auto is_matrix = megatrain::block_matrices(architecture().model().head.name);
  shape_.trainable = 0;
  shape_.trainable_matrices = 0;
  for (const megatrain::Param& tensor : megatrain::tensors_of(layouts_)) {
    if (tensor.group.frozen) continue;
    shape_.trainable += tensor.size();
    shape_.trainable_matrices += is_matrix(tensor) * tensor.size();
  }
}

megatrain::TensorSource ModelSource::weights_with(const megatrain::Checkpoint& checkpoint,
                                                  const Options& options) const {
  try {
    return checkpoint.weights(megatrain::tensors_of(layouts_), weights(),
                              static_cast<int>(options.threads.value_or(0)));
  } catch (const megatrain::InvalidArgument& error) {
    if (!adapter_is_gone()) throw;
    throw megatrain::InvalidArgument(
        text(error.what(), ". A checkpoint lacks the frozen parts of an adapter, and ",
             "the one that this run began with, ", origin().adapter.string(),
             ", cannot be read: ", opened_.adapter_failure, ". Put it back there"));
  }
}

void ModelSource::require_starting_weights() const {
  if (!adapter_is_gone()) return;
  throw megatrain::IoError(
      text("the run must score pairs with the model that it began with, but its adapter, ",
           origin().adapter.string(), ", is gone; name its new place with --adapter"));
}

void ModelSource::train_markers(const std::map<Index, std::string>& markers, const Options& options) {
  // A plan reads no weights, and a stored run keeps the tensors that it began with.
  const bool has_begun =
      options.resumed && (!options.resumed->checkpoint.empty() || began_in_version_0_1(options));
  if (options.verb != Verb::train || !pretrained() || has_begun || !has_frozen_weights()) return;
  const std::string& head = architecture().model().head.name;
  const std::vector<megatrain::Param> tables = token_tables(layouts_, head);
  const std::vector<megatrain::Token> untrained =
      untrained_tokens(tables, weights(), marker_ids(markers, shape_));
  if (untrained.empty()) return;

  megatrain::Tuning& tuning = opened_.origin.tuning;
  const megatrain::TokenRows before = tuning.token_rows;
  std::vector<std::string> frozen_by_user;
  for (const megatrain::Param& table : tables) {
    const bool is_adapted = table.projection && table.projection->adapter;
    if (!table.group.frozen || is_adapted) continue;
    if (!has_adapters() || matches_any(tuning.freeze, table.name)) {
      frozen_by_user.push_back(table.name);
    } else if (!origin().extras.untied) {  // There PEFT would give the head the embedding's rows.
      std::vector<megatrain::Token>& rows =
          table.name == head ? tuning.token_rows.head : tuning.token_rows.embedding;
      for (const megatrain::Token id : untrained) {
        if (std::ranges::count(rows, id) == 0) rows.push_back(id);
      }
    }
  }
  if (!frozen_by_user.empty()) {
    warn(text("--freeze keeps ", join(frozen_by_user, " and "), " frozen, where ", name(),
              " has no trained rows for ", list_markers(untrained, markers),
              ". So the model may never learn to stop. Narrow --freeze, or start from the instruct model"));
  }
  if (tuning.token_rows == before) return;
  apply_tuning();
  print(field("token rows", text("those of ", list_markers(untrained, markers),
                                 " are trained too, since the model has never learnt them")));
}

megatrain::LanguageModel ModelSource::model() const {
  megatrain::LanguageModel tuned = architecture().model();
  tuned.tuning = origin().tuning;
  tuned.tuning.fp8 = fp8_;
  megatrain::set_router_loss(tuned, router_loss_);
  return tuned;
}

bool ModelSource::has_frozen_weights() const {
  return std::ranges::any_of(layouts_, [](const megatrain::Layout& layout) {
    return std::ranges::any_of(layout.groups(), [](const auto& group) { return group.kind.frozen; });
  });
}

std::vector<std::string> preset_names() { return megatrain::architecture_names(); }

bool use_checkpoint(const fs::path& path, const std::function<void(const megatrain::Checkpoint&)>& use) {
  if (!fs::is_directory(path) || fs::exists(path / "model.safetensors") ||
      fs::exists(path / "model.safetensors.index.json"))
    return false;
  if (fs::exists(path / "manifest.json")) {
    use(megatrain::Checkpoint(path));
    return true;
  }
  return megatrain::CheckpointFolder(fs::exists(path / "checkpoints") ? path / "checkpoints" : path)
      .use_newest(use);
}

}  // namespace command
