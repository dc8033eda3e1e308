#include "training/workload/workload.hpp"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <utility>

#include "cli/folder/run_folder.hpp"
#include "cli/reports/progress.hpp"
#include "megatrain/core/system.hpp"
#include "megatrain/core/thread_pool.hpp"
#include "training/model/model_identity.hpp"
#include "training/ranks/orders.hpp"
#include "training/run/defaults.hpp"
#include "training/stored/stored_run.hpp"
#include "training/support/text.hpp"
#include "training/team/team.hpp"
#include "training/workload/assumed_machine.hpp"
#include "training/workload/gpu_presence.hpp"
#include "training/workload/optimizers.hpp"
#include "training/workload/remedies.hpp"

namespace command {
namespace {

Index budget(const std::string& size) { return size.empty() ? 0 : parse_bytes(size); }

std::optional<int> narrow(std::optional<Index> value) {
  return value ? std::optional(static_cast<int>(*value)) : std::nullopt;
}

/// Where the system refuses so many, that shows now, and not once the data is prepared.
void try_threads(int threads) {
  const megatrain::ThreadPool trial(threads);
  if (const Index cores = megatrain::available_threads(); threads > 16 * cores)
    warn(text("--threads ", threads, " on ", counted(cores, "core"), " will be slow"));
}

/// A checkpoint notes the device that its plan was made for.
bool resumes_on_cpu(const Options& options) {
  if (!options.resumed) return false;
  const auto device = options.resumed->notes.find("device");
  return device == options.resumed->notes.end() || device->second == "the CPU";
}

megatrain::PlanChoices plan_choices(const Options& options) {
  using megatrain::Tier;
  using megatrain::UpdateSite;
  megatrain::PlanChoices choices;
  choices.micro_batch = options.micro_batch;
  choices.waves = options.waves;
  choices.resident_tiles = options.resident_tiles;
  choices.disk_tiles = options.disk_tiles;
  choices.ring_depth = narrow(options.ring_depth);
  choices.save_level = narrow(options.save_level);
  choices.pure_streaming = options.pure_streaming;
  if (!options.hold.empty()) choices.holds = options.hold == "yes";
  if (options.activations == "gpu") choices.activations = Tier::device;
  if (options.activations == "host") choices.activations = Tier::host;
  if (options.update == "host") choices.update = UpdateSite::host;
  if (options.update == "gpu") choices.update = UpdateSite::device;
  if (options.update == "shared") choices.update = UpdateSite::shared;
  return choices;
}

Options with_stored_run(Options options) {
  options.resumed = find_stored_run(options);
  return options;
}

void check_team(const Options& options) {
  if (const auto here = std::ssize(team()->neighbours()); options.gpus.value_or(here) != here) {
    throw UsageError(text("--gpus is ", *options.gpus, ", but this machine was given ", counted(here, "rank"),
                          "; give --gpus ", here, ", or leave it out"));
  }
}

}  // namespace

Job::Job(Options given, const megatrain::Checkpoint* checkpoint)
    : options(with_stored_run(std::move(given))),
      model(options, checkpoint),
      threads_(narrow(options.threads).value_or(default_threads(options))),
      budgets_{budget(options.gpu_memory), budget(options.host_memory), budget(options.disk_space)} {
  if (!options.disk.empty() && options.verb != Verb::plan) require_writable(options.disk, "--disk");
  if (options.threads && options.verb != Verb::plan) try_threads(threads());
  sequences_ = choose_batch(options, model);
  if (!options.gpu.empty() || follows()) return;
  if (checkpoint == nullptr && options.verb != Verb::plan) check_adapter_base(model, options);
  if (team() == nullptr) {
    device = open_device();
  } else {
    check_team(options);
    lead(*this, checkpoint != nullptr ? model.folder() : "");
  }
  if (options.verb != Verb::plan) drop_excessive_budgets();  // A plan may be meant for a larger machine.
}

std::unique_ptr<Device> Job::open_device() {
  if (options.backend != "cpu") why_not_gpu = why_no_gpu();
  if (team() != nullptr) {
    for (const std::string& reason : team()->exchange(why_not_gpu))
      why_not_gpu = std::max(why_not_gpu, reason);
  }
  const bool on_gpu = options.backend != "cpu" && why_not_gpu.empty();
  if (team() != nullptr)
    threads_ = take_share_of_cores(narrow(options.threads).value_or(0), on_gpu ? gpu_address() : "");
  if (on_gpu) return open_gpu(kernel_choices(options));
  // Whoever plans with a GPU's memory means a GPU, also on a machine without one.
  const bool may_assume = options.verb == Verb::plan && team() == nullptr;
  if (may_assume && (options.backend == "cuda" || (options.backend == "auto" && !options.gpu_memory.empty())))
    return nullptr;
  if (options.backend != "cuda") return open_cpu(threads(), budgets_.gpu_bytes);
  throw megatrain::DeviceError("--backend cuda: " + why_not_gpu +
                               ". To run without a GPU, use --backend cpu");
}

void Job::drop_excessive_budgets() {
  const auto check = [](const char* option, Index& asked, Index free) {
    if (asked <= free) return;
    warn(text(option, " is ", format_bytes(asked), ", but only ", format_bytes(free),
              " are free to plan with"));
    asked = 0;
  };
  const megatrain::Machine now = machine();
  check("--gpu-memory", budgets_.gpu_bytes, now.gpu_bytes);
  check("--host-memory", budgets_.host_bytes, now.host_bytes);
  check("--disk-space", budgets_.disk_bytes, now.disk_bytes);
}

std::filesystem::path Job::disk_folder() const {
  return options.disk.empty() ? "" : nearest_existing(options.disk);
}

megatrain::Machine Job::machine() const {
  if (!device) return assumed_machine(options, threads(), disk_folder());
  return among_assumed_ranks(options, device->machine(disk_folder()));
}

megatrain::Machine Job::measured_machine() const {
  const EngineOptions engine = engine_options();
  if (!device || engine.model.parameters() < megatrain::Machine::least_measured_parameters) return machine();
  return among_assumed_ranks(options, device->measure(engine, disk_folder()));
}

EngineOptions Job::engine_options() const {
  return engine_options(trains() ? chosen_optimizer(options).build(options)
                                 : std::vector<Optimizer>{megatrain::Frozen{}});
}

EngineOptions Job::engine_options(std::vector<Optimizer> optimizers) const {
  EngineOptions engine{.model = model.model(),
                       .dtype = dtype_named(options.dtype),
                       .optimizers = std::move(optimizers),
                       .trainer = {.batch_size = sequences_, .seq_len = seq_len()}};
  if (engine.optimizers.size() > 1)
    engine.model.tuning.rule = megatrain::block_matrices(engine.model.head.name);
  megatrain::TrainerOptions& trainer = engine.trainer;
  trainer.clip = options.clip;
  trainer.seed = static_cast<std::uint64_t>(options.seed.value_or(0));
  trainer.initialize = false;
  trainer.plan = plan_;
  trainer.threads = threads();
  trainer.budgets = budgets_;
  trainer.disk = options.disk;
  trainer.progress = [this](double share) {
    if (progress) progress(share);
  };
  trainer.choices = plan_choices(options);
  trainer.overlap_updates = !options.no_update_overlap;
  trainer.makeup = makeup_;
  trainer.trace = !options.trace.empty();
  return engine;
}

megatrain::Forecast Job::forecast() const {
  const megatrain::Machine measured = measured_machine();
  megatrain::Forecast result = command::forecast(engine_options(), measured);
  if (!result.fits) result.problem += training_remedies(*this, measured);
  return result;
}

Index Job::require_fit() const {
  const megatrain::Forecast result = forecast();
  if (result.fits) return result.disk_bytes;
  throw megatrain::OutOfMemory(
      result.problem + (why_not_gpu.empty() ? "" : "\nNo GPU is in use: " + why_not_gpu + '.') +
      "\nThe budgets are --gpu-memory, --host-memory and --disk-space, --disk names a folder, and megatrain "
      "plan lists every allocation");
}

void Job::require_suitable_backend(Index steps) const {
  if (why_not_gpu.empty() || steps <= 0 || resumes_on_cpu(options)) return;
  const std::string way_out = ". To run on the CPU all the same, add --backend cpu";
  if (has_visible_gpu())
    throw megatrain::DeviceError("this machine has a GPU, but it cannot be used: " + why_not_gpu + way_out);
  constexpr double most_seconds = 3600;
  const double seconds = static_cast<double>(steps) * forecast().step_seconds;
  if (seconds > most_seconds) {
    throw megatrain::DeviceError(text("on the CPU this run is predicted to take ", duration(seconds),
                                      ", and no GPU can be used: ", why_not_gpu, way_out));
  }
}

void Job::use_plan(std::optional<megatrain::Plan> plan) {
  if (plan) {
    EngineOptions engine = engine_options();
    engine.trainer.plan = plan;
    const megatrain::Forecast result = command::forecast(engine, machine());
    // The caller plans anew, so it needs the shortage without its remedies.
    if (!result.fits) throw megatrain::OutOfMemory(result.problem.substr(0, result.problem.find(".\n")));
  }
  plan_ = std::move(plan);
}

std::unique_ptr<Engine> Job::allocate() const {
  StatusLine status(Output::errors);
  status.show("allocating memory");
  return device->make_engine(engine_options());
}

std::unique_ptr<Engine> Job::start() const {
  std::unique_ptr<Engine> engine = allocate();
  StatusLine status(Output::errors);
  status.show(model.pretrained() ? "loading the weights" : "drawing the weights");
  engine->fill(model.weights());
  return engine;
}

Index Job::checkpoint_bytes() const {
  const Index tensors = chosen_optimizer(options).stored_bytes(model.shape(), options.dtype == "fp32");
  // The headers describe up to four arrays for each trained tensor.
  Index header_bytes = 64 * megatrain::KiB;
  for (const megatrain::Layout& layout : model.layouts()) {
    for (const megatrain::Param& tensor : layout.params())
      header_bytes += tensor.size() > 0 && !tensor.group.frozen ? 4 * (std::ssize(tensor.name) + 112) : 0;
  }
  return tensors + tensors / 100'000 + header_bytes;
}

megatrain::DType dtype_named(const std::string& name) {
  return name == "fp32" ? megatrain::DType::fp32 : megatrain::DType::bf16;
}

}  // namespace command
