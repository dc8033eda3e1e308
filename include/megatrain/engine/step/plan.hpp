// What a trainer is asked to do (`TrainerOptions`), the `Plan` by which it does it, and that plan's cost (a
// `Forecast`). docs/memory.md explains the choices.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "megatrain/core/image.hpp"
#include "megatrain/engine/step/generation_plan.hpp"
#include "megatrain/memory/ledger.hpp"
#include "megatrain/optim/update.hpp"

namespace megatrain {

/// For how long a layer keeps the weights that it has rounded for fp8 products. This changes no result.
enum class KeepRounded : std::uint8_t {
  call,   ///< Each micro-batch rounds them anew, into the scratch.
  visit,  ///< They are rounded once in each pass of a wave, into a buffer that all layers share.
  step,   ///< They are rounded once in a step, into memory of the layer's own.
};

/// Where one layer's parameters and saved activations lie, and how much the layer saves.
struct TilePlan {
  /// Where the weights, the optimizer's state and the retained gradient lie.
  Tier tier = Tier::host;
  /// Who updates the tile, if it lies on the host and its optimizer works element by element.
  UpdateSite update = UpdateSite::host;
  /// Which of the layer's offers are saved: see `Pass::keep`. At level 0, only the layer's input is.
  int save_level = 0;
  /// Where the saved activations wait for the backward pass. They cannot lie on disk.
  Tier activations = Tier::device;
  /// Replaces `tier` for the tile's small groups, such as its adapters.
  Tier small_tier = Tier::device;
  /// So many segments, counted from segment 0, stay on the device whatever `tier` says.
  int resident_segments = 0;
  KeepRounded keeps_rounded = KeepRounded::call;
};

/// Every choice that changes speed, memory and rounding. None of them changes the mathematics.
struct Plan {
  Index micro_batch = 1;  ///< How many sequences a layer works on at once.
  /// How often a step goes through the model. Each wave takes some of the batch's micro-batches.
  Index waves = 1;
  int ring_depth = 2;             ///< How many streamed tiles can be on the device at once.
  std::vector<TilePlan> tiles{};  ///< One for each of the model's tiles, in their order.
  /// All weights are uploaded once a step, and stay on the device for all its waves, with the gradient sums.
  bool holds = false;
  /// How many streamed segments of experts can be on the device at once. With 0, that is twice `ring_depth`,
  /// or 1 if that is 1. More of them keep the link busy while a layer's mixer computes.
  int segment_slots = 0;
  /// The layers take more scratch where that saves time. Experts then work on all their rows at once.
  bool ample_scratch = false;
  /// The plan of a frozen model that takes turns with this one: see `plan_with_frozen_model`.
  std::shared_ptr<const Plan> frozen_model{};
};

/// Limits on memory, in bytes. A limit of 0 means all that is free. The GPU's budget covers all that the
/// process has there, the driver's context included. The other two cover all ranks on a machine together.
struct Budgets {
  Index gpu_bytes = 0;
  Index host_bytes = 0;
  Index disk_bytes = 0;
};

/// Choices that the caller makes instead of the planner. `Plan` and `TilePlan` say what most of them mean.
struct PlanChoices {
  std::optional<Index> micro_batch{};
  std::optional<Index> waves{};
  /// How many tiles stay on the device. The planner takes those that are needed soonest or, for a tensor
  /// optimizer, an even spread.
  std::optional<Index> resident_tiles{};
  std::optional<Index> disk_tiles{};  ///< How many of the other tiles lie on disk.
  std::optional<int> ring_depth{};
  std::optional<int> save_level{};
  std::optional<Tier> activations{};
  std::optional<UpdateSite> update{};
  /// All weights and optimizer state lie on the host, whose cores update them.
  bool pure_streaming = false;
  std::optional<bool> holds{};
};

/// What batches are like on average. It changes the predicted time, but never the plan.
struct BatchMakeup {
  double target_share = 1;   ///< The fraction of the tokens that have a target.
  double sample_length = 0;  ///< The tokens of a packed sample, or 0 if each sample is a whole sequence.
  /// The fraction of the tokens that belong to images, and the tokens of one image. Without them, batches are
  /// taken to have all that `TrainerOptions::images` allows.
  std::optional<double> image_share{};
  std::optional<double> image_tokens{};
};

struct TrainerOptions {
  Index batch_size = 0;    ///< The most sequences in a step, over all ranks together.
  Index seq_len = 0;       ///< The tokens of each sequence.
  double clip = 1;         ///< The limit on the global gradient norm, or 0 for none.
  std::uint64_t seed = 0;  ///< Seeds the initial weights and stochastic rounding.
  bool initialize = true;  ///< Draws initial weights. Turn it off if all weights will be loaded.
  int threads = 0;         ///< The optimizer's threads, or 0 for all cores. The number changes no result.
  Budgets budgets{};
  /// An existing folder for what fits nowhere else. Without one, nothing lies on disk.
  std::filesystem::path disk{};
  PlanChoices choices{};
  std::optional<Plan> plan{};   ///< A whole plan, to use instead of the planner's.
  bool overlap_updates = true;  ///< If false, a step returns only when its updates are done.
  bool trace = false;           ///< Records what `Trainer::take_timeline` returns.
  /// After so many steps in a row whose gradient is not finite, a step throws `NumericError`.
  int max_skipped_steps = 5;
  /// A step calls this on the caller's thread, with roughly the fraction of it that the device has done.
  std::function<void(double)> progress{};
  BatchMakeup makeup{};
  /// Makes room in the plan for generating so much. A trainer that trains nothing then uses all its memory
  /// for that, and with the optimizer `Frozen` it may leave `batch_size` and `seq_len` at 0.
  std::optional<GenerationOptions> generation{};
  Index idle_bytes = 0;  ///< The plan leaves at least so much device memory idle between the trainer's calls.
  /// Another trainer's `idle_memory()`, which this one uses as its working memory, and which then does not
  /// count against its budget. It may train nothing, and must be called only during an `IdleMemoryLoan`.
  DeviceView<std::byte> borrowed_memory{};
  bool keeps_snapshot = false;  ///< The plan leaves room on the host for a `WeightSnapshot`.
  ImageLimits images{};         ///< They matter only if the model has a tower.
};

/// A plan and what it will cost. The bytes are exact, apart from the allowance that is named "runtime". Those
/// of the host and the disk cover all ranks on a machine.
struct Forecast {
  Plan plan{};
  bool fits = false;
  /// If the plan does not fit, this names the need, the limit and what would fit.
  std::string problem{};
  Index parameters = 0;  ///< This count includes adapters.
  Index gpu_bytes = 0;
  Index host_bytes = 0;  ///< On the CPU backend, this includes the memory of the stand-in device.
  Index disk_bytes = 0;
  Index gpu_budget = 0;
  Index host_budget = 0;
  Index disk_budget = 0;
  std::vector<Allocation> gpu_allocations{};
  std::vector<Allocation> host_allocations{};
  std::vector<Allocation> disk_allocations{};
  double step_seconds = 0;         ///< The predicted time of a step.
  double flops_per_token = 0;      ///< What the model needs, without any recomputation.
  Index trainable_parameters = 0;  ///< Those of `parameters` that are not frozen.
  /// Of `step_seconds`, the device is predicted to compute for so long, and to wait so long for the host to
  /// launch kernels. For the rest it waits for copies, updates, the disk or other ranks.
  double compute_seconds = 0;
  double launch_wait_seconds = 0;
  /// So much device memory is working memory, which has nothing that matters between the trainer's calls.
  Index idle_bytes = 0;
  std::optional<GenerationForecast> generation{};  ///< It is there if `TrainerOptions::generation` is.
  /// After `plan_with_frozen_model`, this is the frozen model's share of the bytes and the seconds above.
  std::shared_ptr<const Forecast> frozen_model{};
  Index tower_parameters = 0;  ///< So many of `parameters` are those of the model's tower.
  double tower_seconds = 0;    ///< So many of `compute_seconds` are the tower's.
};

}  // namespace megatrain
