// What the user asks for, on the command line or in a configuration file. See docs/command.md.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "megatrain/core/types.hpp"
#include "training/options/preparation.hpp"

namespace command {

using megatrain::Index;

struct StoredRun;

enum class Verb : std::uint8_t { train, eval, plan, export_checkpoint };

/// One member for each option, which options.cpp declares. An empty one was not given; `Job` fills in those
/// whose default depends on the model or the data.
struct Options {
  Verb verb = Verb::train;

  std::string model;
  std::string preset;
  std::optional<Index> layers;
  bool from_scratch = false;
  std::string base;
  bool allow_other_base = false;
  bool keep_vocabulary = false;
  std::optional<double> yarn;

  std::optional<Index> lora;
  std::optional<double> lora_alpha;
  std::vector<std::string> lora_targets;
  std::string adapter;
  std::vector<std::string> freeze;
  std::vector<std::string> unfreeze;
  bool no_merge = false;

  std::vector<std::string> data;
  std::vector<double> data_weights;
  std::vector<std::string> eval_data;
  std::optional<double> eval_split;
  std::optional<Index> eval_every;
  std::optional<Index> seq_len;
  std::optional<Index> batch_size;
  bool keep_tail = false;
  bool no_shuffle = false;
  Preparation preparation;

  std::optional<Index> steps;
  std::optional<double> epochs;
  std::optional<double> lr;
  std::string lr_schedule = "cosine";
  std::optional<double> warmup;  ///< Steps, or below 1 a share of the run.
  double min_lr = 0;
  std::optional<Index> decay_steps;
  std::string objective = "sft";
  double dpo_beta = 0.1;
  std::string optimizer = "adamw";
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
  double clip = 1;
  std::optional<double> router_loss;

  std::string backend = "auto";
  std::string dtype = "bf16";
  std::string matmul = "bf16";
  std::string gpu;
  std::optional<Index> gpus;
  std::optional<Index> machines;
  std::string interconnect = "pcie";
  double network = 100;
  std::string gpu_memory;
  std::string host_memory;
  std::string disk;
  std::string disk_space;
  std::optional<Index> threads;
  std::optional<Index> seed = 0;
  bool deterministic = false;
  bool no_fused_attention = false;
  bool padded_attention = false;

  std::optional<Index> micro_batch;
  std::optional<Index> waves;
  std::optional<Index> ring_depth;
  std::optional<Index> save_level;
  std::optional<Index> resident_tiles;
  std::optional<Index> disk_tiles;
  std::string activations;
  std::string update;
  bool pure_streaming = false;
  bool no_update_overlap = false;
  std::string hold;

  std::string out;
  std::string export_type;
  std::optional<Index> export_every;
  bool keep_best = false;
  std::string trace;
  bool overwrite = false;
  bool no_sample = false;
  bool json = false;

  std::optional<Index> save_every;
  double save_minutes = 30;
  std::optional<Index> keep = 2;
  std::optional<Index> stop_after;
  bool resume = false;
  bool allow_changes = false;
  std::string checkpoint;  ///< What `export` reads.

  /// No options: whether --seq-len and --batch-size were left out. `choose_batch` sets them.
  bool chooses_seq_len = false;
  bool chooses_batch_size = false;
  /// No option: the user named a run, and `model` and `adapter` are now its newest weights.
  bool stands_for_run = false;
  /// No option, but the run that --resume has found, if any. `Job` sets it before it opens the model.
  std::shared_ptr<const StoredRun> resumed;
};

/// Returns nothing once it has answered --help or --version. Throws `UsageError`.
std::optional<Options> parse_options(int argc, const char* const* argv);

}  // namespace command
