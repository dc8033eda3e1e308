#include "training/workload/workload.hpp"

#include <optional>
#include <utility>
#include <vector>

#include "megatrain/distillation.hpp"
#include "megatrain/models/mixture.hpp"
#include "training/workload/optimizers.hpp"

namespace command {
namespace {

std::optional<int> as_int(std::optional<Index> value) {
  return value ? std::optional(static_cast<int>(*value)) : std::nullopt;
}

std::vector<Optimizer> optimizers_of(const Workload& workload) {
  if (!workload.trains) return {megatrain::Frozen{}};
  return traits_of(workload.optimizer.kind).build(workload.optimizer);
}

/// Gives the engine the workload's frozen model, and if that is a teacher, the trained model its head.
void add_frozen_model(EngineOptions& engine, const Workload& workload) {
  FrozenModel& frozen = engine.frozen.emplace(FrozenModel{.model = workload.frozen_model->language_model()});
  megatrain::set_router_loss(frozen.model, 0);
  if (!workload.has_teacher()) {
    frozen.model.head.temperature = engine.model.head.temperature;  // Their log-probabilities are compared.
    return;
  }
  const DistillOptions& distill = workload.objective.distill;
  frozen.role = megatrain::teacher_role();
  engine.model = megatrain::with_teacher(std::move(engine.model), frozen.model, engine.dtype,
                                         {.beta = static_cast<float>(distill.beta_or_default()),
                                          .temperature = static_cast<float>(distill.temperature)});
}

}  // namespace

megatrain::PlanChoices plan_choices(const PlannerOptions& options) {
  return {.micro_batch = options.micro_batch,
          .waves = options.waves,
          .resident_tiles = options.resident_tiles,
          .disk_tiles = options.disk_tiles,
          .ring_depth = as_int(options.ring_depth),
          .save_level = as_int(options.save_level),
          .activations = options.activations,
          .update = options.update,
          .pure_streaming = options.pure_streaming,
          .holds = options.hold};
}

EngineOptions engine_options(const Workload& workload) {
  const Hardware& hardware = workload.hardware;
  EngineOptions engine{
      .model = workload.model->language_model(),
      .dtype = workload.precision.dtype,
      .optimizers = optimizers_of(workload),
      .trainer = {.batch_size = workload.batch.sequences,
                  .seq_len = workload.batch.seq_len,
                  .clip = workload.optimizer.clip,
                  .seed = workload.seed,
                  .initialize = false,  // The model's source gives all weights, drawn ones too.
                  .threads = hardware.threads(),
                  .budgets = hardware.budgets(),
                  .disk = hardware.asked().disk,
                  .choices = workload.placement.choices,
                  .overlap_updates = workload.placement.overlaps_updates,
                  .trace = workload.placement.records_timeline,
                  .makeup = workload.batch.makeup}};
  engine.trainer.generation = workload.generation;
  if (workload.images) {
    engine.trainer.images = *workload.images;
  } else if (workload.model->has_tower()) {  // The tower is never used, so it gets the least memory.
    engine.trainer.images = {.tokens_per_sequence = 1, .tokens_per_image = 1};
    engine.trainer.makeup.image_share = 0;
  }
  if (workload.answers) {
    engine.model.head.temperature = workload.answers->loss_temperature;
    engine.trainer.keeps_snapshot = workload.answers->keeps_starting_weights;
  }
  if (engine.optimizers.size() > 1)
    engine.model.tuning.rule = megatrain::block_matrices(engine.model.head.name);
  if (workload.frozen_model) add_frozen_model(engine, workload);
  return engine;
}

Index checkpoint_bytes(const Workload& workload) {
  const ModelSource& model = *workload.model;
  const Index tensors =
      traits_of(workload.optimizer.kind).stored_bytes(model.shape(), workload.precision.dtype);

  // The files' headers describe up to four arrays for each trained tensor, each by its name and its shape.
  constexpr Index most_arrays = 4;
  constexpr Index bytes_besides_name = 112;
  Index headers = 64 * megatrain::KiB;
  for (const megatrain::Layout& layout : model.layouts()) {
    for (const megatrain::Param& tensor : layout.params()) {
      if (tensor.size() > 0 && !tensor.group.frozen)
        headers += most_arrays * (std::ssize(tensor.name) + bytes_besides_name);
    }
  }
  const Index margin = tensors / 100'000;
  return tensors + headers + margin;
}

}  // namespace command
