// What the user asks for, exactly as it was typed. docs/command.md gives the meaning of each option.
//
// Each member is named after its option, and its initial value is that option's default. An empty member was
// not given. Nothing writes to these structs after parsing: a default that depends on the model or on the
// data is chosen by `resolve`, and lands in the `RunSpec`. declarations.cpp binds each member to its name.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "megatrain/memory/ledger.hpp"
#include "megatrain/optim/update.hpp"
#include "training/options/choices.hpp"
#include "training/options/distill_options.hpp"
#include "training/options/generation_options.hpp"
#include "training/options/preparation.hpp"
#include "training/options/reward_options.hpp"
#include "training/support/text.hpp"

namespace command {

/// Where the model's shape and its first weights come from.
struct ModelOptions {
  std::string name{};  ///< --model: a folder, or a name in the Hugging Face cache.
  std::string preset{};
  std::string checkpoint{};  ///< Only an export reads a checkpoint by this option.
  std::optional<Index> layers{};
  bool from_scratch = false;
  std::string adapter{};
  std::string base{};
  bool allow_other_base = false;
  bool keep_vocabulary = false;
  std::optional<double> yarn{};
  FrozenFormat frozen_format = FrozenFormat::automatic;
};

/// Which of the model's tensors are trained, and how its routers are.
struct TuningOptions {
  std::optional<Index> lora{};  ///< The LoRA rank.
  std::optional<double> lora_alpha{};
  Words lora_targets{};
  Words freeze{};
  Words unfreeze{};
  std::optional<double> router_loss{};
};

struct DataOptions {
  Words names{};  ///< --data: files, folders, globs or data sets.
  std::vector<double> weights{};
  Words eval_names{};  ///< --eval-data.
  std::optional<double> eval_split{};
  std::optional<Index> eval_every{};
  std::string sample_prompts{};
  bool no_shuffle = false;
  PreparationOptions preparation{};
};

struct BatchOptions {
  std::optional<Index> seq_len{};
  std::optional<Index> batch_size{};
  bool keep_tail = false;
};

/// The length of the run, and its learning rate over time.
struct ScheduleOptions {
  std::optional<Index> steps{};
  std::optional<double> epochs{};
  std::optional<double> lr{};
  ScheduleKind kind = ScheduleKind::cosine;  ///< --lr-schedule.
  std::optional<double> warmup{};            ///< A number of steps, or below 1 a share of the run.
  double min_lr = 0;
  std::optional<Index> decay_steps{};
};

/// No default of this group depends on anything, so a resolved run holds the group as it is.
struct ObjectiveOptions {
  ObjectiveKind kind = ObjectiveKind::sft;  ///< --objective.
  double dpo_beta = 0.1;
  KtoOptions kto{};
  GrpoOptions grpo{};
  DistillOptions distill{};

  /// This is no option. A Python program whose own functions are the rewards sets it, and it then answers the
  /// requests that would go to the rewards' process. Both texts are JSON.
  using AskCaller = std::function<std::string(const std::string&)>;
  AskCaller ask_caller{};
};

/// A resolved run holds this group as it is, too.
struct OptimizerOptions {
  OptimizerKind kind = OptimizerKind::adamw;  ///< --optimizer.
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
  double clip = 1;
};

/// A resolved run holds this group as it is, too.
struct PrecisionOptions {
  DType dtype = DType::bf16;
  MatmulType matmul = MatmulType::bf16;
};

/// The machines that a plan is to assume in place of this one.
struct AssumedMachineOptions {
  std::string gpu{};  ///< The key of one of `megatrain::cards`.
  std::optional<Index> machines{};
  Interconnect interconnect = Interconnect::pcie;
  double network = 100;  ///< In Gbit/s.
};

/// What the run may use of the machine. The three sizes keep their spelling, as in "16GiB".
struct MachineOptions {
  BackendKind backend = BackendKind::automatic;
  std::optional<Index> gpus{};
  std::string gpu_memory{};
  std::string host_memory{};
  std::string disk{};
  std::string disk_space{};
  std::optional<Index> threads{};
  bool deterministic = false;
  bool no_fused_attention = false;
  bool padded_attention = false;
  GroupedGemmPath grouped_gemm = GroupedGemmPath::hopper;  ///< It is the fastest path that may be taken.
  AssumedMachineOptions assumed{};
};

/// The choices that the user takes out of the planner's hands.
struct PlannerOptions {
  std::optional<Index> micro_batch{};
  std::optional<Index> waves{};
  std::optional<Index> ring_depth{};
  std::optional<Index> save_level{};
  std::optional<Index> resident_tiles{};
  std::optional<Index> disk_tiles{};
  std::optional<megatrain::Tier> activations{};
  std::optional<megatrain::UpdateSite> update{};
  bool pure_streaming = false;
  bool no_update_overlap = false;
  std::optional<bool> hold{};
};

/// Which weights the run writes for others to use.
struct ExportOptions {
  std::optional<ExportType> type{};  ///< --export.
  bool no_merge = false;
  std::optional<Index> every{};  ///< --export-every.
  bool keep_best = false;
};

/// When the run saves checkpoints, and whether it goes on from one.
struct CheckpointOptions {
  std::optional<Index> save_every{};
  double save_minutes = 30;
  Index keep = 2;
  std::optional<Index> stop_after{};
  bool resume = false;
  bool allow_changes = false;
};

/// Where the results go, and what is shown of them.
struct OutputOptions {
  std::string folder{};  ///< --out.
  bool overwrite = false;
  std::string trace{};
  Words trackers{};  ///< --report-to.
  bool no_sample = false;
  bool json = false;
};

struct Options {
  ModelOptions model{};
  TuningOptions tuning{};
  DataOptions data{};
  BatchOptions batch{};
  ScheduleOptions schedule{};
  ObjectiveOptions objective{};
  OptimizerOptions optimizer{};
  SamplingOptions sampling{};
  PromptOptions prompt{};
  GeneratedFileOptions generated{};
  DecoderOptions decoder{};
  AssumedPromptOptions assumed_prompts{};
  PrecisionOptions precision{};
  MachineOptions machine{};
  PlannerOptions planner{};
  ExportOptions exports{};
  CheckpointOptions checkpoints{};
  OutputOptions output{};
  Index seed = 0;               ///< Decides random weights, the order of the data and stochastic rounding.
  bool only_generates = false;  ///< Whether these are the options of `generate` or of `plan generate`.
};

}  // namespace command
