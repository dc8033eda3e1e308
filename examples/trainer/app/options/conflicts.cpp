#include "app/options/conflicts.hpp"

#include <cmath>
#include <string>

#include "training/data/objectives.hpp"
#include "training/workload/optimizers.hpp"
#include "training/workload/workload.hpp"

namespace command {
namespace {

void refuse_if(bool is_wrong, const std::string& message) {
  if (is_wrong) throw UsageError(message);
}

void check_export(const ModelOptions& model, const OutputOptions& output) {
  refuse_if(!model.checkpoint.empty() && !model.name.empty(),
            "give a checkpoint or --model, not both; --base names the model that has a checkpoint's frozen "
            "weights");
  refuse_if(!model.name.empty() && model.adapter.empty() && model.frozen_format == FrozenFormat::automatic,
            "--model needs an adapter to merge; add --adapter DIR, or --frozen-format bf16 to expand a "
            "quantized model");
  refuse_if((model.checkpoint.empty() && model.name.empty()) || output.folder.empty(),
            "name what to read and where to write: megatrain export RUN --out DIR");
}

void check_resume(const CheckpointOptions& checkpoints, const OutputOptions& output, Verb verb) {
  refuse_if(checkpoints.resume && output.folder.empty() && verb == Verb::train,
            "--resume needs the run's folder; add --out DIR");
  refuse_if(checkpoints.allow_changes && !checkpoints.resume, "--allow-changes needs --resume");
}

void check_model(const ModelOptions& model) {
  refuse_if(model.name.empty() && model.preset.empty(),
            "name a model with --model DIR, or a shape with --preset NAME");
  refuse_if(!model.name.empty() && !model.preset.empty(), "give --model or --preset, not both");
  refuse_if(model.layers && !model.name.empty() && !model.from_scratch,
            "--layers cannot change pretrained weights; add --from-scratch, or leave it out");
}

void check_tuning(const Options& options) {
  const TuningOptions& tuning = options.tuning;
  const bool names_adapter = !options.model.adapter.empty();
  const bool shapes_adapters = tuning.lora_alpha || !tuning.lora_targets.empty();
  const bool has_adapters = tuning.lora || names_adapter;
  refuse_if(names_adapter && (tuning.lora || shapes_adapters),
            "--adapter brings its own rank, scale and targets, so leave out --lora, --lora-alpha and "
            "--lora-targets");
  refuse_if(shapes_adapters && !tuning.lora,
            "--lora-alpha and --lora-targets need adapters; add --lora RANK");
  refuse_if(options.exports.no_merge && !has_adapters, "--no-merge needs adapters; add --lora RANK");
  refuse_if(options.assumed_prompts.image_tokens && !options.data.names.empty(),
            "--image-tokens takes the place of --data; give one or the other");
}

void check_length(const ScheduleOptions& schedule) {
  refuse_if(schedule.warmup > 1 && schedule.warmup != std::floor(*schedule.warmup),
            "--warmup is a whole number of steps, or below 1 a share of the run");
  refuse_if(schedule.steps && schedule.epochs, "give --steps or --epochs, not both");
}

void check_data(const Options& options, Verb verb) {
  const DataOptions& data = options.data;
  const bool lacks_data = data.names.empty() && verb != Verb::plan;
  refuse_if(lacks_data && options.schedule.steps != 0, "name the data with --data FILE");
  refuse_if(data.eval_split && (!data.eval_names.empty() || lacks_data),
            "--eval-split takes its samples from --data, in place of --eval-data");
  const bool evaluates = data.eval_split || !data.eval_names.empty();
  refuse_if(data.eval_every && !evaluates && data.sample_prompts.empty(),
            "--eval-every needs data to evaluate; add --eval-data FILE or --eval-split 0.05");
  refuse_if(options.exports.keep_best && !evaluates,
            "--keep-best needs data to evaluate; add --eval-data FILE or --eval-split 0.05");
  refuse_if(
      !data.weights.empty() && data.weights.size() != data.names.size(),
      "--data-weights needs one number for each of --data; put a glob in quotes, so that it counts as one");
}

void check_decay(const ScheduleOptions& schedule) {
  refuse_if(schedule.decay_steps && schedule.kind != ScheduleKind::wsd,
            "--decay-steps needs --lr-schedule wsd");
  refuse_if(schedule.min_lr > 0 && schedule.kind == ScheduleKind::constant,
            "--min-lr needs an --lr-schedule that decays");
}

void check_objective_options(const ObjectiveOptions& objective, Verb verb) {
  // In an evaluation, the data decides the objective.
  const bool may_take_pairs = objective.kind == ObjectiveKind::dpo || verb == Verb::eval;
  refuse_if(objective.dpo_beta != ObjectiveOptions().dpo_beta && !may_take_pairs,
            "--dpo-beta needs --objective dpo");
  refuse_if(objective.kto != KtoOptions() && objective.kind != ObjectiveKind::kto,
            "--kto-beta, --desirable-weight and --undesirable-weight need --objective kto");
  check_distill_options(objective.distill, verb == Verb::eval ? std::nullopt : std::optional(objective.kind));
}

void check_grpo(const Options& options, Verb verb) {
  const GrpoOptions& grpo = options.objective.grpo;
  if (options.objective.kind != ObjectiveKind::grpo) {
    refuse_if(
        grpo != GrpoOptions(),
        "--reward, --reward-weights, --generations, --updates-per-batch, --clip-ratio and --kl-beta need "
        "--objective grpo");
    return;
  }
  refuse_if(grpo.rewards.empty() && verb != Verb::plan,
            "--objective grpo needs a function that scores the answers; add --reward FILE.py:NAME");
  refuse_if(!grpo.reward_weights.empty() && grpo.reward_weights.size() != grpo.rewards.size(),
            "--reward-weights needs one number for each of --reward");
  refuse_if(
      options.sampling.temperature == 0 || options.sampling.top_k == 1,
      "--objective grpo learns from the differences between a prompt's answers, and greedy ones have none; "
      "give a --temperature above 0, and no --top-k 1");
}

void check_sampling(const Options& options) {
  const bool generates =
      traits_of(options.objective).records == RecordKind::prompts || !options.data.sample_prompts.empty();
  refuse_if(
      options.sampling != SamplingOptions() && !generates,
      "this run generates no text, so leave out --max-new-tokens, --temperature and the other options for "
      "sampling");
}

void check_prompts(const Options& options, Verb verb) {
  const PromptOptions& prompt = options.prompt;
  const bool has_files = !options.data.names.empty();
  refuse_if(has_files && !prompt.text.empty(), "give --prompt or --data, not both");
  refuse_if(!prompt.images.empty() && prompt.text.empty(),
            "--image needs a question in --prompt; a record of --data lists its own under `images`");
  refuse_if(has_files && !prompt.system.empty(),
            "--system is for --prompt or a chat; give each record of --data a field `system`");
  refuse_if(has_files && prompt.raw,
            "--raw is for --prompt or a chat; the text `prompt` of a record is continued as it is anyway");
  const PreparationOptions& preparation = options.data.preparation;
  const bool shapes_chat = !prompt.system.empty() || preparation.as_chat ||
                           !preparation.chat_template.empty() || !preparation.template_kwargs.empty();
  refuse_if(
      prompt.raw && shapes_chat,
      "--raw uses no chat template, so leave out --system, --as-chat, --chat-template and --template-kwargs");
  const bool has_prompts = has_files || !prompt.text.empty();
  const AssumedPromptOptions& assumed = options.assumed_prompts;
  refuse_if(has_prompts && (assumed.count || assumed.tokens || assumed.image_tokens),
            "--prompts, --prompt-tokens and --image-tokens take the place of --prompt and --data; give one "
            "or the other");
  if (has_prompts || verb == Verb::plan) return;

  const bool writes_lines =
      !options.generated.file.empty() || !options.generated.summary.empty() || options.output.json;
  refuse_if(writes_lines || prompt.samples > 1 || options.machine.gpus > 1,
            "a chat takes none of --out, --json, --summary, --samples and --gpus; add --prompt TEXT or "
            "--data FILE");
}

void check_generated_file(const GeneratedFileOptions& generated, bool overwrites) {
  refuse_if((generated.resume || overwrites) && generated.file.empty(),
            "--resume and --overwrite need the file of the completions; add --out FILE");
  refuse_if(generated.allow_changes && !generated.resume, "--allow-changes needs --resume");
}

void check_machine(const Options& options, Verb verb) {
  const MachineOptions& machine = options.machine;
  refuse_if(!machine.disk_space.empty() && machine.disk.empty() && verb != Verb::plan,
            "--disk-space needs a folder; add --disk DIR");
  refuse_if(options.planner.disk_tiles > 0 && machine.disk.empty() && machine.disk_space.empty(),
            "--disk-tiles needs a folder; add --disk DIR");
  refuse_if(options.precision.matmul == MatmulType::fp8 && options.precision.dtype == DType::fp32,
            "--matmul fp8 rounds bf16 factors, so it needs --dtype bf16");
  refuse_if(machine.padded_attention && machine.no_fused_attention,
            "give --padded-attention or --no-fused-attention, not both");
  refuse_if(!machine.assumed.gpu.empty() && machine.backend == BackendKind::cpu,
            "--gpu plans for a GPU, so leave out --backend cpu");
}

void check_optimizer(const OptimizerOptions& optimizer, const PlannerOptions& planner) {
  const std::string objection = traits_of(optimizer.kind).objection(optimizer, plan_choices(planner));
  refuse_if(!objection.empty(), objection);
}

}  // namespace

void refuse_conflicts(const Command& command) {
  const Options& options = command.options;
  if (command.verb == Verb::export_model) {
    check_export(options.model, options.output);
    return;
  }
  if (options.only_generates) {
    check_model(options.model);
    check_prompts(options, command.verb);
    check_generated_file(options.generated, options.output.overwrite);
    refuse_if(options.precision.matmul == MatmulType::fp8,
              "--matmul fp8 is for training; to hold the weights in 8 bits, give --frozen-format fp8");
    check_machine(options, command.verb);
    return;
  }
  check_resume(options.checkpoints, options.output, command.verb);
  check_model(options.model);
  check_tuning(options);
  check_length(options.schedule);
  check_data(options, command.verb);
  check_decay(options.schedule);
  check_objective_options(options.objective, command.verb);
  refuse_if(options.objective.kind == ObjectiveKind::kto && options.batch.batch_size == 1,
            "--objective kto compares each prompt with another's answer, so --batch-size must be 2 or more");
  check_grpo(options, command.verb);
  check_sampling(options);
  check_machine(options, command.verb);
  check_optimizer(options.optimizer, options.planner);
}

}  // namespace command
