// Every option is a member of `Options` and a declaration here.
#include "training/options/options.hpp"

#include <cmath>
#include <limits>
#include <sstream>

#include "megatrain/engine/planning/cards.hpp"
#include "training/data/objectives.hpp"
#include "training/model/model_source.hpp"
#include "training/options/option_set.hpp"
#include "training/support/text.hpp"
#include "training/workload/optimizers.hpp"

namespace command {
namespace {

constexpr Index most_layers = 4096;  // As for a config.json, without which no export could be read.
constexpr double largest = std::numeric_limits<float>::max();
constexpr Range not_negative{0, largest, "of 0 or more"};
constexpr Range positive{std::numeric_limits<float>::min(), largest, "above 0"};
constexpr Range fraction{0, 1 - 0x1p-24, "from 0 to just below 1"};

void declare_folder(OptionSet& set, const std::string& name, std::string& value, const std::string& help) {
  set.word(name, value, "DIR|ORG/NAME", help).store = [&value](const std::string& given) {
    value = expand_home(given);
  };
}

void declare_model_changes(OptionSet& set, Options& o) {
  set.flag("keep-vocabulary", o.keep_vocabulary, "Add no rows for tokens that only the tokenizer has");
  set.real("yarn", o.yarn, {1, largest, "of 1 or more"}, "Stretch the model's positions X times, by YaRN")
      .on_resume(OnResume::asks);
}

void declare_other_base(OptionSet& set, Options& o) {
  set.flag("allow-other-base", o.allow_other_base, "Apply --adapter although it was trained on other weights")
      .on_resume(OnResume::free);
}

/// For the verbs that read a trained model.
void declare_sources(OptionSet& set, Options& o) {
  set.path("adapter", o.adapter, "DIR", "A PEFT adapter to apply to --model");
  declare_other_base(set, o);
  declare_folder(set, "base", o.base, "The model that has a checkpoint's frozen weights, if it has moved");
}

void declare_model(OptionSet& set, Options& o) {
  set.group("Model");
  declare_folder(set, "model", o.model,
                 text("A Hugging Face folder, a run", o.verb == Verb::eval ? ", a checkpoint" : "",
                      ", or a name in the local Hugging Face cache"));
  set.flag("from-scratch", o.from_scratch, "Take the shape and tokenizer of --model, with random weights");
  set.choice("preset", o.preset, preset_names(), "A built-in shape with random weights");
  set.integer("layers", o.layers, 1, "Another depth, for random weights", most_layers);
  declare_model_changes(set, o);
}

void declare_tuning(OptionSet& set, Options& o) {
  set.group("Adapters and freezing", OnResume::refused);
  set.integer("lora", o.lora, 1, "Freeze the model, and train adapters of this rank", 65536);
  set.real("lora-alpha", o.lora_alpha, positive,
           "Adapters are scaled by this over their rank (default: twice the rank)")
      .on_resume(OnResume::asks);
  set.words("lora-targets", o.lora_targets, "NAME",
            "Modules such as q_proj, or all-linear (default: every linear layer but the head)")
      .store = [&o](const std::string& given) {
    std::istringstream names(given);
    for (std::string name; std::getline(names >> std::ws, name, ',');) {
      if (!name.empty()) o.lora_targets.push_back(name);
    }
  };
  set.path("adapter", o.adapter, "DIR", "Start from a PEFT adapter, with its rank, scale and targets")
      .on_resume(OnResume::free);
  declare_other_base(set, o);
  set.words("freeze", o.freeze, "GLOB", "Tensors to leave as they are, such as '*.embed_tokens.*'");
  set.words("unfreeze", o.unfreeze, "GLOB", "Tensors to train in spite of --freeze or --lora");
  set.flag("no-merge", o.no_merge, "Write OUT/adapter/ alone, and no merged OUT/model/")
      .on_resume(OnResume::free);
}

void declare_data(OptionSet& set, Options& o) {
  set.group("Data");
  set.paths("data", o.data, "Token files, text, JSON, JSONL, CSV or Parquet; folders, globs or data sets");
  set.integer("seq-len", o.seq_len, 1, "Tokens in a sequence (default: by the model and the data)")
      .on_resume(OnResume::asks);
  set.integer("batch-size", o.batch_size, 1,
              "Sequences in a step, or pairs for dpo (default: by the model and the data)")
      .on_resume(OnResume::asks);
  set.flag("keep-tail", o.keep_tail,
           "Also use the tokens after a text's last whole sequence (default: unless --seq-len is given)")
      .on_resume(OnResume::asks);
  if (o.verb == Verb::eval) {
    set.real("dpo-beta", o.dpo_beta, positive, "Scales the reward margin of pairs under --adapter");
    return;
  }
  set.reals("data-weights", o.data_weights, positive, "One for each of --data: its share of the sequences")
      .on_resume(OnResume::asks);
  set.paths("eval-data", o.eval_data, "Held-out data, evaluated before the first step and after the last");
  set.real("eval-split", o.eval_split, positive,
           "Hold out a share of --data's samples, or from 1 on their number")
      .on_resume(OnResume::asks);
  set.integer("eval-every", o.eval_every, 1, "Also evaluate every N steps");
  set.flag("no-shuffle", o.no_shuffle, "Take the data in its order").on_resume(OnResume::asks);
}

void declare_objective(OptionSet& set, Options& o) {
  Words names;
  for (const ObjectiveChoice& choice : objective_choices()) names.emplace_back(choice.name);
  set.choice("objective", o.objective, names, "Learn the targets, or preferences between two answers");
  set.real("dpo-beta", o.dpo_beta, positive, "How closely dpo keeps to the starting model");
}

void declare_optimizer(OptionSet& set, Options& o) {
  Words names;
  Words help;
  for (const OptimizerChoice& choice : optimizer_choices()) {
    names.emplace_back(choice.name);
    help.push_back(text(choice.name, ' ', choice.help));
  }
  set.choice("optimizer", o.optimizer, names, "The update rule; " + join(help, ", "))
      .on_resume(OnResume::refused);
}

void declare_training(OptionSet& set, Options& o) {
  set.group("Training", OnResume::asks);
  set.integer("steps", o.steps, 0, "Length of the run; 0 only exports the initial weights");
  set.real("epochs", o.epochs, positive, "Length of the run in passes over the data (default: 1)")
      .on_resume(OnResume::free);  // It counts as --steps.
  set.real("lr", o.lr, not_negative, "Peak learning rate (default: by width, and lower for fine-tuning)");
  set.choice("lr-schedule", o.lr_schedule, {"constant", "cosine", "linear", "wsd"},
             "Decay after the warm-up");
  set.real("min-lr", o.min_lr, not_negative, "Where the decay ends");
  set.integer("decay-steps", o.decay_steps, 1,
              "The last steps, in which wsd decays (default: a tenth of the run)");
  set.real("warmup", o.warmup, {0, std::numeric_limits<int>::max(), "of 0 or more"},
           "Steps to the peak rate, or below 1 their share of the run (default: about 5%)");
  declare_objective(set, o);
  declare_optimizer(set, o);
  set.real("beta1", o.beta1, fraction, "AdamW's decay of the gradient's mean");
  set.real("beta2", o.beta2, fraction, "AdamW's decay of the gradient's mean square");
  set.real("eps", o.eps, positive, "Added to AdamW's denominator");
  set.real("weight-decay", o.weight_decay, not_negative, "For tensors of two or more dimensions");
  set.real("clip", o.clip, not_negative, "Largest global gradient norm; 0 turns clipping off");
  set.real("router-loss", o.router_loss, not_negative,
           "Weight of the experts' load-balancing loss (default: 0, or the config's for random weights)");
}

void declare_output(OptionSet& set, Options& o) {
  set.group("Output");
  set.path("out", o.out, "DIR", "Where the run is written (default: a new folder in runs/)");
  set.flag("overwrite", o.overwrite, "Replace an earlier run in --out").unrecorded();
  set.choice("export", o.export_type, {"bf16", "fp32", "none"}, "Type of OUT/model/ (default: as --dtype)");
  set.integer("export-every", o.export_every, 1,
              "Also write the model, or the adapter, to OUT/exports/ every N steps");
  set.flag("keep-best", o.keep_best, "Keep those with the lowest eval_loss in OUT/best/");
  set.path("trace", o.trace, "FILE", "Write a timeline for ui.perfetto.dev");
  set.flag("no-sample", o.no_sample, "Print no generated text after a byte-level run");
  if (o.verb == Verb::plan) set.flag("json", o.json, "Print the plan as JSON");
}

void declare_checkpoints(OptionSet& set, Options& o) {
  set.group("Checkpoints");
  set.integer("save-every", o.save_every, 1, "Save a checkpoint every N steps, and after the last");
  set.real("save-minutes", o.save_minutes, not_negative,
           "Save a checkpoint after so many minutes of unsaved work; 0 turns that off");
  set.integer("keep", o.keep, 1, "How many checkpoints stay");
  set.integer("stop-after", o.stop_after, 1, "Save and end after step N of the run").unrecorded();
  set.flag("resume", o.resume, "Go on from the newest checkpoint in --out, or start afresh if there is none")
      .unrecorded();
  set.flag("allow-changes", o.allow_changes, "Resume although the data or the training options have changed")
      .unrecorded();
}

void declare_export(OptionSet& set, Options& o) {
  set.path("checkpoint", o.checkpoint, "DIR", "A checkpoint, or a run whose newest weights are meant")
      .also("checkpoint");
  declare_folder(set, "model", o.model, "In place of a checkpoint: a model to merge --adapter into");
  declare_sources(set, o);
  set.flag("no-merge", o.no_merge, "Write the adapter, in PEFT's format, instead of the merged model");
  declare_model_changes(set, o);
  set.path("out", o.out, "DIR", "The Hugging Face folder to write");
  set.flag("overwrite", o.overwrite, "Replace a model in --out");
  set.choice("export", o.export_type, {"bf16", "fp32"}, "Type of the weights (default: the run's --dtype)")
      .also("--dtype");
  set.integer("threads", o.threads, 1, "Host threads (default: all cores)", 4096);
}

void declare_machine(OptionSet& set, Options& o) {
  set.group("Machine");
  set.choice("backend", o.backend, {"auto", "cpu", "cuda"}, "Where to compute");
  set.choice("dtype", o.dtype, {"bf16", "fp32"}, "Type of matrix products and activations")
      .on_resume(OnResume::asks);
  set.choice("matmul", o.matmul, {"bf16", "fp8"},
             "Under --dtype bf16: what the blocks' large products round their factors to")
      .on_resume(OnResume::asks);
  if (o.verb == Verb::plan) {
    Words names;
    for (const megatrain::Card& card : megatrain::cards) names.emplace_back(card.key);
    set.choice("gpu", o.gpu, names, "Predict for this card, in place of the machine's own");
    set.integer("machines", o.machines, 1, "Predict for so many machines, each with --gpus", 4096);
    set.choice("interconnect", o.interconnect, {"pcie", "nvlink"}, "Between a machine's GPUs");
    set.real("network", o.network, positive, "Between machines, in Gbit/s");
  }
  set.integer("gpus", o.gpus, 1,
              "Ranks on this machine, one for each GPU (default: 1, or what mpirun or srun starts)", 64);
  set.size("gpu-memory", o.gpu_memory, "Budget of each GPU, such as 16GiB (default: what is free)");
  set.size("host-memory", o.host_memory, "Budget of a machine, such as 100GiB (default: what is free)");
  set.path("disk", o.disk, "DIR", "A folder on a fast disk, for what fits in neither memory");
  set.size("disk-space", o.disk_space, "Budget in --disk, such as 2TB (default: what is free)");
  set.integer("threads", o.threads, 1, "Host threads; changes no result (default: all cores)", 4096);
  set.integer("seed", o.seed, 0, "For weights and shuffling", std::numeric_limits<Index>::max())
      .on_resume(OnResume::asks);
  set.flag("deterministic", o.deterministic, "Repeat bit for bit on the same GPU");
  set.flag("no-fused-attention", o.no_fused_attention, "Use tiled attention even where cuDNN is present");
  set.flag("padded-attention", o.padded_attention,
           "Fuse packed samples as Ampere, Ada and RTX 50 cards do, on any card");
}

/// Checkpoints list these in this order, so new ones go to the end.
void declare_overrides(OptionSet& set, Options& o) {
  set.group("Overrides of the planner", OnResume::replans);
  set.integer("micro-batch", o.micro_batch, 1, "Sequences that a layer computes at once");
  set.integer("waves", o.waves, 1, "Parts of the batch that each make a whole forward and backward pass");
  set.integer("ring-depth", o.ring_depth, 1, "Layers whose weights the GPU can borrow at once", 64);
  set.integer("save-level", o.save_level, 0, "What layers save for backward; 0 recomputes the most");
  set.integer("resident-tiles", o.resident_tiles, 0,
              "Tiles (embedding, layers, head) whose weights and state stay on the GPU");
  set.integer("disk-tiles", o.disk_tiles, 0, "How many of the other tiles lie in --disk");
  set.choice("activations", o.activations, {"gpu", "host"}, "Where saved activations lie");
  set.choice("update", o.update, {"host", "gpu", "shared"}, "Where the optimizer updates streamed layers");
  set.flag("pure-streaming", o.pure_streaming,
           "Keep all weights and optimizer state on the host, and update them there");
  set.flag("no-update-overlap", o.no_update_overlap, "Finish all updates before the next step begins")
      .on_resume(OnResume::free);
  set.choice("hold", o.hold, {"yes", "no"},
             "Whether all weights and gradient sums stay on the GPU between a step's waves");
}

}  // namespace

OptionSet declare_options(Options& options) {
  OptionSet set;
  if (options.verb == Verb::export_checkpoint) {
    declare_export(set, options);
    return set;
  }
  declare_model(set, options);
  options.verb == Verb::eval ? declare_sources(set, options) : declare_tuning(set, options);
  declare_data(set, options);
  declare_preparation(set, options.preparation);
  if (options.verb != Verb::eval) {
    declare_training(set, options);
    declare_output(set, options);
    declare_checkpoints(set, options);
  }
  declare_machine(set, options);
  declare_overrides(set, options);
  return set;
}

void check_together(const Options& o) {
  const auto refuse_if = [](bool wrong, const char* message) {
    if (wrong) throw UsageError(message);
  };
  if (o.verb == Verb::export_checkpoint) {
    refuse_if(!o.checkpoint.empty() && !o.model.empty(),
              "give a checkpoint or --model, not both; --base names the model that has a checkpoint's frozen "
              "weights");
    refuse_if(!o.model.empty() && o.adapter.empty(), "--model needs an adapter to merge; add --adapter DIR");
    return refuse_if((o.checkpoint.empty() && o.model.empty()) || o.out.empty(),
                     "name what to read and where to write: megatrain export RUN --out DIR");
  }
  refuse_if(o.resume && o.out.empty() && o.verb == Verb::train,
            "--resume needs the run's folder; add --out DIR");
  refuse_if(o.allow_changes && !o.resume, "--allow-changes needs --resume");
  refuse_if(o.model.empty() && o.preset.empty(),
            "name a model with --model DIR, or a shape with --preset NAME");
  refuse_if(!o.model.empty() && !o.preset.empty(), "give --model or --preset, not both");
  refuse_if(o.layers && !o.model.empty() && !o.from_scratch,
            "--layers cannot change pretrained weights; add --from-scratch, or leave it out");
  refuse_if(!o.adapter.empty() && (o.lora || o.lora_alpha || !o.lora_targets.empty()),
            "--adapter brings its own rank, scale and targets, so leave out --lora, --lora-alpha and "
            "--lora-targets");
  refuse_if(!o.lora && (o.lora_alpha || !o.lora_targets.empty()),
            "--lora-alpha and --lora-targets need adapters; add --lora RANK");
  refuse_if(o.no_merge && !o.lora && o.adapter.empty(), "--no-merge needs adapters; add --lora RANK");
  refuse_if(!o.unfreeze.empty() && o.freeze.empty() && !o.lora && o.adapter.empty(),
            "nothing is frozen for --unfreeze to undo; add --freeze '*' to train those tensors alone");
  refuse_if(o.warmup > 1 && o.warmup != std::floor(*o.warmup),
            "--warmup is a whole number of steps, or below 1 a share of the run");
  refuse_if(o.steps && o.epochs, "give --steps or --epochs, not both");
  refuse_if(o.data.empty() && o.verb != Verb::plan && o.steps != 0, "name the data with --data FILE");
  refuse_if(o.eval_split && (!o.eval_data.empty() || (o.data.empty() && o.verb != Verb::plan)),
            "--eval-split takes its samples from --data, in place of --eval-data");
  const bool evaluates = o.eval_split || !o.eval_data.empty();
  refuse_if(o.eval_every && !evaluates,
            "--eval-every needs data to evaluate; add --eval-data FILE or --eval-split 0.05");
  refuse_if(o.keep_best && !evaluates,
            "--keep-best needs data to evaluate; add --eval-data FILE or --eval-split 0.05");
  refuse_if(
      !o.data_weights.empty() && o.data_weights.size() != o.data.size(),
      "--data-weights needs one number for each of --data; put a glob in quotes, so that it counts as one");
  refuse_if(o.decay_steps && o.lr_schedule != "wsd", "--decay-steps needs --lr-schedule wsd");
  refuse_if(o.min_lr > 0 && o.lr_schedule == "constant", "--min-lr needs an --lr-schedule that decays");
  refuse_if(o.dpo_beta != Options().dpo_beta && o.objective != "dpo" && o.verb != Verb::eval,
            "--dpo-beta needs --objective dpo");
  refuse_if(!o.disk_space.empty() && o.disk.empty() && o.verb != Verb::plan,
            "--disk-space needs a folder; add --disk DIR");
  refuse_if(o.disk_tiles > 0 && o.disk.empty() && o.disk_space.empty(),
            "--disk-tiles needs a folder; add --disk DIR");
  refuse_if(o.matmul == "fp8" && o.dtype == "fp32",
            "--matmul fp8 rounds bf16 factors, so it needs --dtype bf16");
  refuse_if(o.padded_attention && o.no_fused_attention,
            "give --padded-attention or --no-fused-attention, not both");
  refuse_if(!o.gpu.empty() && o.backend == "cpu", "--gpu plans for a GPU, so leave out --backend cpu");
  if (const std::string objection = chosen_optimizer(o).objection(o); !objection.empty())
    throw UsageError(objection);
}

}  // namespace command
