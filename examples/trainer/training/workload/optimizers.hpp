// All that the command knows of each optimizer. A new one is an entry here, and a member of `Optimizer`.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "training/engine/engine.hpp"
#include "training/model/model_source.hpp"
#include "training/options/options.hpp"

namespace command {

struct OptimizerChoice {
  const char* name;
  const char* help;
  /// Of two, the second takes the blocks' matrices.
  std::vector<Optimizer> (*build)(const Options&);
  /// Why it does not go with the other options, or nothing.
  std::string (*objection)(const Options&) = [](const Options&) { return std::string(); };
  /// Its default --lr, from AdamW's.
  double (*usual_rate)(double) = [](double rate) { return rate; };

  /// For the reports: its own settings, each after a comma, and what it stores under --dtype bf16.
  std::string (*settings)(const Options&) = [](const Options&) { return std::string(); };
  const char* precision;
  bool keeps_master = false;
  /// Of the weights that it trains and of their state, in a checkpoint.
  Index (*stored_bytes)(const Shape&, bool fp32);
};

std::span<const OptimizerChoice> optimizer_choices();

/// The one that --optimizer names.
const OptimizerChoice& chosen_optimizer(const Options& options);

}  // namespace command
