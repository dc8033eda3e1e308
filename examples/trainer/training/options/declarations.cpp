#include "training/options/declarations.hpp"

#include <algorithm>
#include <sstream>

#include "megatrain/io/models/architecture.hpp"
#include "training/support/files.hpp"

namespace command {
namespace {

/// A config.json may have no more layers than this, so a deeper model could not be read again.
constexpr Index most_layers = 4096;
constexpr Range below_one{0, 1 - 0x1p-24, "from 0 to just below 1"};

void declare_lora_targets(OptionSet& set, Words& targets) {
  Option& option = set.words(
      "lora-targets", targets, "NAME",
      "Modules such as q_proj, all-linear or tower (default: the text's linear layers but the head)");
  option.store = [&targets](const std::string& list_with_commas) {
    std::istringstream names(list_with_commas);
    for (std::string name; std::getline(names >> std::ws, name, ',');) {
      if (!name.empty()) targets.push_back(name);
    }
  };
}

void declare_tuning_section(OptionSet& set, Options& options) {
  TuningOptions& tuning = options.tuning;
  set.section("Adapters and freezing", OnResume::refused);
  set.integer("lora", tuning.lora, 1, "Freeze the model, and train adapters of this rank", 65536);
  set.real("lora-alpha", tuning.lora_alpha, above_zero,
           "Adapters are scaled by this over their rank (default: twice the rank)")
      .on_resume(OnResume::asks);
  declare_lora_targets(set, tuning.lora_targets);
  set.path("adapter", options.model.adapter, "DIR",
           "Start from a PEFT adapter, with its rank, scale and targets")
      .on_resume(OnResume::free);
  declare_allow_other_base(set, options.model);
  set.words("freeze", tuning.freeze, "GLOB", "Tensors to leave as they are, such as '*.embed_tokens.*'");
  set.words("unfreeze", tuning.unfreeze, "GLOB",
            "Tensors to train in spite of --freeze or --lora; or tower, or projector");
  set.flag("no-merge", options.exports.no_merge, "Write OUT/adapter/ alone, and no merged OUT/model/")
      .on_resume(OnResume::free);
}

void declare_training_data(OptionSet& set, DataOptions& data) {
  set.reals("data-weights", data.weights, above_zero, "One for each of --data: its share of the sequences")
      .on_resume(OnResume::asks);
  set.paths("eval-data", data.eval_names,
            "Held-out data, evaluated before the first step and after the last");
  set.real("eval-split", data.eval_split, above_zero,
           "Hold out a share of --data's samples, or from 1 on their number")
      .on_resume(OnResume::asks);
  set.integer("eval-every", data.eval_every, 1, "Also evaluate every N steps");
  set.path("sample-prompts", data.sample_prompts, "FILE",
           "Answer these at each evaluation, into OUT/samples.jsonl");
  set.flag("no-shuffle", data.no_shuffle, "Take the data in its order").on_resume(OnResume::asks);
}

void declare_schedule(OptionSet& set, ScheduleOptions& schedule) {
  set.integer("steps", schedule.steps, 0, "Length of the run; 0 only exports the initial weights");
  // A resume compares the steps that the epochs come to.
  set.real("epochs", schedule.epochs, above_zero, "Length of the run in passes over the data (default: 1)")
      .on_resume(OnResume::free);
  set.real("lr", schedule.lr, zero_or_more,
           "Peak learning rate (default: by width, and lower for fine-tuning)");
  set.choice("lr-schedule", schedule.kind, schedule_choices, "Decay after the warm-up");
  set.real("min-lr", schedule.min_lr, zero_or_more, "Where the decay ends");
  set.integer("decay-steps", schedule.decay_steps, 1,
              "The last steps, in which wsd decays (default: a tenth of the run)");
  set.real("warmup", schedule.warmup, {0, OptionSet::usual_limit, "of 0 or more"},
           "Steps to the peak rate, or below 1 their share of the run (default: about 5%)");
}

void declare_objective(OptionSet& set, ObjectiveOptions& objective) {
  set.choice("objective", objective.kind, objective_choices,
             "What to learn from: targets, preferences, labels, rewards or a teacher");
  set.real("dpo-beta", objective.dpo_beta, above_zero, "How closely dpo keeps to the starting model");
  declare_kto_options(set, objective.kto);
  declare_grpo_options(set, objective.grpo);
}

void declare_optimizer(OptionSet& set, OptimizerOptions& optimizer) {
  Words descriptions;
  for (const auto& choice : optimizer_choices) descriptions.push_back(text(choice.name, ' ', choice.help));
  set.choice("optimizer", optimizer.kind, optimizer_choices, "The update rule; " + join(descriptions, ", "))
      .on_resume(OnResume::refused);
  set.real("beta1", optimizer.beta1, below_one, "AdamW's decay of the gradient's mean");
  set.real("beta2", optimizer.beta2, below_one, "AdamW's decay of the gradient's mean square");
  set.real("eps", optimizer.eps, above_zero, "Added to AdamW's denominator");
  set.real("weight-decay", optimizer.weight_decay, zero_or_more, "For tensors of two or more dimensions");
  set.real("clip", optimizer.clip, zero_or_more, "Largest global gradient norm; 0 turns clipping off");
}

void declare_learning_section(OptionSet& set, Options& options) {
  set.section("Training", OnResume::asks);
  declare_schedule(set, options.schedule);
  declare_objective(set, options.objective);
  declare_optimizer(set, options.optimizer);
  set.real("router-loss", options.tuning.router_loss, zero_or_more,
           "Weight of the experts' load-balancing loss (default: 0, or the config's for random weights)");
}

void declare_trackers(OptionSet& set, Words& trackers) {
  Option& option =
      set.words("report-to", trackers, "NAME", "Pass the metrics on to tensorboard, to wandb, or to both");
  option.store = [&trackers](const std::string& given) {
    if (given == "none") return;  // It overrides the value in --config.
    if (given != "tensorboard" && given != "wandb")
      throw UsageError(text("there is no '", given, "'; choose from tensorboard, wandb and none"));
    if (std::ranges::count(trackers, given) == 0) trackers.push_back(given);
  };
}

void declare_output_section(OptionSet& set, OutputOptions& output, ExportOptions& exports) {
  set.section("Output");
  set.path("out", output.folder, "DIR", "Where the run is written (default: a new folder in runs/)");
  set.flag("overwrite", output.overwrite, "Replace an earlier run in --out").unrecorded();
  set.choice("export", exports.type, export_choices, "Type of OUT/model/ (default: as --dtype)");
  set.integer("export-every", exports.every, 1,
              "Also write the model, or the adapter, to OUT/exports/ every N steps");
  set.flag("keep-best", exports.keep_best, "Keep those with the lowest eval_loss in OUT/best/");
  declare_trackers(set, output.trackers);
  set.path("trace", output.trace, "FILE", "Write a timeline for ui.perfetto.dev");
  set.flag("no-sample", output.no_sample, "Print no generated text after a byte-level run");
}

void declare_checkpoint_section(OptionSet& set, CheckpointOptions& checkpoints) {
  set.section("Checkpoints");
  set.integer("save-every", checkpoints.save_every, 1, "Save a checkpoint every N steps, and after the last");
  set.real("save-minutes", checkpoints.save_minutes, zero_or_more,
           "Save a checkpoint after so many minutes of unsaved work; 0 turns that off");
  set.integer("keep", checkpoints.keep, 1, "How many checkpoints stay");
  set.integer("stop-after", checkpoints.stop_after, 1, "Save and end after step N of the run").unrecorded();
  set.flag("resume", checkpoints.resume,
           "Go on from the newest checkpoint in --out, or start afresh if there is none")
      .unrecorded();
  set.flag("allow-changes", checkpoints.allow_changes,
           "Resume although the data or the training options have changed")
      .unrecorded();
}

}  // namespace

OptionSet declare_run_options(Options& options) {
  OptionSet set;
  declare_training_sections(set, options);
  declare_machine_section(set, options);
  declare_resources(set, options);
  declare_planner_section(set, options.planner);
  return set;
}

void declare_training_sections(OptionSet& set, Options& options) {
  declare_model_section(set, options.model, "A Hugging Face folder, a run");
  declare_tuning_section(set, options);
  declare_data_section(set, options);
  declare_training_data(set, options.data);
  declare_preparation_section(set, options.data.preparation);
  declare_learning_section(set, options);
  declare_distillation(set, options.objective.distill);
  declare_sampling_section(set, options.sampling);
  declare_output_section(set, options.output, options.exports);
  declare_checkpoint_section(set, options.checkpoints);
}

void declare_model_section(OptionSet& set, ModelOptions& model, const std::string& accepted) {
  set.section("Model");
  declare_model_name(set, "model", model.name, accepted + ", or a name in the local Hugging Face cache");
  set.flag("from-scratch", model.from_scratch,
           "Take the shape and tokenizer of --model, with random weights");
  set.one_of("preset", model.preset, megatrain::architecture_names(), "A built-in shape with random weights");
  set.integer("layers", model.layers, 1, "Another depth, for random weights", most_layers);
  declare_model_changes(set, model);
}

void declare_model_name(OptionSet& set, const std::string& name, std::string& value,
                        const std::string& help) {
  Option& option = set.word(name, value, "DIR|ORG/NAME", help);
  option.store = [&value](const std::string& given) { value = expand_home(given); };
}

void declare_model_changes(OptionSet& set, ModelOptions& model) {
  set.flag("keep-vocabulary", model.keep_vocabulary, "Add no rows for tokens that only the tokenizer has");
  set.real("yarn", model.yarn, {1, largest_real, "of 1 or more"},
           "Stretch the model's positions X times, by YaRN")
      .on_resume(OnResume::asks);
  set.choice("frozen-format", model.frozen_format, frozen_format_choices,
             "How frozen matrices are held; auto keeps a quantized folder's, and the last four round")
      .on_resume(OnResume::asks);
}

void declare_allow_other_base(OptionSet& set, ModelOptions& model) {
  set.flag("allow-other-base", model.allow_other_base,
           "Apply --adapter although it was trained on other weights")
      .on_resume(OnResume::free);
}

void declare_data_section(OptionSet& set, Options& options) {
  BatchOptions& batch = options.batch;
  set.section("Data");
  set.paths("data", options.data.names,
            "Token files, text, JSON, JSONL, CSV or Parquet; folders, globs or data sets");
  set.integer("seq-len", batch.seq_len, 1, "Tokens in a sequence (default: by the model and the data)")
      .on_resume(OnResume::asks);
  set.integer("batch-size", batch.batch_size, 1,
              "Sequences in a step, or the objective's pairs, samples or prompts (default: by the model and "
              "the data)")
      .on_resume(OnResume::asks);
  set.flag("keep-tail", batch.keep_tail,
           "Also use the tokens after a text's last whole sequence (default: unless --seq-len is given)")
      .on_resume(OnResume::asks);
}

void declare_machine_section(OptionSet& set, Options& options) {
  set.section("Machine");
  set.choice("backend", options.machine.backend, backend_choices, "Where to compute");
  set.choice("dtype", options.precision.dtype, dtype_choices, "Type of matrix products and activations")
      .on_resume(OnResume::asks);
  set.choice("matmul", options.precision.matmul, matmul_choices,
             "Under --dtype bf16: what the blocks' large products round their factors to")
      .on_resume(OnResume::asks);
}

void declare_resources(OptionSet& set, Options& options) {
  MachineOptions& machine = options.machine;
  set.integer("gpus", machine.gpus, 1,
              "Ranks on this machine, one for each GPU (default: 1, or what mpirun or srun starts)", 64);
  set.size("gpu-memory", machine.gpu_memory, "Budget of each GPU, such as 16GiB (default: what is free)");
  set.size("host-memory", machine.host_memory, "Budget of a machine, such as 100GiB (default: what is free)");
  set.path("disk", machine.disk, "DIR", "A folder on a fast disk, for what fits in neither memory");
  set.size("disk-space", machine.disk_space, "Budget in --disk, such as 2TB (default: what is free)");
  set.integer("threads", machine.threads, 1, "Host threads; changes no result (default: all cores)",
              most_threads);
  set.integer("seed", options.seed, 0, "For weights, shuffling and sampling",
              std::numeric_limits<Index>::max())
      .on_resume(OnResume::asks);
  set.flag("deterministic", machine.deterministic, "Repeat bit for bit on the same GPU");
  set.flag("no-fused-attention", machine.no_fused_attention,
           "Use tiled attention even where cuDNN is present");
  set.flag("padded-attention", machine.padded_attention,
           "Fuse packed samples as Ampere, Ada and RTX 50 cards do, on any card");
  set.choice("grouped-gemm", machine.grouped_gemm, grouped_gemm_choices,
             "Multiply experts with the card's fastest kernel, with that of Ampere and Ada, or one by one");
}

// Checkpoints list these options in this order, so a new one goes to the end.
void declare_planner_section(OptionSet& set, PlannerOptions& planner) {
  using megatrain::Tier;
  using megatrain::UpdateSite;
  constexpr Choices<Tier, 2> tiers{{{"gpu", Tier::device}, {"host", Tier::host}}};
  constexpr Choices<UpdateSite, 3> sites{
      {{"host", UpdateSite::host}, {"gpu", UpdateSite::device}, {"shared", UpdateSite::shared}}};
  constexpr Choices<bool, 2> yes_or_no{{{"yes", true}, {"no", false}}};

  set.section("Overrides of the planner", OnResume::replans);
  set.integer("micro-batch", planner.micro_batch, 1, "Sequences that a layer computes at once");
  set.integer("waves", planner.waves, 1,
              "Parts of the batch that each make a whole forward and backward pass");
  set.integer("ring-depth", planner.ring_depth, 1, "Layers whose weights the GPU can borrow at once", 64);
  set.integer("save-level", planner.save_level, 0, "What layers save for backward; 0 recomputes the most");
  set.integer("resident-tiles", planner.resident_tiles, 0,
              "Tiles (embedding, layers, head) whose weights and state stay on the GPU");
  set.integer("disk-tiles", planner.disk_tiles, 0, "How many of the other tiles lie in --disk");
  set.choice("activations", planner.activations, tiers, "Where saved activations lie");
  set.choice("update", planner.update, sites, "Where the optimizer updates streamed layers");
  set.flag("pure-streaming", planner.pure_streaming,
           "Keep all weights and optimizer state on the host, and update them there");
  set.flag("no-update-overlap", planner.no_update_overlap, "Finish all updates before the next step begins")
      .on_resume(OnResume::free);
  set.choice("hold", planner.hold, yes_or_no,
             "Whether all weights and gradient sums stay on the GPU between a step's waves");
}

}  // namespace command
