#include "training/run/defaults.hpp"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <variant>

#include "training/data/objectives.hpp"
#include "training/stored/stored_run.hpp"
#include "training/support/text.hpp"
#include "training/team/team.hpp"
#include "training/workload/optimizers.hpp"

namespace command {
namespace {

constexpr Index tiny_steps = 300;

/// Gives `option` the usual value unless it has one, and returns its value.
template <class T>
T settle(std::optional<T>& option, T usual) {
  if (!option) option = usual;
  return *option;
}

/// The sequences that a step could have. A pair fills up to two.
Index most_sequences(const Options& options) {
  return *options.batch_size * (chosen_objective(options).takes_pairs ? 2 : 1);
}

/// Gives what was not typed the value that it had in the run that is resumed.
void take_stored_batch(Options& options, const StoredRun& stored) {
  if (!options.seq_len) options.seq_len = stored.integer("--seq-len");
  if (!options.batch_size) options.batch_size = stored.integer("--batch-size");
  const auto tail = stored.notes.find("--keep-tail");
  if (tail != stored.notes.end() && tail->second == "on") options.keep_tail = true;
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

bool is_tiny(const Options& options) { return options.preset == "tiny" || options.preset == "tiny-moe"; }

BatchShape usual_batch(const Options& options, const Shape& shape) {
  if (is_tiny(options)) return {128, 8};
  if (options.preset == "gpt2") return {1024, 16};
  if (!options.preset.empty()) return {2048, 32};
  // A large model needs many tokens in a step to hide its transfers and updates.
  const bool large = shape.parameters >= 1'000'000'000;
  return {std::min<Index>(large ? 2048 : 1024, shape.positions), large ? 16 : 8};
}

Index count_ranks(const Options& options) {
  return team() != nullptr ? team()->size() : options.gpus.value_or(1) * options.machines.value_or(1);
}

Index batch_size_at(Index seq_len, BatchShape usual, const Options& options) {
  const Index nearest = (usual.seq_len * usual.batch_size + seq_len / 2) / seq_len;
  return std::max(std::min(nearest, usual.batch_size), count_ranks(options));
}

Index choose_batch(Options& options, const ModelSource& model) {
  options.chooses_seq_len = !options.seq_len;
  options.chooses_batch_size = !options.batch_size;
  if (options.resumed) {
    take_stored_batch(options, *options.resumed);
  } else if (options.chooses_seq_len) {
    options.keep_tail = true;  // Only a length that was asked for may leave data unused.
  }
  const BatchShape usual = usual_batch(options, model.shape());
  const Index length = settle(options.seq_len, usual.seq_len);
  settle(options.batch_size, batch_size_at(length, usual, options));
  check_batch_shape(options, model);
  return most_sequences(options);
}

void check_batch_shape(const Options& options, const ModelSource& model) {
  const Index length = *options.seq_len;
  if (const Index tokens = length * most_sequences(options);
      tokens > std::numeric_limits<megatrain::Token>::max()) {
    throw UsageError(text("a step of ", grouped(tokens),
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
}

void choose_length(Options& options) {
  if (options.steps || options.epochs) return;
  if (is_tiny(options)) {
    options.steps = tiny_steps;
  } else {
    options.epochs = 1;
  }
}

Index count_steps(const Options& options, Index rows, bool whole_epochs) {
  const Index size = *options.batch_size;
  if (!whole_epochs && size > rows && !options.chooses_batch_size) {
    warn(text("the data has only ",
              counted(rows, chosen_objective(options).takes_pairs ? "pair" : "sequence"), ", and a batch of ",
              size, " is filled by repeating them, so each step makes ",
              fixed(static_cast<double>(size) / static_cast<double>(rows), 2),
              " passes over it; --batch-size ", rows, " fits"));
  }
  if (options.steps) return *options.steps;

  // A product such as 0.1 times 30 may come out a little too high.
  const double asked = std::ceil(options.epochs.value_or(0) * static_cast<double>(rows) * (1 - 1e-14));
  if (asked > 0x1p62) throw UsageError("--epochs asks for more steps than can be counted");
  const auto wanted = static_cast<Index>(asked);
  const auto steps_for = [&](Index some_rows) { return (some_rows + size - 1) / size; };
  if (!whole_epochs) return steps_for(wanted);
  return wanted / rows * steps_for(rows) + steps_for(wanted % rows);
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
