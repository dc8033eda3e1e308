#include "training/workload/remedies.hpp"

#include <optional>

#include "megatrain/models/mixture.hpp"
#include "training/model/frozen_matrices.hpp"
#include "training/workload/optimizers.hpp"

namespace command {
namespace {

using megatrain::remedy_line;

/// Returns the predicted tokens a second, or nothing if the changed run does not fit, or if the user's other
/// options rule the change out.
std::optional<double> speed_if_allowed(const EngineOptions& changed, const megatrain::Machine& machine) {
  try {
    return predicted_speed(changed, machine);
  } catch (const megatrain::InvalidArgument&) {
    return std::nullopt;
  }
}

/// Suggests the most accurate --frozen-format with which `frozen`, a run with frozen matrices, fits. `origin`
/// is that run's, and `before` has the options that make it from the user's run.
std::string frozen_format_remedy(EngineOptions frozen, ModelOrigin origin, const ModelSource& model,
                                 const std::string& before, const megatrain::Machine& machine) {
  const FrozenFormat typed = model.request().source.frozen_format;
  if (model.request().resumes_checkpoint() || origin.extras.rounding) return "";
  origin.frozen.format = FrozenFormat::automatic;
  const bool is_published_quantized = static_cast<bool>(frozen_encoding(origin, model.architecture()));
  for (const FrozenFormat format :
       {FrozenFormat::automatic, FrozenFormat::lossless, FrozenFormat::fp8, FrozenFormat::nf4}) {
    const bool is_new = format != typed && (format != FrozenFormat::automatic || is_published_quantized);
    if (!is_new || (is_published_quantized && rounds_values(format))) continue;
    origin.frozen.format = format;
    frozen.model.tuning.encoding = frozen_encoding(origin, model.architecture());
    const char* effect =
        rounds_values(format) ? ", which rounds the frozen matrices" : ", which changes no result";
    const std::optional<double> speed = speed_if_allowed(frozen, machine);
    if (speed) return remedy_line(text(before, "--frozen-format ", name_of(format), effect), speed);
  }
  return "";
}

/// Suggests adapters, and with them a smaller format for the frozen matrices if they still do not fit.
std::string lora_remedy(const Workload& workload, const megatrain::Machine& machine) {
  const ModelSource& model = *workload.model;
  if (model.has_adapters() || model.request().source.from_scratch) return "";
  constexpr Index lora_rank = 16;
  EngineOptions adapted = engine_options(workload);
  adapted.model.tuning.lora = megatrain::Lora{.rank = lora_rank};
  // With --lora, a preset stands for the published model. It has that model's format, and no longer has the
  // router loss of pretraining.
  ModelOrigin origin = model.origin();
  if (!model.pretrained() && !model.request().tuning.router_loss)
    megatrain::set_router_loss(adapted.model, 0);
  if (!model.pretrained() && origin.frozen.format == FrozenFormat::automatic) {
    origin.frozen = published_preset(model.architecture());
    adapted.model.tuning.encoding = frozen_encoding(origin, model.architecture());
  }
  const std::optional<double> speed = speed_if_allowed(adapted, machine);
  if (!speed) return frozen_format_remedy(adapted, origin, model, text("--lora ", lora_rank, ' '), machine);
  return remedy_line(text("--lora ", lora_rank, ", which trains adapters on the frozen model"), speed);
}

std::string router_loss_remedy(const Workload& workload, const megatrain::Machine& machine) {
  if (workload.model->router_loss() == 0) return "";
  EngineOptions unbalanced = engine_options(workload);
  megatrain::set_router_loss(unbalanced.model, 0);
  return remedy_line("--router-loss 0, which lets a step take several waves",
                     speed_if_allowed(unbalanced, machine));
}

/// Suggests the optimizer `kind` if it stores less than the workload's own.
std::string optimizer_remedy(const Workload& workload, OptimizerKind kind,
                             const megatrain::Machine& machine) {
  const OptimizerTraits& own = traits_of(workload.optimizer.kind);
  const OptimizerTraits& other = traits_of(kind);
  const ModelShape& shape = workload.model->shape();
  const DType dtype = workload.precision.dtype;
  if (other.stored_bytes(shape, dtype) >= own.stored_bytes(shape, dtype)) return "";
  if (!other.objection(workload.optimizer, workload.placement.choices).empty()) return "";

  Workload leaner = workload;
  leaner.optimizer.kind = kind;
  std::string change = text("--optimizer ", name_of(kind));
  std::optional<double> speed = speed_if_allowed(engine_options(leaner), machine);
  // Without clipping, a step need not retain all of its gradients until their norm is known.
  if (!speed && leaner.optimizer.clip > 0) {
    leaner.optimizer.clip = 0;
    change += " --clip 0";
    speed = speed_if_allowed(engine_options(leaner), machine);
  }
  const bool loses_master = dtype == DType::bf16 && !other.keeps_master;
  return remedy_line(change + (loses_master ? ", which keeps no fp32 master" : ", which keeps less state"),
                     speed);
}

}  // namespace

std::string training_remedies(const Workload& workload, const megatrain::Machine& machine) {
  if (!workload.trains) return "";
  std::string lines = lora_remedy(workload, machine);
  const ModelSource& model = *workload.model;
  if (model.has_frozen_weights())
    lines += frozen_format_remedy(engine_options(workload), model.origin(), model, "", machine);
  lines += router_loss_remedy(workload, machine);
  for (const auto& choice : optimizer_choices) lines += optimizer_remedy(workload, choice.value, machine);
  return lines;
}

}  // namespace command
