#include "training/workload/remedies.hpp"

#include <optional>

#include "megatrain/models/mixture.hpp"
#include "training/model/frozen_matrices.hpp"
#include "training/workload/optimizers.hpp"

namespace command {
namespace {

using megatrain::remedy_line;

/// Returns the predicted tokens a second, or nothing if the changed run does not fit, or if the user's other
/// options rule the change out. Those of an engine that only generates are its new tokens.
std::optional<double> speed_if_allowed(const EngineOptions& changed, const megatrain::Machine& machine) {
  try {
    return predicted_speed(changed, machine);
  } catch (const megatrain::InvalidArgument&) {
    return std::nullopt;
  }
}

/// A run with frozen matrices, for which other formats can be tried.
struct FrozenRun {
  EngineOptions engine;
  ModelOrigin origin;
};

/// Returns the run as the command would set it up if `--frozen-format` were `format`. Returns nothing if the
/// command would refuse that, as it does for a folder that would be rounded a second time.
std::optional<FrozenRun> with_format(FrozenRun run, FrozenFormat format, const ModelSource& model) {
  ModelRequest request = model.request();
  request.source.frozen_format = format;
  try {
    run.origin.frozen =
        choose_frozen_matrices(request, run.origin, model.base(), model.architecture(), std::nullopt);
  } catch (const UsageError&) {
    return std::nullopt;
  }
  run.engine.model.tuning.encoding = frozen_encoding(run.origin, model.base(), model.architecture());
  return run;
}

/// Says what it does to the mathematics to hold the frozen matrices as `after` says, in place of `before`.
std::string effect_on_results(const FrozenMatrices& before, const FrozenMatrices& after) {
  if (rounds_values(after.format))
    return text("rounds the frozen matrices to ", after.format == FrozenFormat::fp8 ? 8 : 4,
                " bits and so changes the results");
  const bool has_same_values =
      !rounds_values(before.format) && before.preset_quantization == after.preset_quantization;
  return has_same_values ? "changes no result" : "takes the published format and so changes the results";
}

/// Returns a line for each --frozen-format with which `run` fits, the most accurate first. `other_options`
/// are those that make `run` from the user's own. int4 and mxfp4 have nearly the size of nf4, so they would
/// open no other way.
std::string format_remedies(const FrozenRun& run, const std::string& other_options, const ModelSource& model,
                            const megatrain::Machine& machine) {
  // A stored run, or an adapter that was trained on rounded weights, needs the values that it had.
  if (model.request().resumes_checkpoint() || run.origin.extras.rounding) return "";
  std::string lines;
  for (const FrozenFormat format :
       {FrozenFormat::automatic, FrozenFormat::lossless, FrozenFormat::fp8, FrozenFormat::nf4}) {
    if (format == model.request().source.frozen_format) continue;
    // The lossless format holds bf16 values, which the weights of an fp32 run need not be.
    if (format == FrozenFormat::lossless && run.engine.dtype != DType::bf16) continue;
    const std::optional<FrozenRun> changed = with_format(run, format, model);
    const std::optional<double> speed = changed ? speed_if_allowed(changed->engine, machine) : std::nullopt;
    if (!speed) continue;
    const std::string effect = effect_on_results(run.origin.frozen, changed->origin.frozen);
    lines += remedy_line(text(other_options, "--frozen-format ", name_of(format), ", which ", effect), speed);
  }
  return lines;
}

/// Suggests smaller formats for the matrices that are frozen already. In an evaluation, all are.
std::string frozen_format_remedy(const Workload& workload, const megatrain::Machine& machine) {
  const ModelSource& model = *workload.model;
  if (workload.trains && !model.has_frozen_weights()) return "";
  FrozenRun run{.engine = engine_options(workload), .origin = model.origin()};
  if (!workload.trains && !model.has_adapters()) run.engine.model.tuning.freeze = {"*"};
  return format_remedies(run, "", model, machine);
}

/// Suggests adapters. If the run does not fit even then, it suggests them together with smaller formats.
std::string lora_remedy(const Workload& workload, const megatrain::Machine& machine) {
  const ModelSource& model = *workload.model;
  if (model.has_adapters() || model.request().source.from_scratch) return "";
  const megatrain::Lora lora{.rank = 16};
  FrozenRun adapted{.engine = engine_options(workload), .origin = model.origin()};
  adapted.engine.model.tuning.lora = lora;
  adapted.origin.tuning.lora = lora;

  // With --lora, a preset stands for the published model. It has that model's format, and no longer has the
  // router loss of pretraining.
  if (!model.pretrained()) {
    if (!model.request().tuning.router_loss) megatrain::set_router_loss(adapted.engine.model, 0);
    adapted = with_format(adapted, model.request().source.frozen_format, model).value_or(adapted);
  }

  const std::string option = text("--lora ", lora.rank);
  if (const std::optional<double> speed = speed_if_allowed(adapted.engine, machine))
    return remedy_line(option + ", which trains adapters on the frozen model", speed);
  return format_remedies(adapted, option + ' ', model, machine);
}

/// Suggests smaller formats for the teacher's matrices, the most accurate first.
std::string teacher_format_remedy(const Workload& workload, const megatrain::Machine& machine) {
  // A stored run needs the teacher that it had.
  if (!workload.has_teacher() || workload.model->request().resumes_checkpoint()) return "";
  const ModelSource& teacher = *workload.frozen_model;
  EngineOptions changed = engine_options(workload);
  FrozenRun alone{.engine = {.model = changed.frozen->model}, .origin = teacher.origin()};
  if (!teacher.has_adapters()) alone.engine.model.tuning.freeze = {"*"};
  std::string lines;
  for (const FrozenFormat format : {FrozenFormat::lossless, FrozenFormat::fp8, FrozenFormat::nf4}) {
    const bool suits_type = format != FrozenFormat::lossless || changed.dtype == DType::bf16;
    if (format == teacher.request().source.frozen_format || !suits_type) continue;
    const std::optional<FrozenRun> smaller = with_format(alone, format, teacher);
    if (!smaller) continue;
    changed.frozen->model = smaller->engine.model;
    lines += remedy_line(text("--teacher-format ", name_of(format), ", which ",
                              effect_on_results(teacher.origin().frozen, smaller->origin.frozen)),
                         speed_if_allowed(changed, machine));
  }
  return lines;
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

std::string command_remedies(const Workload& workload, const megatrain::Machine& machine) {
  std::string lines = teacher_format_remedy(workload, machine);
  if (!workload.trains) return lines + frozen_format_remedy(workload, machine);
  lines += lora_remedy(workload, machine);
  lines += frozen_format_remedy(workload, machine);
  lines += router_loss_remedy(workload, machine);
  for (const auto& choice : optimizer_choices) lines += optimizer_remedy(workload, choice.value, machine);
  return lines;
}

}  // namespace command
