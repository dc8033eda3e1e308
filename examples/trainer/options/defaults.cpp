#include "options/defaults.hpp"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <variant>

#include "options/objectives.hpp"
#include "options/optimizers.hpp"
#include "reports/text.hpp"

namespace command {
namespace {

constexpr Index tiny_steps = 300;

bool is_tiny(const Options& options) { return options.preset == "tiny" || options.preset == "tiny-moe"; }

/// Gives `option` the usual value unless it has one, and returns its value.
template <class T>
T settle(std::optional<T>& option, T usual) {
  if (!option) option = usual;
  return *option;
}

/// Sequence length and batch size.
std::pair<Index, Index> usual_batch(const Options& options, const Shape& shape) {
  if (is_tiny(options)) return {128, 8};
  if (options.preset == "gpt2") return {1024, 16};
  if (!options.preset.empty()) return {2048, 32};
  // A large model needs many tokens in a step to hide its transfers and updates.
  const bool large = shape.parameters >= 1'000'000'000;
  return {std::min<Index>(large ? 2048 : 1024, shape.positions), large ? 16 : 8};
}

/// 5% of the run. A short run gets 10 steps, or a quarter of its own if that is less.
Index usual_warmup(Index steps) {
  return std::clamp<Index>(steps / 20, std::min<Index>(10, steps / 4), 2000);
}

/// Adam moves every weight by about the rate, so a layer's output moves in proportion to its width.
double usual_rate(const Options& options, const ModelSource& model, Index warmup) {
  const auto width = static_cast<double>(model.shape().width);
  double rate = std::min(0.05 / width, 1e-4);
  if (model.has_adapters()) {
    rate = 2e-4;  // A step of an adapter moves the model far less than one of its weights would.
  } else if (!model.pretrained()) {
    // In the first steps all those moves agree, and a wide model overshoots unless the rate rises slowly:
    // over one step for each 128 of its width. A shorter warm-up keeps that slope and ends lower.
    const double reached = std::min(1.0, static_cast<double>(std::max<Index>(warmup, 1)) * 128 / width);
    rate = std::min(0.45 / width, 4e-3) * reached;
  }
  rate /= chosen_objective(options).gentleness;
  return std::stod(text(std::setprecision(2), chosen_optimizer(options).usual_rate(rate)));
}

}  // namespace

Index choose_batch(Options& options, const ModelSource& model) {
  const auto [usual_length, usual_size] = usual_batch(options, model.shape());
  const Index length = settle(options.seq_len, usual_length);
  const Index size = settle(options.batch_size, usual_size) * (chosen_objective(options).takes_pairs ? 2 : 1);
  if (length * size > std::numeric_limits<megatrain::Token>::max()) {
    throw UsageError(text("a step of ", grouped(length * size),
                          " tokens is more than 2^31 - 1; lower --batch-size or --seq-len"));
  }
  if (const Index positions = model.shape().positions; length > positions) {
    const std::string excess =
        text("--seq-len ", length, " is more than the ", positions, " positions of ", model.name());
    if (model.shape().learns_positions) throw UsageError(excess + "; lower it");
    const Index base = model.shape().yarn_base;
    const std::string remedy =
        base > 0 ? text("; --yarn ", (length + base - 1) / base, " stretches them") : "";
    if (model.pretrained()) warn(excess + ", so the loss may start high" + remedy);
  }
  return size;
}

void choose_length(Options& options) {
  if (options.steps || options.epochs) return;
  if (is_tiny(options)) {
    options.steps = tiny_steps;
  } else {
    options.epochs = 1;
  }
}

Index count_steps(const Options& options, Index rows) {
  // A product such as 0.1 times 30 may come out a little too high.
  const double asked = std::ceil(options.epochs.value_or(0) * static_cast<double>(rows) * (1 - 1e-14));
  if (asked > 0x1p62) throw UsageError("--epochs asks for more steps than can be counted");
  const auto wanted = static_cast<Index>(asked);
  const Index size = *options.batch_size;
  // The last batch is filled up from the next pass. A tenth more than was asked for goes without a word.
  const auto fits = [&](Index batch) {
    return batch <= rows && (batch - wanted % batch) % batch <= wanted / 10;
  };
  const Index steps = options.steps ? *options.steps : (wanted + size - 1) / size;
  if (fits(size) || (options.epochs && steps * size <= rows)) return steps;
  Index fitting = std::min(size, rows);
  while (!fits(fitting)) --fitting;
  const double passes = static_cast<double>((options.epochs ? steps : 1) * size) / static_cast<double>(rows);
  warn(text("the data has only ", counted(rows, chosen_objective(options).takes_pairs ? "pair" : "sequence"),
            ", and a batch of ", size, " is filled by repeating them, so ",
            options.epochs ? text("a run of ", *options.epochs, options.epochs == 1 ? " epoch" : " epochs")
                           : "each step",
            " makes ", fixed(passes, 2), " passes over it; --batch-size ", fitting, " fits"));
  return steps;
}

megatrain::Schedule choose_schedule(Options& options, const ModelSource& model, Index steps) {
  using megatrain::ScheduleKind;
  const double given = options.warmup.value_or(static_cast<double>(usual_warmup(steps)));
  // A share is rounded up, as transformers does. A product such as 0.1 times 30 may come out a little too
  // high.
  const auto warmup =
      static_cast<Index>(given < 1 ? std::ceil(given * static_cast<double>(steps) * (1 - 1e-14)) : given);
  options.warmup = static_cast<double>(warmup);
  const double peak = settle(options.lr, usual_rate(options, model, warmup));
  if (steps > 0 && warmup > steps) {
    warn(text("--warmup ", warmup, " is longer than the run's ", counted(steps, "step"),
              ", so the rate stays below --lr"));
  }
  ScheduleKind kind = ScheduleKind::cosine;
  if (options.lr_schedule == "constant") kind = ScheduleKind::constant;
  if (options.lr_schedule == "linear") kind = ScheduleKind::linear;
  if (options.lr_schedule == "wsd") kind = ScheduleKind::wsd;
  if (options.min_lr > peak)
    throw UsageError(text("--min-lr ", options.min_lr, " is above --lr ", peak, "; lower it"));
  return {.peak = peak,
          .kind = kind,
          .warmup = warmup,
          .steps = steps,
          .final_fraction = peak > 0 ? options.min_lr / peak : 0,
          .decay_steps = kind == ScheduleKind::wsd ? settle(options.decay_steps, (steps + 9) / 10) : 0};
}

}  // namespace command
