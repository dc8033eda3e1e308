#include "training/run/open_workload.hpp"

#include <functional>
#include <memory>
#include <utility>

#include "megatrain/io/checkpoints/checkpoint.hpp"
#include "training/model/model_identity.hpp"
#include "training/options/option_notes.hpp"
#include "training/ranks/agreement.hpp"
#include "training/run/answer_spec.hpp"
#include "training/run/batch_defaults.hpp"
#include "training/run/open_teacher.hpp"
#include "training/team/team.hpp"
#include "training/workload/allocation.hpp"
#include "training/workload/images.hpp"

namespace command {
namespace {

/// Returns the workload on hardware that has no device yet.
Workload workload_without_device(const Options& options, const ModelRequest& request,
                                 const megatrain::Checkpoint* checkpoint, Listener& listener) {
  const auto model = std::make_shared<const ModelSource>(request, checkpoint, listener);
  if (request.use != ModelUse::planning) try_disk_and_threads(options.machine, listener);
  const BatchRules rules = batch_rules(options, *model, options.objective);
  Workload workload{.model = model,
                    .hardware = Hardware(options.machine, {.threads = count_threads(options.machine)}),
                    .batch = initial_batch(options.batch, rules, listener),
                    .trains = request.is_for_training() && options.schedule.steps != 0,
                    .objective = options.objective,
                    .optimizer = options.optimizer,
                    .precision = options.precision,
                    .seed = request.seed,
                    .placement = {.choices = plan_choices(options.planner),
                                  .overlaps_updates = !options.planner.no_update_overlap,
                                  .records_timeline = !options.output.trace.empty()}};
  if (workload.has_teacher()) workload.frozen_model = open_teacher(options, *model, listener);
  if (rules.records == RecordKind::prompts) add_answers(workload, options.sampling);
  return workload;
}

/// The data has not been read yet, so these notes cover a tower that the run may turn out to need.
Notes note_model_with_tower(const ModelSource& model, Listener& listener) {
  if (!model.takes_images()) return note_model(model, listener);
  try {
    Listener silent;
    return note_model(model.with_tower(silent), listener);
  } catch (const megatrain::InvalidArgument&) {
    return note_model(model, listener);  // A run on text is not refused for its tower.
  }
}

/// Returns what all ranks must agree on. Each reads its own shard of the weights from its own files.
Notes traits_of_rank(const Options& options, const Workload& workload,
                     const std::filesystem::path& checkpoint, Listener& listener) {
  Notes traits =
      checkpoint.empty() ? note_model_with_tower(*workload.model, listener) : checkpoint_traits(checkpoint);
  traits.merge(note_teacher(workload, listener));
  traits.merge(note_decisive_options(with_batch(options, workload.batch)));
  return traits;
}

void check_ranks_on_this_machine(const MachineOptions& options) {
  const Index started = std::ssize(team()->neighbours());
  if (!options.gpus || *options.gpus == started) return;
  throw UsageError(text("--gpus is ", *options.gpus, ", but this machine was given ",
                        counted(started, "rank"), "; give --gpus ", started, ", or leave it out"));
}

/// Opens rank 0's device while the other ranks open theirs, and returns a device that stands for them all.
OpenedDevice open_devices_of_ranks(const MachineOptions& options, bool only_plans,
                                   const std::filesystem::path& checkpoint, StopRequest& stop) {
  check_ranks_on_this_machine(options);
  OpenedDevice opened;
  const auto open_own = [&] {
    opened = open_device(options, only_plans);
    return std::move(opened.device);
  };
  std::unique_ptr<Device> of_all = lead_ranks(checkpoint, open_own, stop);
  opened.device = std::move(of_all);
  return opened;
}

FollowerSetup setup_of_follower(const Workload& workload, const std::function<Notes()>& traits) {
  EngineOptions engine = engine_options(workload);
  engine.trainer.progress = [](double /*share*/) {};  // All ranks then pace their passes as rank 0 does.
  FollowerSetup setup{.device = workload.hardware.device(),
                      .engine = std::move(engine),
                      .weights = WeightSource{.values = workload.model->weights(),
                                              .encoded = workload.model->encoded_weights()},
                      .disk_folder = workload.hardware.existing_disk_folder(),
                      .traits = traits};
  if (const auto& frozen = workload.frozen_model)
    setup.frozen_weights = {.values = frozen->weights(), .encoded = frozen->encoded_weights()};
  if (workload.has_teacher()) setup.teacher_head = teacher_head_of(workload);
  setup.with_towers = [workload, traits] {
    Listener silent;
    return setup_of_follower(with_images(workload, {}, silent), traits);
  };
  return setup;
}

}  // namespace

Workload open_workload(const Options& options, const ModelRequest& request,
                       const megatrain::Checkpoint* checkpoint, Listener& listener, StopRequest& stop) {
  Workload workload = workload_without_device(options, request, checkpoint, listener);
  if (!options.machine.assumed.gpu.empty()) return workload;  // A plan for a named card needs no device.

  // A plan reads no weights, which need not even be there, and it may be meant for a larger machine.
  const bool only_plans = request.use == ModelUse::planning;
  if (!only_plans && checkpoint == nullptr) check_adapter_base(*workload.model, listener);

  if (team() == nullptr) {
    workload.hardware = Hardware(options.machine, open_device(options.machine, only_plans));
  } else {
    const std::filesystem::path saved = checkpoint != nullptr ? checkpoint->path() : std::filesystem::path();
    workload.hardware =
        Hardware(options.machine, open_devices_of_ranks(options.machine, only_plans, saved, stop));
    if (!only_plans)
      require_same_on_all_ranks([&] { return traits_of_rank(options, workload, saved, listener); }, stop);
  }
  if (!only_plans) workload.hardware = workload.hardware.without_excessive_budgets(listener);
  return workload;
}

FollowerSetup open_follower(const Options& options, ModelUse use, const std::filesystem::path& checkpoint) {
  Listener silent;
  std::shared_ptr<const megatrain::Checkpoint> saved;
  if (!checkpoint.empty()) saved = std::make_shared<megatrain::Checkpoint>(checkpoint);
  Workload workload = workload_without_device(options, request_model(options, use), saved.get(), silent);
  workload.hardware = Hardware(options.machine, open_device(options.machine, use == ModelUse::planning));

  // This function also owns the model and its checkpoint, from which the weights are read later.
  const auto traits = [options, workload, saved, checkpoint] {
    Listener also_silent;
    return traits_of_rank(options, workload, checkpoint, also_silent);
  };
  return setup_of_follower(workload, traits);
}

}  // namespace command
