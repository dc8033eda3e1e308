// What a trainer is asked to do, and the plan by which it does it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "megatrain/memory/ledger.hpp"
#include "megatrain/optim/update.hpp"

namespace megatrain {

struct TilePlan {
  Tier tier = Tier::host;                ///< Of the weights, the optimizer's state and the kept gradient.
  UpdateSite update = UpdateSite::host;  ///< For a host tile and an element-wise rule.
  int save_level = 0;                    ///< See `Pass::keep`. With 0, the layer's input alone is saved.
  Tier activations = Tier::device;       ///< Where the saved input and results wait: not on disk.
  Tier small_tier = Tier::device;        ///< In place of `tier`, for the tile's small groups: its adapters.
  int resident_segments = 0;             ///< Stay on the device whatever `tier` says. Segment 0 is the first.
};

/// Every choice that changes speed, memory and rounding. None changes the mathematics.
struct Plan {
  Index micro_batch = 1;  ///< Sequences that a layer works on at once.
  Index waves = 1;        ///< How often a step goes through the model, each time with a share of the batch.
  int ring_depth = 2;
  std::vector<TilePlan> tiles{};  ///< Numbered as the model's.
  bool holds = false;  ///< All weights and gradient sums stay on the device between a step's waves.
};

/// 0 means what is free. The GPU's budget covers all that the process holds there, the context included.
/// The others are a machine's, for all ranks on it together.
struct Budgets {
  Index gpu_bytes = 0;
  Index host_bytes = 0;
  Index disk_bytes = 0;
};

/// Choices that are taken out of the planner's hands.
struct PlanChoices {
  std::optional<Index> micro_batch{};
  std::optional<Index> waves{};
  /// How many tiles stay on the device: those needed soonest or, for a tensor optimizer, an even spread.
  std::optional<Index> resident_tiles{};
  std::optional<Index> disk_tiles{};  ///< How many of the others lie on disk.
  std::optional<int> ring_depth{};
  std::optional<int> save_level{};
  std::optional<Tier> activations{};
  std::optional<UpdateSite> update{};
  /// All weights and optimizer state lie on the host, whose cores update them.
  bool pure_streaming = false;
  std::optional<bool> holds{};
};

/// What batches are like on average. It changes the predicted time, and no plan.
struct BatchMakeup {
  double target_share = 1;   ///< Of the tokens.
  double sample_length = 0;  ///< Of packed samples. 0 if a sample is a whole sequence.
};

struct TrainerOptions {
  Index batch_size = 0;  ///< Sequences in a step, of all ranks together.
  Index seq_len = 0;
  double clip = 1;  ///< The limit on the global gradient norm; 0 for none.
  std::uint64_t seed = 0;
  bool initialize = true;  ///< Turn it off if all weights will be loaded.
  int threads = 0;         ///< 0 means all that are available. The number changes no result.
  Budgets budgets{};
  /// An existing folder for what fits nowhere else. Without it, nothing lies on disk.
  std::filesystem::path disk{};
  PlanChoices choices{};
  std::optional<Plan> plan{};  ///< A whole plan, instead of the planner's.
  bool overlap_updates = true;
  bool trace = false;
  int max_skipped_steps = 5;  ///< In a row, before training ends with an error.
  /// Called within a step, on the caller's thread, with roughly the share of it that the device has done.
  std::function<void(double)> progress{};
  BatchMakeup makeup{};
};

/// A plan and what it will cost. The bytes are exact but for the allowance named "runtime". Those of the
/// host and the disk are for all ranks on a machine.
struct Forecast {
  Plan plan{};
  bool fits = false;
  std::string problem{};  ///< If it does not fit: the need, the limit and what would fit.
  Index parameters = 0;
  Index gpu_bytes = 0;
  Index host_bytes = 0;  ///< On the CPU backend, with the stand-in device's.
  Index disk_bytes = 0;
  Index gpu_budget = 0;
  Index host_budget = 0;
  Index disk_budget = 0;
  std::vector<Allocation> gpu_allocations{};
  std::vector<Allocation> host_allocations{};
  std::vector<Allocation> disk_allocations{};
  double step_seconds = 0;         ///< Predicted.
  double flops_per_token = 0;      ///< The model's, without recomputation.
  Index trainable_parameters = 0;  ///< Those of `parameters` that are not frozen. Both count adapters.
};

}  // namespace megatrain
