#include "app/options/command.hpp"

#include "megatrain/engine/planning/cards.hpp"
#include "training/options/declarations.hpp"

namespace command {
namespace {

/// Declares the options of the verbs that read trained weights, in which an adapter is only applied.
void declare_trained_weights(OptionSet& set, ModelOptions& model) {
  set.path("adapter", model.adapter, "DIR", "A PEFT adapter to apply to --model");
  declare_allow_other_base(set, model);
  declare_model_name(set, "base", model.base,
                     "The model that has a checkpoint's frozen weights, if it has moved");
}

void declare_assumed_machine(OptionSet& set, AssumedMachineOptions& assumed) {
  Words cards;
  for (const megatrain::Card& card : megatrain::cards) cards.emplace_back(card.key);
  set.one_of("gpu", assumed.gpu, cards, "Predict for this card, in place of the machine's own");
  set.integer("machines", assumed.machines, 1, "Predict for so many machines, each with --gpus", 4096);
  set.choice("interconnect", assumed.interconnect, interconnect_choices, "Between a machine's GPUs");
  set.real("network", assumed.network, above_zero, "Between machines, in Gbit/s");
}

/// `plan` takes all that `train` does, so that the same line serves both.
OptionSet declare_plan_options(Options& options) {
  OptionSet set;
  declare_training_sections(set, options);
  set.section("The plan");
  set.integer("image-tokens", options.assumed_prompts.image_tokens, 1,
              "In place of --data: each sequence has one image of so many tokens");
  set.flag("json", options.output.json, "Print the plan as JSON");
  declare_machine_section(set, options);
  declare_assumed_machine(set, options.machine.assumed);
  declare_resources(set, options);
  declare_planner_section(set, options.planner);
  return set;
}

OptionSet declare_eval_options(Options& options) {
  OptionSet set;
  declare_model_section(set, options.model, "A Hugging Face folder, a run, a checkpoint");
  declare_trained_weights(set, options.model);
  declare_data_section(set, options);
  set.real("dpo-beta", options.objective.dpo_beta, above_zero,
           "Scales the reward margin of pairs under --adapter");
  declare_teacher(set, options.objective.distill);
  declare_preparation_section(set, options.data.preparation);
  declare_machine_section(set, options);
  declare_resources(set, options);
  declare_planner_section(set, options.planner);
  return set;
}

void declare_prompts_section(OptionSet& set, Options& options) {
  PromptOptions& prompt = options.prompt;
  set.section("Prompts; without any, a chat in the terminal");
  set.word("prompt", prompt.text, "TEXT",
           "A question for a model with a chat template, or else a text to go on with");
  set.paths("data", options.data.names,
            "Records with a prompt, messages or input_ids, in JSONL, JSON, CSV or Parquet; or a text with "
            "one a line");
  set.paths("image", prompt.images, "Images that --prompt asks about");
  set.word("system", prompt.system, "TEXT", "The system message, for --prompt or a chat");
  set.flag("raw", prompt.raw, "Go on with the text of --prompt, although the model has a chat template");
}

void declare_generated_file_section(OptionSet& set, Options& options, Verb verb) {
  GeneratedFileOptions& generated = options.generated;
  set.section("Output");
  set.path("out", generated.file, "FILE", "Where the lines of JSON are written (default: standard output)");
  set.flag("overwrite", options.output.overwrite, "Replace what --out has");
  set.flag("resume", generated.resume, "Go on with the lines that --out has, or start afresh if it has none");
  set.flag("allow-changes", generated.allow_changes, "Resume although the model or the sampling has changed");
  if (verb != Verb::plan)
    set.flag("json", options.output.json, "Print the answer to --prompt as a line of JSON, in place of text");
  set.path("summary", generated.summary, "FILE", "Write the times, the memory and the plan, as JSON");
}

void declare_generation_plan_section(OptionSet& set, Options& options) {
  AssumedPromptOptions& assumed = options.assumed_prompts;
  set.section("The plan");
  set.integer("prompts", assumed.count, 1, "In place of --data: the number of prompts (default: 1)");
  set.integer("prompt-tokens", assumed.tokens, 1, "The length of each of those (default: 256)");
  set.integer("image-tokens", assumed.image_tokens, 1, "Each of those also has one image of so many tokens");
  set.flag("json", options.output.json, "Print the plan as JSON");
  declare_assumed_machine(set, options.machine.assumed);
}

/// `plan generate` takes all that `generate` does, so that the same line serves both.
OptionSet declare_generate_options(Options& options, Verb verb) {
  OptionSet set;
  declare_model_section(set, options.model, "A Hugging Face folder, a run, a checkpoint");
  declare_trained_weights(set, options.model);
  declare_prompts_section(set, options);
  declare_sampling_section(set, options.sampling);
  set.integer("samples", options.prompt.samples, 1, "Completions of each prompt");
  set.flag("ignore-eos", options.prompt.ignore_eos, "Let no token end a completion");
  declare_generated_file_section(set, options, verb);
  if (verb == Verb::plan) declare_generation_plan_section(set, options);
  declare_preparation_section(set, options.data.preparation);
  declare_machine_section(set, options);
  declare_resources(set, options);
  declare_decoder_section(set, options.decoder);
  set.integer("disk-tiles", options.planner.disk_tiles, 0,
              "How many tiles (embedding, layers, head) lie in --disk");
  return set;
}

OptionSet declare_export_options(Options& options) {
  constexpr Choices<ExportType, 2> types{{{"bf16", ExportType::bf16}, {"fp32", ExportType::fp32}}};
  ModelOptions& model = options.model;
  OptionSet set;
  set.path("checkpoint", model.checkpoint, "DIR", "A checkpoint, or a run whose newest weights are meant")
      .also("checkpoint");
  declare_model_name(set, "model", model.name, "In place of a checkpoint: a model to merge --adapter into");
  declare_trained_weights(set, model);
  set.flag("no-merge", options.exports.no_merge,
           "Write the adapter, in PEFT's format, instead of the merged model");
  declare_model_changes(set, model);
  set.path("out", options.output.folder, "DIR", "The Hugging Face folder to write");
  set.flag("overwrite", options.output.overwrite, "Replace a model in --out");
  set.choice("export", options.exports.type, types, "Type of the weights (default: the run's --dtype)")
      .also("--dtype");
  set.integer("threads", options.machine.threads, 1, "Host threads (default: all cores)", most_threads);
  return set;
}

}  // namespace

ModelUse model_use(Verb verb) {
  if (verb == Verb::eval || verb == Verb::generate) return ModelUse::inference;
  if (verb == Verb::plan) return ModelUse::planning;
  if (verb == Verb::export_model) return ModelUse::exporting;
  return ModelUse::training;
}

OptionSet declare_options(Command& command) {
  if (command.verb == Verb::eval) return declare_eval_options(command.options);
  if (command.options.only_generates) return declare_generate_options(command.options, command.verb);
  if (command.verb == Verb::plan) return declare_plan_options(command.options);
  if (command.verb == Verb::export_model) return declare_export_options(command.options);
  return declare_run_options(command.options);
}

}  // namespace command
