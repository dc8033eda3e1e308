#include "cli/reports/reports.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <iomanip>
#include <map>
#include <set>
#include <vector>

#include "megatrain/io/models/architecture.hpp"
#include "training/data/objectives.hpp"
#include "training/support/text.hpp"
#include "training/team/team.hpp"
#include "training/workload/optimizers.hpp"

namespace command {
namespace {

/// Whether `plan` predicts for a GPU although there is none, and none was named.
bool assumes_default_card(const Job& job) { return !job.device && job.options.gpu.empty(); }

std::string describe_attention(const Job& job) {
  const megatrain::Machine machine = job.machine();
  if (job.options.dtype == "fp32") return "tiled, which is slower: the fused kernels take only bf16";
  if (job.options.no_fused_attention) return "tiled, as --no-fused-attention asks";
  if (!machine.kernels.fused_attention) return "tiled, which is slower: " + machine.why_tiled;
  if (const Index head = megatrain::narrowest_head(job.model.architecture().model());
      head > machine.kernels.widest_fused_head)
    return text("tiled, which is slower: on this card, cuDNN has no backward pass for heads of ", head);
  if (!machine.kernels.padded_attention) return "fused, by cuDNN";
  return text("fused, by cuDNN, with packed samples padded in groups: ",
              job.options.padded_attention ? "--padded-attention asks for it"
                                           : "it has no ragged form for this card");
}

std::string describe_backend(const Job& job) {
  const megatrain::Machine machine = job.machine();
  const bool named = !job.options.gpu.empty();
  std::string lines =
      field("backend", text(job.device ? "" : "an assumed ", machine.name, ", ", job.options.dtype,
                            job.device || named ? ", " + counted(job.threads(), "thread") : ""));
  if (named)
    lines += field("", "a prediction from its maker's rates; --threads and --host-memory describe the host");
  if (!job.why_not_gpu.empty()) lines += field("", "no GPU is in use: " + job.why_not_gpu);
  if (assumes_default_card(job))
    lines += field("", "no card is named, so all rates are an H100's; --gpu names another");
  if (assumes_default_card(job) && job.options.backend == "auto")
    lines += field("", "--gpu-memory asks for a GPU's plan; --backend cpu gives this machine's");
  if (!machine.is_gpu) return lines;
  if (machine.shares_memory) lines += field("", "it shares the host's memory, whose budget covers both");
  lines += field("attention", describe_attention(job));
  const Index head = megatrain::widest_head(job.model.architecture().model());
  const Index widest_fused = machine.kernels.widest_fused_head;
  if (!machine.kernels.fused_attention || job.options.dtype == "fp32" ||
      megatrain::narrowest_head(job.model.architecture().model()) > widest_fused)
    return lines;
  if (head > megatrain::AttentionShape::widest_ragged_head && !machine.kernels.padded_attention)
    lines += field("", "packed samples are padded in groups, as for all heads wider than 128");
  if (head > widest_fused)
    lines +=
        field("", text("the layers with heads of ", head, " run tiled: cuDNN has no backward pass for them"));
  return lines;
}

std::string describe_ranks(const Job& job) {
  const megatrain::Machine m = job.machine();
  if (m.gpus == 1) return "";
  const Index share = (job.sequences() + m.gpus - 1) / m.gpus;
  std::string lines = field(
      "ranks", text(m.gpus, m.gpus_per_host < m.gpus ? text(", ", m.gpus_per_host, " to a machine") : "",
                    chosen_objective(job.options).takes_pairs ? "; each takes up to " : "; each takes ",
                    counted(share, "sequence"), " and keeps 1/", m.gpus, " of the state"));
  if (share * m.gpus > job.sequences() && job.sequences() == job.batch_size())
    lines += field("", text("--batch-size ", share * m.gpus, " would take no longer"));
  if (team() == nullptr)
    lines +=
        field("", text("a prediction, for links of ", fixed(m.peer_rate() / 1e9, 0), " GB/s between them"));
  return lines;
}

std::string describe_rates(const Job& job) {
  const megatrain::Machine m = job.measured_machine();
  if (!m.measured) return "";
  const double flops = job.options.dtype == "fp32" ? m.fp32_flops : m.bf16_flops;
  return field("measured",
               text("products ", fixed(flops / 1e12, 0), " TFLOP/s, link ", fixed(m.link_bandwidth / 1e9, 0),
                    " GB/s each way",
                    team() != nullptr ? text(", other GPUs ", fixed(m.peer_rate() / 1e9, 0), " GB/s") : ""));
}

/// "embedding, 1-4, 7, head", for ascending tiles.
std::string list_tiles(const std::vector<std::size_t>& tiles, std::size_t head) {
  std::string list;
  for (std::size_t i = 0; i < tiles.size(); ++i) {
    const std::size_t first = tiles[i];
    if (!list.empty()) list += ", ";
    if (first == 0 || first == head) {
      list += first == 0 ? "embedding" : "head";
      continue;
    }
    while (i + 1 < tiles.size() && tiles[i + 1] == tiles[i] + 1 && tiles[i + 1] != head) ++i;
    list += tiles[i] == first ? text(first) : text(first, '-', tiles[i]);
  }
  return list;
}

std::string describe_experts(const Job& job) {
  const Shape& shape = job.model.shape();
  if (shape.active == shape.parameters) return "";
  return field(
      "experts",
      text("a token passes ", abbreviated(shape.active), " parameters",
           job.trains() ? text("; the load-balancing loss has the weight ", job.model.router_loss()) : ""));
}

std::string describe_tuning(const Job& job) {
  if (!job.model.has_frozen_weights()) return "";
  const Shape& shape = job.model.shape();
  std::string lines;
  if (const auto& lora = job.model.origin().tuning.lora) {
    std::set<std::string> targets;
    for (const megatrain::Param& tensor : megatrain::tensors_of(job.model.layouts())) {
      const std::string module = tensor.fused.empty() ? megatrain::module_of(tensor.name) : tensor.fused;
      if (tensor.projection && tensor.projection->adapter)
        targets.insert(module.substr(module.rfind('.') + 1));
    }
    lines = field("LoRA", text("rank ", lora->rank, ", scale ", lora->scale(), ", on ",
                               join({targets.begin(), targets.end()}, ", ")));
  }
  if (!job.trains()) return lines;
  const double share = 100 * static_cast<double>(shape.trainable) / static_cast<double>(shape.parameters);
  return lines + field("trainable", text(abbreviated(shape.trainable), " parameters (", fixed(share, 2),
                                         "%); all others are frozen"));
}

/// A line for each way in which weights lie and each way in which activations are saved, with its tiles.
std::string describe_placement(const Job& job, const std::vector<megatrain::TilePlan>& tiles) {
  using megatrain::Tier;
  const std::string device = device_word(job);
  const auto place = [&](bool on_host) { return "on the " + (on_host ? "host" : device); };
  const std::size_t head = tiles.size() - 1;
  using Groups = std::map<std::string, std::vector<std::size_t>>;
  Groups weights;
  Groups adapters;
  Groups saved;
  std::size_t lowest_trained = head;
  for (std::size_t i = 0; i <= head; ++i) {
    const megatrain::TilePlan& tile = tiles[i];
    std::string way = tile.tier == Tier::disk ? "on disk" : place(tile.tier == Tier::host);
    const auto& groups = job.model.layouts()[i].groups();
    const bool trained = std::ranges::any_of(
        groups, [](const auto& group) { return !group.kind.frozen && !group.kind.small; });
    if (!std::ranges::all_of(groups, [](const auto& group) { return group.kind.frozen; }))
      lowest_trained = std::min(lowest_trained, i);
    if (std::ranges::any_of(groups, [](const auto& group) { return group.kind.small; }))
      adapters[place(tile.small_tier == Tier::host)].push_back(i);
    if (job.trains() && !trained) way += ", frozen";
    if (job.trains() && trained && tile.tier != Tier::device) {
      way += tile.update == megatrain::UpdateSite::shared
                 ? ", updated by host and " + device
                 : ", updated " + place(tile.update == megatrain::UpdateSite::host);
    }
    if (tile.tier != Tier::device && tile.resident_segments > 0) {
      way += text(", but ", tile.resident_segments, " of ", job.model.layouts()[i].segments(), " segments ",
                  place(false));
    }
    weights[way].push_back(i);
    if (job.trains() && i > 0 && i >= lowest_trained && i < head) {
      saved[text(place(tile.activations == Tier::host), ", save level ", tile.save_level)].push_back(i);
    }
  }
  const auto describe = [&](std::string_view label, const Groups& groups) {
    std::string lines;
    for (const auto& [way, members] : groups) {
      lines += field(lines.empty() ? label : "", way + ": " + list_tiles(members, head));
    }
    return lines;
  };
  return describe("weights", weights) + describe("adapters", adapters) + describe("activations", saved);
}

std::string describe_memory(const std::string& label, Index bytes, Index budget,
                            std::vector<megatrain::Allocation> items) {
  std::string lines = field(label, format_bytes(bytes) + " of " + format_bytes(budget));
  std::ranges::sort(items, std::greater{}, &megatrain::Allocation::bytes);
  for (const auto& item : items)
    lines += field("", text(std::setw(10), format_bytes(item.bytes), "  ", item.name));
  return lines;
}

std::string describe_model_changes(const Job& job) {
  const Shape& shape = job.model.shape();
  std::string lines;
  if (shape.added_rows > 0) {
    lines += field("vocabulary",
                   text("grown from ", grouped(shape.vocabulary - shape.added_rows), " to ",
                        grouped(shape.vocabulary), " for the tokenizer's added tokens",
                        job.model.pretrained() ? ", whose rows start at the mean of the others" : ""));
  }
  if (job.options.yarn)
    lines += field("positions", text("stretched by YaRN from ", grouped(shape.yarn_base), " to ",
                                     grouped(shape.positions)));
  return lines;
}

std::string describe_precision(const Options& o) {
  return o.dtype == "fp32" ? "fp32 weights and optimizer state" : chosen_optimizer(o).precision;
}

}  // namespace

std::string device_word(const Job& job) { return job.machine().is_gpu ? "GPU" : "device"; }

std::string describe_job(const Job& job) {
  const Shape& shape = job.model.shape();
  const std::string weights =
      job.model.pretrained() ? "pretrained" : text("random weights from seed ", job.options.seed.value_or(0));
  return field("model", text(job.model.name(), ": ", abbreviated(shape.parameters), " parameters, ",
                             counted(shape.layers, "layer"), " of width ", shape.width, ", ", weights)) +
         describe_model_changes(job) + describe_experts(job) + describe_tuning(job) + describe_backend(job) +
         (job.trains() ? field("precision", describe_precision(job.options)) : "") +
         (job.options.matmul == "fp8"
              ? field("matmul", "fp8: the blocks' large products round their factors to 8 bits")
              : "");
}

std::string describe_batch(const Job& job) {
  return field("batch",
               chosen_objective(job.options).describe_batch(job.batch_size(), job.seq_len(), job.options)) +
         describe_ranks(job);
}

std::string describe_training(const Job& job, const megatrain::Schedule& schedule, const Data& data) {
  const Options& o = job.options;
  const double epochs = data.epochs(schedule.steps);
  return field("schedule", text(counted(schedule.steps, "step"), " (", fixed(epochs, 2), " epochs), lr ",
                                schedule.peak, ", ", o.lr_schedule, " after a warm-up of ", schedule.warmup,
                                o.decay_steps ? text(", with a decay of ", *o.decay_steps) : "",
                                o.min_lr > 0 ? text(", down to ", o.min_lr) : "")) +
         field("optimizer", text(o.optimizer, chosen_optimizer(o).settings(o), ", weight decay ",
                                 o.weight_decay, o.clip > 0 ? text(", clip ", o.clip) : ", no clipping"));
}

std::string describe_plan(const Job& job, const megatrain::Forecast& forecast, bool itemized) {
  const megatrain::Plan& plan = forecast.plan;
  std::string lines = describe_rates(job);
  if (!plan.tiles.empty()) {
    lines += field(
        "plan", text("micro-batch ", plan.micro_batch, ", ", counted(plan.waves, "wave"),
                     plan.holds ? ", holding all weights and gradient sums on the " + device_word(job) : "",
                     ", ring depth ", plan.ring_depth));
    lines += describe_placement(job, plan.tiles);
  }
  const std::vector<megatrain::Allocation> none;
  lines += describe_memory(device_word(job) + " memory", forecast.gpu_bytes, forecast.gpu_budget,
                           itemized ? forecast.gpu_allocations : none);
  lines += describe_memory("host memory", forecast.host_bytes, forecast.host_budget,
                           itemized ? forecast.host_allocations : none);
  if (forecast.disk_bytes > 0 || forecast.disk_budget > 0) {
    lines += describe_memory("disk space", forecast.disk_bytes, forecast.disk_budget,
                             itemized ? forecast.disk_allocations : none);
  }
  if (!forecast.fits || !job.trains()) return lines;
  const double speed = static_cast<double>(job.sequences() * job.seq_len()) / forecast.step_seconds;
  lines += field("predicted", text(duration(forecast.step_seconds), " a step, ", grouped(std::llround(speed)),
                                   " tokens/s"));
  if (assumes_default_card(job))
    lines += field("", "that assumes an H100's speed, whatever --gpu-memory is; name your card with --gpu");
  return lines;
}

}  // namespace command
