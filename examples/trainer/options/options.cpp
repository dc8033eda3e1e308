#include "options/options.hpp"

#include <array>
#include <filesystem>
#include <iostream>
#include <limits>
#include <memory>
#include <set>

#include "options/option_set.hpp"

namespace command {
namespace {

constexpr double largest = std::numeric_limits<float>::max();
constexpr Range not_negative{0, largest, "of 0 or more"};
constexpr Range positive{std::numeric_limits<float>::min(), largest, "above 0"};
constexpr Range fraction{0, 1 - 0x1p-24, "from 0 to just below 1"};

void declare_model_and_data(OptionSet& set, Options& o, const std::vector<std::string>& presets) {
  set.group("Model");
  set.path("model", o.model, "DIR|ORG/NAME",
           "A Hugging Face folder, or a name in the local Hugging Face cache");
  set.flag("from-scratch", o.from_scratch, "Take the shape and tokenizer of --model, with random weights");
  set.choice("preset", o.preset, presets, "A built-in shape with random weights");
  set.integer("layers", o.layers, 1, "Another depth, for random weights", 100'000);

  set.group("Data");
  set.paths("data", o.data, "Token files, text, JSON, JSONL, CSV or Parquet");
  set.integer("seq-len", o.seq_len, 1, "Tokens in a sequence (default: by model)");
  set.integer("batch-size", o.batch_size, 1, "Sequences in a step (default: by model)");
  if (o.verb == Verb::eval) return;
  set.paths("eval-data", o.eval_data, "Held-out data, evaluated after the last step");
  set.integer("eval-every", o.eval_every, 1, "Also evaluate every N steps");
  set.flag("no-shuffle", o.no_shuffle, "Take the data in its order");
}

void declare_training(OptionSet& set, Options& o) {
  set.group("Training");
  set.integer("steps", o.steps, 0, "Length of the run; 0 only exports the initial weights");
  set.integer("epochs", o.epochs, 1, "Length of the run in passes over the data (default: 1)");
  set.real("lr", o.lr, not_negative, "Peak learning rate (default: by width, and lower for fine-tuning)");
  set.choice("lr-schedule", o.lr_schedule, {"constant", "cosine", "linear"}, "Decay after the warm-up");
  set.integer("warmup", o.warmup, 0, "Steps to the peak rate (default: about 5% of the run)");
  set.choice("optimizer", o.optimizer, {"adamw", "adamw-bf16", "adafactor"},
             "The update rule; only adamw keeps an fp32 master");
  set.real("beta1", o.beta1, fraction, "AdamW's decay of the gradient's mean");
  set.real("beta2", o.beta2, fraction, "AdamW's decay of the gradient's mean square");
  set.real("eps", o.eps, positive, "Added to AdamW's denominator");
  set.real("weight-decay", o.weight_decay, not_negative, "For tensors of two or more dimensions");
  set.real("clip", o.clip, not_negative, "Largest global gradient norm; 0 turns clipping off");

  set.group("Output");
  set.path("out", o.out, "DIR", "Where the run is written (default: a new folder in runs/)");
  set.flag("overwrite", o.overwrite, "Replace an earlier run in --out");
  set.choice("export", o.export_type, {"bf16", "fp32", "none"}, "Type of OUT/model/ (default: as --dtype)");
  set.path("trace", o.trace, "FILE", "Write a timeline for ui.perfetto.dev");
  set.flag("no-sample", o.no_sample, "Print no generated text after a byte-level run");
  if (o.verb == Verb::plan) set.flag("json", o.json, "Print the plan as JSON");
}

void declare_checkpoints(OptionSet& set, Options& o) {
  set.group("Checkpoints");
  set.integer("save-every", o.save_every, 1, "Save a checkpoint every N steps, and after the last");
  set.integer("keep", o.keep, 1, "How many checkpoints stay (default: 2)");
  set.integer("stop-after", o.stop_after, 1, "Save and end after step N of the run");
  set.flag("resume", o.resume, "Go on from the newest checkpoint in --out, or start afresh if there is none");
  set.flag("allow-changes", o.allow_changes, "Resume although the data or the training options have changed");
}

void declare_export(CLI::App& app, OptionSet& set, Options& o) {
  app.add_option("checkpoint,--checkpoint", o.checkpoint, "A checkpoint, or a run whose newest one is meant")
      ->type_name("DIR");
  set.path("out", o.out, "DIR", "The Hugging Face folder to write");
  set.flag("overwrite", o.overwrite, "Replace a model in --out");
  set.choice("export,--dtype", o.export_type, {"bf16", "fp32"},
             "Type of the weights (default: the run's --dtype)");
  set.integer("threads", o.threads, 1, "Host threads (default: all cores)", 4096);
}

void declare_machine(OptionSet& set, Options& o) {
  set.group("Machine");
  set.choice("backend", o.backend, {"auto", "cpu", "cuda"}, "Where to compute");
  set.choice("dtype", o.dtype, {"bf16", "fp32"}, "Type of matrix products and activations");
  set.size("gpu-memory", o.gpu_memory, "Budget such as 16GiB (default: what is free)");
  set.size("host-memory", o.host_memory, "Budget such as 100GiB (default: what is free)");
  set.path("disk", o.disk, "DIR", "A folder on a fast disk, for what fits in neither memory");
  set.size("disk-space", o.disk_space, "Budget in --disk, such as 2TB (default: what is free)");
  set.integer("threads", o.threads, 1, "Host threads; changes no result (default: all cores)", 4096);
  set.integer("seed", o.seed, 0, "For weights and shuffling (default: 0)", std::numeric_limits<Index>::max());
  set.flag("deterministic", o.deterministic, "Repeat bit for bit on the same GPU");
  set.flag("no-fused-attention", o.no_fused_attention, "Use tiled attention even where cuDNN is present");

  set.group("Overrides of the planner");
  set.integer("micro-batch", o.micro_batch, 1, "Sequences that a layer computes at once");
  set.integer("waves", o.waves, 1, "Parts of the batch that each make a whole forward and backward pass");
  set.integer("ring-depth", o.ring_depth, 1, "Layers whose weights the GPU can borrow at once", 64);
  set.integer("save-level", o.save_level, 0, "What layers save for backward; 0 recomputes the most");
  set.choice("activations", o.activations, {"gpu", "host"}, "Where saved activations lie");
  set.integer("resident-tiles", o.resident_tiles, 0,
              "Tiles (embedding, layers, head) whose weights and state stay on the GPU");
  set.integer("disk-tiles", o.disk_tiles, 0, "How many of the other tiles lie in --disk");
  set.choice("update", o.update, {"host", "gpu", "shared"}, "Where the optimizer updates streamed layers");
  set.flag("pure-streaming", o.pure_streaming,
           "Keep all weights and optimizer state on the host, and update them there");
  set.flag("no-update-overlap", o.no_update_overlap, "Finish all updates before the next step begins");
}

OptionSet declare(CLI::App& app, Options& options, const std::vector<std::string>& presets) {
  OptionSet set(app);
  if (options.verb == Verb::export_checkpoint) {
    declare_export(app, set, options);
    return set;
  }
  declare_model_and_data(set, options, presets);
  if (options.verb != Verb::eval) {
    declare_training(set, options);
    declare_checkpoints(set, options);
  }
  declare_machine(set, options);
  return set;
}

/// The command line wins: over the same option in the file, and over its alternative.
void apply_config(CLI::App& app, const std::string& path) {
  std::set<std::string> typed;
  for (const CLI::Option* option : app.parse_order()) typed.insert(option->get_single_name());
  for (const auto& [one, other] : {std::pair{"steps", "epochs"}, std::pair{"model", "preset"}}) {
    if (typed.contains(one) || typed.contains(other)) typed.insert({one, other});
  }
  for (const ConfigEntry& entry : read_config(path)) {
    try {
      CLI::Option* option = app.get_option_no_throw("--" + entry.key);
      if (option == nullptr || entry.key == "config" || entry.key == "help") {
        throw UsageError(text("megatrain ", app.get_name(), " has no option '", entry.key, "'"));
      }
      if (typed.contains(entry.key) || entry.values.empty()) continue;
      if (entry.values.size() > 1 && option->get_expected_max() <= 1) {
        throw UsageError("'" + entry.key + "' takes one value");
      }
      option->add_result(entry.values)->run_callback();
    } catch (const std::runtime_error& error) {
      throw UsageError(entry.place + ": " + error.what());
    }
  }
}

void check_together(const Options& o) {
  const auto refuse_if = [](bool wrong, const char* message) {
    if (wrong) throw UsageError(message);
  };
  if (o.verb == Verb::export_checkpoint) {
    return refuse_if(o.checkpoint.empty() || o.out.empty(),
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
  refuse_if(o.steps && o.epochs, "give --steps or --epochs, not both");
  refuse_if(o.data.empty() && o.verb != Verb::plan && o.steps != 0, "name the data with --data FILE");
  refuse_if(o.eval_every && o.eval_data.empty(), "--eval-every needs data to evaluate; add --eval-data FILE");
  refuse_if(!o.disk_space.empty() && o.disk.empty() && o.verb != Verb::plan,
            "--disk-space needs a folder; add --disk DIR");
  refuse_if(o.disk_tiles > 0 && o.disk.empty() && o.disk_space.empty(),
            "--disk-tiles needs a folder; add --disk DIR");
  if (o.optimizer != "adafactor") return;
  const Options usual;
  refuse_if(o.beta1 != usual.beta1 || o.beta2 != usual.beta2 || o.eps != usual.eps,
            "--beta1, --beta2 and --eps are AdamW's; adafactor takes none of them");
  refuse_if(updates_on_host(o),
            "adafactor updates every tile on the GPU and keeps the embedding there, so it takes no "
            "--pure-streaming, --update host, --update shared or --resident-tiles 0");
}

void make_absolute(std::string& path) {
  if (!path.empty()) path = std::filesystem::absolute(path);
}

}  // namespace

std::optional<Options> parse_options(int argc, const char* const* argv,
                                     const std::vector<std::string>& presets) {
  CLI::App app("Trains language models that are larger than the GPU, by streaming their layers.",
               "megatrain");
  app.set_version_flag("--version", "megatrain " MEGATRAIN_COMMAND_VERSION);
  app.require_subcommand(0, 1)->get_formatter()->column_width(40);
  app.footer("Example: megatrain train --preset tiny --data README.md");

  struct Subcommand {
    Verb verb;
    CLI::App* app;
    Options options{};
  };
  std::array verbs{
      Subcommand{Verb::train, app.add_subcommand("train", "Train or fine-tune a model")},
      Subcommand{Verb::eval, app.add_subcommand("eval", "Print a model's loss on some data, as JSON")},
      Subcommand{Verb::plan,
                 app.add_subcommand("plan", "Show a run's placement, memory and predicted speed")},
      Subcommand{Verb::export_checkpoint,
                 app.add_subcommand("export", "Turn a checkpoint into a Hugging Face folder")}};
  std::string config;
  for (Subcommand& each : verbs) {
    each.options.verb = each.verb;
    each.app->add_option("--config", config, "Read options from a TOML file")->type_name("FILE");
    declare(*each.app, each.options, presets);
  }

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& answer) {
    app.exit(answer);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    const std::string verb = app.get_subcommands().empty() ? "" : app.get_subcommands()[0]->get_name() + ' ';
    throw UsageError(text(error.what(), "; see megatrain ", verb, "--help"));
  }
  for (Subcommand& each : verbs) {
    if (!each.app->parsed()) continue;
    if (each.app->count("--config") > 0) apply_config(*each.app, config);
    check_together(each.options);
    return each.options;
  }
  throw UsageError("name a verb: train, eval, plan or export; see megatrain --help");
}

std::string to_toml(Options options) {
  options.overwrite = false;  // Permission to replace one run is not permission to replace the next.
  options.resume = options.allow_changes = false;
  options.stop_after.reset();
  if (std::filesystem::is_directory(options.model)) make_absolute(options.model);
  make_absolute(options.out);
  make_absolute(options.trace);
  make_absolute(options.disk);
  for (std::string& file : options.data) make_absolute(file);
  for (std::string& file : options.eval_data) make_absolute(file);
  CLI::App app;
  return "# The options of a run of megatrain " MEGATRAIN_COMMAND_VERSION
         ". Repeat it with: megatrain train --config FILE --out DIR\n" +
         declare(app, options, {}).toml();
}

}  // namespace command
