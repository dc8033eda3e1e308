#include "app/reports/run_report.hpp"

#include <set>

#include "app/reports/frozen_model_report.hpp"
#include "app/reports/terminal.hpp"
#include "app/reports/tower_report.hpp"
#include "megatrain/io/models/architecture.hpp"
#include "megatrain/models/mixture.hpp"
#include "training/data/objectives.hpp"
#include "training/model/model_tuning.hpp"
#include "training/team/team.hpp"
#include "training/workload/optimizers.hpp"

namespace command {
namespace {

std::string describe_model(const Workload& workload) {
  const ModelSource& model = *workload.model;
  const ModelShape& shape = model.shape();
  const std::string weights =
      model.pretrained() ? "pretrained" : text("random weights from seed ", workload.seed);
  return field("model", text(model.name(), ": ", abbreviated(shape.parameters), " parameters, ",
                             counted(shape.layers, "layer"), " of width ", shape.width, ", ", weights));
}

std::string describe_model_changes(const ModelSource& model) {
  const ModelShape& shape = model.shape();
  std::string lines;
  if (shape.added_rows > 0) {
    lines +=
        field("vocabulary", text("grown from ", grouped(shape.vocabulary - shape.added_rows), " to ",
                                 grouped(shape.vocabulary), " for the tokenizer's added tokens",
                                 model.pretrained() ? ", whose rows start at the mean of the others" : ""));
  }
  if (model.request().source.yarn) {
    lines += field("positions", text("stretched by YaRN from ", grouped(shape.yarn_base), " to ",
                                     grouped(shape.positions)));
  }
  return lines;
}

std::string describe_experts(const ModelSource& model, bool trains) {
  const ModelShape& shape = model.shape();
  if (shape.active == shape.parameters) return "";
  const std::string balance =
      trains ? text("; the load-balancing loss has the weight ", model.router_loss()) : "";
  return field("experts", text("a token passes ", abbreviated(shape.active), " parameters", balance));
}

std::string describe_adapters(const ModelSource& model) {
  const std::optional<megatrain::Lora>& lora = model.origin().tuning.lora;
  if (!lora) return "";
  std::set<std::string> modules;
  Index in_tower = 0;
  for (const megatrain::Param& tensor : megatrain::tensors_in(model.layouts())) {
    if (!tensor.projection || !tensor.projection->adapter) continue;
    const std::string target = lora_target_of(tensor);
    if (tensor.is_in_tower) {
      ++in_tower;
    } else {
      modules.insert(target.substr(target.rfind('.') + 1));
    }
  }
  Words adapted(modules.begin(), modules.end());
  if (in_tower > 0) adapted.push_back(counted(in_tower, "linear layer") + " of the tower");
  return field("LoRA", text("rank ", lora->rank, ", scale ", lora->scale(), ", on ", join(adapted, ", ")));
}

std::string describe_tuning(const ModelSource& model, bool trains) {
  if (!model.has_frozen_weights()) return "";
  if (!trains) return describe_adapters(model);
  const ModelShape& shape = model.shape();
  const double percentage = 100 * static_cast<double>(shape.trainable) /
                            static_cast<double>(shape.parameters + shape.tower_parameters);
  return describe_adapters(model) +
         field("trainable", text(abbreviated(shape.trainable), " parameters (", fixed(percentage, 2),
                                 "%); all others are frozen"));
}

/// Says which formats the frozen matrices are held in, unless all are plain, and what they then take.
std::string describe_frozen_format(const ModelSource& model, DType dtype) {
  const FrozenFormat chosen = model.origin().frozen.format;
  std::set<std::string> formats;
  Index bytes = 0;
  Index elements = 0;
  for (const megatrain::Param& tensor : megatrain::tensors_in(model.layouts())) {
    if (!tensor.group.frozen || !tensor.projection) continue;
    const megatrain::AnyEncoding& encoding = tensor.group.encoding;
    elements += tensor.size();
    bytes += encoding ? megatrain::encoded_shape(tensor).bytes() : tensor.size() * megatrain::size_of(dtype);
    if (encoding) formats.insert(encoding.format() + (encoding.is_lossless() ? "" : " as published"));
  }
  if (formats.empty()) return "";
  const std::string held = rounds_values(chosen)
                               ? text("rounded to ", name_of(chosen), ", which changes the model")
                               : join({formats.begin(), formats.end()}, ", ");
  const double percentage = 100 * static_cast<double>(bytes) / static_cast<double>(2 * elements);
  return field("frozen format", held) +
         field("", text("the frozen matrices take ", megatrain::format_bytes(bytes), ", ",
                        fixed(percentage, 1), "% of their size in bf16"));
}

/// Says why all attention runs tiled on this GPU, or returns "" if some of it is fused.
std::string why_attention_is_tiled(const Workload& workload, const megatrain::Machine& machine) {
  if (workload.precision.dtype == DType::fp32) return "which is slower: the fused kernels take only bf16";
  if (workload.hardware.asked().no_fused_attention) return "as --no-fused-attention asks";
  if (!machine.kernels.fused_attention) return "which is slower: " + machine.why_tiled;
  const Index head = megatrain::narrowest_head(workload.model->architecture().model());
  if (head > machine.kernels.widest_fused_head)
    return text("which is slower: on this card, cuDNN has no backward pass for heads of ", head);
  return "";
}

std::string describe_attention(const Workload& workload, const megatrain::Machine& machine) {
  const std::string why_tiled = why_attention_is_tiled(workload, machine);
  if (!why_tiled.empty()) return field("attention", "tiled, " + why_tiled);

  const Index widest_head = megatrain::widest_head(workload.model->architecture().model());
  std::string lines;
  if (machine.kernels.padded_attention) {
    const bool is_asked = workload.hardware.asked().padded_attention;
    lines = field("attention",
                  text("fused, by cuDNN, with packed samples padded in groups: ",
                       is_asked ? "--padded-attention asks for it" : "it has no ragged form for this card"));
  } else {
    lines = field("attention", "fused, by cuDNN");
    if (!megatrain::suits_ragged_kernels(workload.model->architecture().model()))
      lines += field("", "packed samples are padded in groups, as for all values wider than 128");
  }
  if (widest_head > machine.kernels.widest_fused_head) {
    lines += field("", text("the layers with heads of ", widest_head,
                            " run tiled: cuDNN has no backward pass for them"));
  }
  return lines;
}

/// Says how a GPU multiplies the experts of a mixture.
std::string describe_experts(const Workload& workload, const megatrain::Machine& machine) {
  megatrain::LanguageModel probe = workload.model->language_model();
  if (!megatrain::set_router_loss(probe, 0)) return "";
  const GroupedGemmPath asked = workload.hardware.asked().grouped_gemm;
  if (workload.precision.dtype == DType::fp32)
    return field("experts", "multiplied one by one, which is slower: the grouped kernels take only bf16");
  if (asked == GroupedGemmPath::loop)
    return field("experts", "multiplied one by one, as --grouped-gemm asks");
  if (machine.kernels.grouped_gemm == GroupedGemmPath::loop) {
    return field("experts",
                 "multiplied one by one, which is slower: the grouped kernels need a build with CUTLASS for "
                 "this card, which must be Ampere or later");
  }
  const bool is_hopper = machine.kernels.grouped_gemm == GroupedGemmPath::hopper;
  return field("experts", text("multiplied in groups, by ", is_hopper ? "Hopper's" : "Ampere's", " kernel"));
}

std::string describe_backend(const Workload& workload) {
  const Hardware& hardware = workload.hardware;
  const megatrain::Machine machine = hardware.machine();
  const bool is_real = hardware.device() != nullptr;
  const bool names_card = !hardware.asked().assumed.gpu.empty();
  std::string lines = field(
      "backend", text(is_real ? "" : "an assumed ", machine.name, ", ", dtype_name(workload.precision.dtype),
                      is_real || names_card ? ", " + counted(hardware.threads(), "thread") : ""));
  if (names_card)
    lines += field("", "a prediction from its maker's rates; --threads and --host-memory describe the host");
  if (!hardware.why_not_gpu().empty()) lines += field("", "no GPU is in use: " + hardware.why_not_gpu());
  if (assumes_default_card(hardware)) {
    lines += field("", "no card is named, so all rates are an H100's; --gpu names another");
    if (hardware.asked().backend == BackendKind::automatic)
      lines += field("", "--gpu-memory asks for a GPU's plan; --backend cpu gives this machine's");
  }
  if (!machine.is_gpu) return lines;
  if (machine.shares_memory) lines += field("", "it shares the host's memory, whose budget covers both");
  return lines + describe_attention(workload, machine) + describe_experts(workload, machine);
}

std::string describe_precision(const Workload& workload) {
  std::string lines;
  if (workload.trains) {
    const bool is_fp32 = workload.precision.dtype == DType::fp32;
    lines += field("precision", is_fp32 ? "fp32 weights and optimizer state"
                                        : traits_of(workload.optimizer.kind).precision);
  }
  if (workload.precision.matmul == MatmulType::fp8)
    lines += field("matmul", "fp8: the blocks' large products round their factors to 8 bits");
  return lines;
}

std::string describe_ranks(const Workload& workload) {
  const megatrain::Machine machine = workload.hardware.machine();
  const Index ranks = machine.gpus;
  if (ranks == 1) return "";
  const BatchSpec& batch = workload.batch;
  const Index shard = (batch.sequences + ranks - 1) / ranks;
  const bool has_fixed_rows = traits_of(workload.objective).records == RecordKind::samples;
  std::string lines = field(
      "ranks",
      text(ranks, machine.gpus_per_host < ranks ? text(", ", machine.gpus_per_host, " to a machine") : "",
           has_fixed_rows ? "; each takes " : "; each takes up to ", counted(shard, "sequence"),
           " and keeps 1/", ranks, " of the state"));
  const bool leaves_rows_idle = shard * ranks > batch.sequences && batch.sequences == batch.batch_size;
  if (leaves_rows_idle) lines += field("", text("--batch-size ", shard * ranks, " would take no longer"));
  if (team() == nullptr) {
    lines += field(
        "", text("a prediction, for links of ", fixed(machine.peer_rate() / 1e9, 0), " GB/s between them"));
  }
  return lines;
}

}  // namespace

bool assumes_default_card(const Hardware& hardware) {
  return !hardware.device() && hardware.asked().assumed.gpu.empty();
}

std::string describe_workload(const Workload& workload) {
  const ModelSource& model = *workload.model;
  return describe_model(workload) + describe_model_changes(model) + describe_experts(model, workload.trains) +
         describe_tuning(model, workload.trains) + describe_frozen_format(model, workload.precision.dtype) +
         describe_teacher(workload) + describe_backend(workload) + describe_precision(workload);
}

std::string describe_batch(const Workload& workload) {
  const ObjectiveTraits& objective = traits_of(workload.objective);
  const std::string batch =
      objective.describe_batch(workload.batch.batch_size, workload.batch.seq_len, workload.objective);
  return field("batch", batch) + describe_ranks(workload) + describe_tower(workload);
}

std::string describe_images(const megatrain::ImageSummary& images) {
  const std::string split =
      images.views > images.pictures ? ", split into " + grouped(images.views) + "," : "";
  return text(counted(images.pictures, "image"), split, " with ", counted(images.tokens, "token"),
              "; the largest has ", grouped(images.limits.tokens_per_image));
}

std::string describe_data(std::string_view label, const Data& data) {
  std::string lines;
  for (const std::string& line : data.describe()) lines += field(lines.empty() ? label : "", line);
  if (data.has_images()) lines += field("", describe_images(data.summary().images));
  return lines;
}

std::string describe_datasets(const Datasets& data) {
  std::string lines;
  if (data.training) lines += describe_data("data", *data.training);
  const std::string answers = describe_chat(data.token_notes);
  if (!answers.empty()) lines += field("answers", answers);
  if (data.held_out) lines += describe_data("eval data", *data.held_out);
  return lines;
}

std::string describe_schedule(const ScheduleSpec& schedule, const Data& training) {
  const megatrain::Schedule& rate = schedule.learning_rate;
  std::string line =
      text(counted(rate.steps, "step"), " (", fixed(training.epochs(rate.steps), 2), " epochs), lr ",
           rate.peak, ", ", name_among(schedule_choices, rate.kind), " after a warm-up of ", rate.warmup);
  if (rate.kind == ScheduleKind::wsd) line += text(", with a decay of ", rate.decay_steps);
  if (schedule.min_learning_rate > 0) line += text(", down to ", schedule.min_learning_rate);
  return field("schedule", line);
}

std::string describe_optimizer(const OptimizerOptions& optimizer) {
  const std::string clipping = optimizer.clip > 0 ? text(", clip ", optimizer.clip) : ", no clipping";
  return field("optimizer",
               text(name_of(optimizer.kind), traits_of(optimizer.kind).describe_settings(optimizer),
                    ", weight decay ", optimizer.weight_decay, clipping));
}

}  // namespace command
