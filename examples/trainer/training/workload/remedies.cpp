#include "training/workload/remedies.hpp"

#include "megatrain/models/mixture.hpp"
#include "training/support/text.hpp"
#include "training/workload/optimizers.hpp"

namespace command {
namespace {

using megatrain::remedy_line;

/// A change that the other options rule out is no remedy.
std::optional<double> speed_if_allowed(const EngineOptions& changed, const megatrain::Machine& machine) {
  try {
    return predicted_speed(changed, machine);
  } catch (const megatrain::InvalidArgument&) {
    return std::nullopt;
  }
}

std::string lora_remedy(const Job& job, const megatrain::Machine& machine) {
  if (job.model.has_adapters() || job.options.from_scratch) return "";
  constexpr Index rank = 16;
  EngineOptions adapted = job.engine_options();
  adapted.model.tuning.lora = megatrain::Lora{.rank = rank};
  // With --lora, a preset stands for the published model, and no longer has the router loss of pretraining.
  if (!job.model.pretrained() && !job.options.router_loss) megatrain::set_router_loss(adapted.model, 0);
  return remedy_line(text("--lora ", rank, ", which trains adapters on the frozen model"),
                     speed_if_allowed(adapted, machine));
}

std::string router_loss_remedy(const Job& job, const megatrain::Machine& machine) {
  if (job.model.router_loss() == 0) return "";
  EngineOptions unbalanced = job.engine_options();
  megatrain::set_router_loss(unbalanced.model, 0);
  return remedy_line("--router-loss 0, which lets a step take several waves",
                     speed_if_allowed(unbalanced, machine));
}

std::string optimizer_remedies(const Job& job, const megatrain::Machine& machine) {
  const Options& options = job.options;
  const bool fp32 = options.dtype == "fp32";
  const Index chosen_bytes = chosen_optimizer(options).stored_bytes(job.model.shape(), fp32);
  std::string lines;
  for (const OptimizerChoice& other : optimizer_choices()) {
    if (other.stored_bytes(job.model.shape(), fp32) >= chosen_bytes || !other.objection(options).empty())
      continue;
    EngineOptions leaner = job.engine_options(other.build(options));
    std::string change = text("--optimizer ", other.name);
    std::optional<double> speed = speed_if_allowed(leaner, machine);
    if (!speed && options.clip > 0) {
      leaner.trainer.clip = 0;
      change += " --clip 0";
      speed = speed_if_allowed(leaner, machine);
    }
    change += fp32 || other.keeps_master ? ", which keeps less state" : ", which keeps no fp32 master";
    lines += remedy_line(change, speed);
  }
  return lines;
}

}  // namespace

std::string training_remedies(const Job& job, const megatrain::Machine& machine) {
  if (!job.trains()) return "";
  return lora_remedy(job, machine) + router_loss_remedy(job, machine) + optimizer_remedies(job, machine);
}

}  // namespace command
