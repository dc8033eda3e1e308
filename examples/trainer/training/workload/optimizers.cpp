#include "training/workload/optimizers.hpp"

#include <algorithm>
#include <array>
#include <cstddef>

namespace command {
namespace {

using Optimizers = std::vector<Optimizer>;

std::string no_objection(const OptimizerOptions& /*options*/, const megatrain::PlanChoices& /*choices*/) {
  return "";
}

double same_learning_rate(double of_adamw) { return of_adamw; }

bool updates_on_host(const megatrain::PlanChoices& choices) {
  using megatrain::UpdateSite;
  return choices.pure_streaming || choices.update == UpdateSite::host || choices.update == UpdateSite::shared;
}

// AdamW.

megatrain::AdamW adamw_of(const OptimizerOptions& options) {
  return {.beta1 = options.beta1,
          .beta2 = options.beta2,
          .epsilon = options.eps,
          .weight_decay = options.weight_decay};
}

std::string describe_adamw(const OptimizerOptions& options) {
  return text(", betas ", options.beta1, " and ", options.beta2, ", eps ", options.eps);
}

/// An fp32 weight and its two fp32 moments take so many bytes.
constexpr Index adamw_bytes = 12;

constexpr OptimizerTraits adamw_traits{
    .build = [](const OptimizerOptions& options) -> Optimizers { return {adamw_of(options)}; },
    .objection = no_objection,
    .usual_learning_rate = same_learning_rate,
    .stored_bytes = [](const ModelShape& shape, DType) { return adamw_bytes * shape.trainable; },
    .describe_settings = describe_adamw,
    .precision = "an fp32 master and fp32 moments",
    .keeps_master = true};

// AdamW with its state in the type that the run computes with.

Index adamw_bf16_bytes(const ModelShape& shape, DType dtype) {
  return (dtype == DType::fp32 ? adamw_bytes : adamw_bytes / 2) * shape.trainable;
}

constexpr OptimizerTraits adamw_bf16_traits{
    .build = [](const OptimizerOptions& options) -> Optimizers {
      return {megatrain::AdamWBf16{adamw_of(options)}};
    },
    .objection = no_objection,
    .usual_learning_rate = same_learning_rate,
    .stored_bytes = adamw_bf16_bytes,
    .describe_settings = describe_adamw,
    .precision = "no fp32 master (adamw and muon keep one): bf16 weights and moments, rounded stochastically",
    .keeps_master = false};

// Adafactor.

std::string adafactor_objection(const OptimizerOptions& options, const megatrain::PlanChoices& choices) {
  const OptimizerOptions usual;
  if (options.beta1 != usual.beta1 || options.beta2 != usual.beta2 || options.eps != usual.eps)
    return "--beta1, --beta2 and --eps are AdamW's; adafactor takes none of them";
  if (updates_on_host(choices) || choices.resident_tiles == 0) {
    return "adafactor updates every tile on the GPU and keeps the embedding there, so it takes no "
           "--pure-streaming, --update host, --update shared or --resident-tiles 0";
  }
  return "";
}

/// Adafactor's learning rate is relative to the size of the weights, which is about 0.02.
double adafactor_learning_rate(double of_adamw) { return std::min(of_adamw / 0.02, 0.01); }

/// Its state is an fp32 value for each row and each column of a matrix, and for each element of a vector.
Index adafactor_bytes(const ModelShape& shape, DType dtype) {
  const Index weights = (dtype == DType::fp32 ? 4 : 2) * shape.trainable;
  return weights + 16 * shape.trainable / shape.width;
}

constexpr OptimizerTraits adafactor_traits{
    .build = [](const OptimizerOptions& options) -> Optimizers {
      return {megatrain::Adafactor{.weight_decay = options.weight_decay}};
    },
    .objection = adafactor_objection,
    .usual_learning_rate = adafactor_learning_rate,
    .stored_bytes = adafactor_bytes,
    .describe_settings = [](const OptimizerOptions&) { return std::string(); },
    .precision = "no fp32 master (adamw and muon keep one): bf16 weights, rounded stochastically",
    .keeps_master = false};

// Muon for the blocks' matrices, and AdamW for all else.

std::string muon_objection(const OptimizerOptions& /*options*/, const megatrain::PlanChoices& choices) {
  if (!updates_on_host(choices)) return "";
  return "muon updates every tile on the GPU, so it takes no --pure-streaming, --update host or --update "
         "shared";
}

/// Muon has one fp32 moment where AdamW has two.
Index muon_bytes(const ModelShape& shape, DType /*dtype*/) {
  return adamw_bytes * shape.trainable - 4 * shape.trainable_matrices;
}

std::string describe_muon(const OptimizerOptions& options) {
  return " on the blocks' matrices; adamw on all else" + describe_adamw(options);
}

constexpr OptimizerTraits muon_traits{.build = [](const OptimizerOptions& options) -> Optimizers {
                                        return {adamw_of(options),
                                                megatrain::Muon{.weight_decay = options.weight_decay}};
                                      },
                                      .objection = muon_objection,
                                      .usual_learning_rate = same_learning_rate,
                                      .stored_bytes = muon_bytes,
                                      .describe_settings = describe_muon,
                                      .precision = "an fp32 master and fp32 moments",
                                      .keeps_master = true};

}  // namespace

const OptimizerTraits& traits_of(OptimizerKind kind) {
  // These are in the order of `OptimizerKind`.
  static constexpr std::array all{adamw_traits, adamw_bf16_traits, adafactor_traits, muon_traits};
  static_assert(all.size() == optimizer_choices.size());
  return all.at(static_cast<std::size_t>(kind));
}

}  // namespace command
