// A model and a batch as the planner sees them: groups, sizes and costs.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "megatrain/engine/step/plan.hpp"
#include "megatrain/engine/step/profiler.hpp"
#include "megatrain/engine/streaming/pass_buffers.hpp"

namespace megatrain::detail {

struct Workload {
  std::vector<Layout> layouts;
  Groups groups;
  bool tied = false;
  TrainerOptions options;       // Its batch size is one rank's.
  Index global_batch_size = 0;  // That of all ranks.
  double flops_per_token = 0;
  std::function<Profile(Index micro_batch, Index wave_size)> profiler{};
  std::vector<Index> auxiliary_starts{
      0, 0};  // Of each tile's auxiliary sums but the head's, and then their end.

  bool needs_one_wave = false;  // Whatever the choices.
  bool has_stages = false;      // Some layer does, so a profile holds for one size of wave.

  void set_batch_size(Index whole) {
    global_batch_size = whole;
    options.batch_size = ceil_div(whole, groups.ranks());
  }

  [[nodiscard]] Index tiles() const { return count(layouts); }
  [[nodiscard]] Index vocabulary() const { return layouts[0].params()[0].shape[0]; }
  [[nodiscard]] Index width() const { return layouts[0].params()[0].shape[1]; }
  [[nodiscard]] Index tokens() const { return options.batch_size * options.seq_len; }
  [[nodiscard]] Index global_tokens() const { return global_batch_size * options.seq_len; }
  [[nodiscard]] bool uses_fp8() const {
    return std::ranges::any_of(layouts, [](const Layout& layout) {
      return std::ranges::any_of(layout.params(),
                                 [](const Param& p) { return p.projection && p.projection->fp8; });
    });
  }
  [[nodiscard]] Index micro_batches(const Plan& plan) const {
    return ceil_div(options.batch_size, plan.micro_batch);
  }
  [[nodiscard]] Index wave_size(const Plan& plan) const { return ceil_div(micro_batches(plan), plan.waves); }
  [[nodiscard]] Profile profile(const Plan& plan) const {
    return profiler(plan.micro_batch, wave_size(plan));
  }

  /// The kept gradients of a resident layer. They come when its saved results have gone, and are used up
  /// before the next are saved, so the two share their memory.
  [[nodiscard]] Index shared_gradient_bytes(const Plan& plan, Index tile) const {
    const TilePlan& own = view_of(plan.tiles)[tile];
    if (own.tier != Tier::device || tile == 0 || options.clip == 0 || (plan.waves > 1 && !plan.holds) ||
        groups.segments(tile) > 1)
      return 0;
    Index size = 0;
    for (const Group& group : groups.of(tile))
      size +=
          group.trained() && (!group.kind.small || own.small_tier == Tier::device) ? group.shard_size() : 0;
    return size * size_of(groups.type());
  }

  /// The memory for gradients is a stand-in.
  [[nodiscard]] StreamingOptions streaming_options(const Plan& plan) const {
    StreamingOptions streaming{.clip = options.clip,
                               .ring_depth = plan.ring_depth,
                               .waves = plan.waves,
                               .table = TableOptions{std::min(vocabulary(), global_tokens())},
                               .threads = options.threads,
                               .overlap_updates = options.overlap_updates,
                               .trace = options.trace,
                               .seed = options.seed,
                               .initialize = options.initialize,
                               .disk = options.disk,
                               .progress = options.progress,
                               .holds = plan.holds};
    if (tied) streaming.table->tied_to = tiles() - 1;
    for (const TilePlan& tile : plan.tiles)
      streaming.placements.push_back({tile.tier, tile.update, tile.small_tier, tile.resident_segments});
    for (Index i = 0; i < tiles() && !streaming.drains_each_wave(); ++i)
      streaming.gradient_memory.push_back(
          phantom_memory<Space::device>().first(shared_gradient_bytes(plan, i)));
    return streaming;
  }
};

/// The share of a tile's products whose weight gets a gradient. Adapters' own products count as trained.
inline double trained_share(const std::vector<Param>& params) {
  double all = 0, trained = 0;
  for (const Param& param : params) {
    const double size = param.shape.size() > 1 ? static_cast<double>(param.size()) : 0;
    all += size;
    if (!param.group.frozen) trained += size;
  }
  return all > 0 ? trained / all : 1;
}

/// A product costs as much again for its input's gradient, and for its weight's. Fused attention counts no
/// masked scores.
template <class Model>
double flops_per_token(const Model& model, const Workload& w) {
  const Profile forward =
      Profiler<bf16>({.fused_attention = true}, 1, w.options.seq_len, w.width())(model, w.layouts, w.tiles());
  const Index lowest = w.groups.training() ? w.groups.lowest_trained_tile() : 0;
  double flops = 0;
  for (Index i = 0; i < w.tiles(); ++i) {
    Work work = forward.cost(i, 0).forward;
    work += forward.cost(i, 0).second_stage_forward;
    const double share = trained_share(view_of(w.layouts)[w.tied && i + 1 == w.tiles() ? 0 : i].params());
    const double products = work.gemm_flops + work.fp8_flops;
    flops += i < lowest ? products + work.attention_forward_flops
                        : (2 + share) * products + 3 * work.attention_forward_flops;
  }
  return flops / static_cast<double>(w.options.seq_len);
}

inline void require_one_wave(const TrainerOptions& options) {
  const Index waves = options.plan ? options.plan->waves : options.choices.waves.value_or(1);
  require(waves == 1,
          "a layer needs sums over the whole step before any backward pass, as the load-balancing loss does, "
          "so a step cannot have ",
          waves, " waves");
}

template <Scalar T, class Model>
Workload make_workload(const Model& model, const std::vector<StateFormat>& rules,
                       const TrainerOptions& options, KernelChoices kernels, int ranks = 1) {
  require(ranks >= 1, "a run needs at least one GPU, not ", ranks);
  require(options.batch_size >= 1 && options.seq_len >= 1,
          "a batch needs at least one sequence of one token, not ", options.batch_size, " of ",
          options.seq_len);
  require(options.batch_size < (Index{1} << 31) / options.seq_len,
          "a step can have fewer than 2^31 tokens, not ", options.batch_size, " x ", options.seq_len);
  const std::vector<Layout> layouts = model.layouts();
  Workload w{layouts, {layouts, rules, ranks}, model.head.tied, options};
  w.set_batch_size(options.batch_size);
  // A profile visits every expert of every layer, and the searches ask for the same few again and again.
  const auto known = std::make_shared<std::map<std::pair<Index, Index>, Profile>>();
  w.profiler = [model, layouts, kernels, known, length = options.seq_len,
                lowest = w.groups.lowest_trained_tile()](Index micro_batch, Index wave_size) {
    const std::pair sizes(micro_batch, wave_size);
    if (!known->contains(sizes)) {
      const Profiler<T> profiler(kernels, micro_batch, length, model.width(), wave_size);
      known->emplace(sizes, profiler(model, layouts, lowest));
    }
    return known->at(sizes);
  };
  w.flops_per_token = flops_per_token(model, w);
  for (Index i = 1; i + 1 < w.tiles(); ++i) {
    model.with_layer(i, [&](const auto& layer) {
      w.auxiliary_starts.push_back(w.auxiliary_starts.back() + auxiliary_size(layer));
      require(has_stages(layer) || w.groups.segments(i) == 1, "layer ", i,
              " has segments, so it needs has_stages(), and may use them only in its second stage");
      w.has_stages = w.has_stages || has_stages(layer);
      w.needs_one_wave = w.needs_one_wave || needs_whole_step(layer);
    });
  }
  if (w.needs_one_wave) require_one_wave(options);
  return w;
}

}  // namespace megatrain::detail
