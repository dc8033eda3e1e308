#include "training/workload/optimizers.hpp"

#include <algorithm>
#include <array>

#include "training/support/text.hpp"

namespace command {
namespace {

using Rules = std::vector<Optimizer>;

megatrain::AdamW adamw_of(const Options& o) { return {o.beta1, o.beta2, o.eps, o.weight_decay}; }

std::string adamw_settings(const Options& o) {
  return text(", betas ", o.beta1, " and ", o.beta2, ", eps ", o.eps);
}

constexpr OptimizerChoice adamw{.name = "adamw",
                                .help = "keeps an fp32 master",
                                .build = [](const Options& o) -> Rules { return {adamw_of(o)}; },
                                .settings = adamw_settings,
                                .precision = "an fp32 master and fp32 moments",
                                .keeps_master = true,
                                .stored_bytes = [](const Shape& s, bool) { return 12 * s.trainable; }};

constexpr OptimizerChoice adamw_bf16{
    .name = "adamw-bf16",
    .help = "stores half as much",
    .build = [](const Options& o) -> Rules { return {megatrain::AdamWBf16{adamw_of(o)}}; },
    .settings = adamw_settings,
    .precision = "no fp32 master (adamw and muon keep one): bf16 weights and moments, rounded stochastically",
    .stored_bytes = [](const Shape& s, bool fp32) { return (fp32 ? 12 : 6) * s.trainable; }};

std::string adafactor_objection(const Options& o) {
  if (const Options usual; o.beta1 != usual.beta1 || o.beta2 != usual.beta2 || o.eps != usual.eps)
    return "--beta1, --beta2 and --eps are AdamW's; adafactor takes none of them";
  if (o.pure_streaming || o.resident_tiles == 0 || o.update == "host" || o.update == "shared") {
    return "adafactor updates every tile on the GPU and keeps the embedding there, so it takes no "
           "--pure-streaming, --update host, --update shared or --resident-tiles 0";
  }
  return "";
}

constexpr OptimizerChoice adafactor{
    .name = "adafactor",
    .help = "stores little besides the weights",
    .build = [](const Options& o) -> Rules { return {megatrain::Adafactor{.weight_decay = o.weight_decay}}; },
    .objection = adafactor_objection,
    // Its rate is relative to the size of the weights, which is about 0.02.
    .usual_rate = [](double rate) { return std::min(rate / 0.02, 0.01); },
    .precision = "no fp32 master (adamw and muon keep one): bf16 weights, rounded stochastically",
    // It has an fp32 value for each row and each column of a matrix, and for each element of a vector.
    .stored_bytes = [](const Shape& s,
                       bool fp32) { return (fp32 ? 4 : 2) * s.trainable + 16 * s.trainable / s.width; }};

std::string muon_objection(const Options& o) {
  if (!o.pure_streaming && o.update != "host" && o.update != "shared") return "";
  return "muon updates every tile on the GPU, so it takes no --pure-streaming, --update host or --update "
         "shared";
}

constexpr OptimizerChoice muon{
    .name = "muon",
    .help = "orthogonalises the steps of the blocks' matrices",
    .build = [](const Options& o) -> Rules {
      return {adamw_of(o), megatrain::Muon{.weight_decay = o.weight_decay}};
    },
    .objection = muon_objection,
    .settings =
        [](const Options& o) { return " on the blocks' matrices; adamw on all else" + adamw_settings(o); },
    .precision = "an fp32 master and fp32 moments",
    .keeps_master = true,
    .stored_bytes = [](const Shape& s, bool) { return 12 * s.trainable - 4 * s.trainable_matrices; }};

}  // namespace

std::span<const OptimizerChoice> optimizer_choices() {
  static constexpr std::array choices{adamw, adamw_bf16, adafactor, muon};
  return choices;
}

const OptimizerChoice& chosen_optimizer(const Options& options) {
  return *std::ranges::find(optimizer_choices(), options.optimizer, &OptimizerChoice::name);
}

}  // namespace command
