// A model and a size of batch, reduced to plain data: the groups of parameters, the sizes and the costs. The
// planner and the step work on this, and so depend on no type of model or optimizer.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "megatrain/engine/step/decoder_costs.hpp"
#include "megatrain/engine/step/model_flops.hpp"
#include "megatrain/engine/step/plan.hpp"
#include "megatrain/engine/step/profiler.hpp"
#include "megatrain/engine/streaming/pass_buffers.hpp"
#include "megatrain/engine/streaming/routes.hpp"

namespace megatrain::detail {

/// What the streamed passes need to know of a tile's plan.
inline Placement placement_of(const TilePlan& tile) {
  return {.tier = tile.tier,
          .update = tile.update,
          .small_tier = tile.small_tier,
          .resident_segments = tile.resident_segments};
}

/// Gives a model's profile for each size of micro-batch, of wave and of scratch, and measures each only once.
/// A dry run visits every expert of every layer, and the planner asks for the same few profiles many times.
class ProfileCache {
 public:
  using DryRun = std::function<Profile(const ProfileSetup&)>;

  ProfileCache(DryRun dry_run, const ProfileSetup& setup) : dry_run_(std::move(dry_run)), setup_(setup) {}

  /// The result lasts as long as the cache.
  const Profile& get(Index micro_batch, Index wave_size, bool ample_scratch) {
    const Sizes sizes(micro_batch, wave_size, ample_scratch);
    if (!known_.contains(sizes)) {
      ProfileSetup setup = setup_;
      setup.micro_batch = micro_batch;
      setup.wave_size = wave_size;
      setup.ample_scratch = ample_scratch;
      known_.emplace(sizes, dry_run_(setup));
    }
    return known_.at(sizes);
  }

 private:
  using Sizes = std::tuple<Index, Index, bool>;

  DryRun dry_run_;
  ProfileSetup setup_;
  std::map<Sizes, Profile> known_;
};

/// `make_workload` builds it. The planner copies it to try other options, and the copies share one cache of
/// profiles. Sizes are those of one rank, unless their name says "global".
struct Workload {
  std::vector<Layout> layouts;      // For each tile.
  std::vector<LayerTraits> traits;  // For each tile.
  Groups groups;
  bool tied = false;                // The head uses the input layer's table.
  bool head_weighs_tokens = false;  // The head honours `LossPass::loss_weights`.
  TrainerOptions options;           // Its `batch_size` is one rank's: see `set_batch_size`.
  Index global_batch_size = 0;
  double flops_per_token = 0;
  std::shared_ptr<ProfileCache> profiles{};
  /// Runs a decoder dry. It throws InvalidArgument for a model that cannot generate.
  std::function<DecoderCosts(const DecoderShape&)> decoder_costs{};
  Index generation_host_bytes = 0;  // Every plan counts so much pinned memory for generating.

  std::vector<Column> columns{};  // Every column that some layer declares, once.
  /// Tile i's auxiliary sums lie from `auxiliary_starts[i]` up to `auxiliary_starts[i + 1]`.
  std::vector<Index> auxiliary_starts{0};
  bool needs_one_wave = false;  // Some layer `needs_whole_step()`, so no plan may have several waves.
  bool has_stages = false;      // Some layer has stages, so a profile is valid for only one size of wave.
  TowerTiles tower{};

  /// Every rank gets equally many of the `global` sequences, rounded up.
  void set_batch_size(Index global) {
    global_batch_size = global;
    options.batch_size = ceil_div(global, groups.ranks());
  }

  [[nodiscard]] Index tiles() const { return count(layouts); }
  [[nodiscard]] Index vocabulary() const { return layouts[0].params()[0].shape[0]; }
  [[nodiscard]] Index width() const { return layouts[0].params()[0].shape[1]; }
  [[nodiscard]] Index tokens() const { return options.batch_size * options.seq_len; }
  [[nodiscard]] Index global_tokens() const { return global_batch_size * options.seq_len; }
  [[nodiscard]] ImageLimits image_limits() const { return options.images.within(options.seq_len); }

  [[nodiscard]] bool uses_fp8() const {
    for (const Layout& layout : layouts) {
      for (const Param& param : layout.params()) {
        if (param.projection && param.projection->fp8) return true;
      }
    }
    return false;
  }

  /// The micro-batches of a full batch.
  [[nodiscard]] Index micro_batches(const Plan& plan) const {
    return ceil_div(options.batch_size, plan.micro_batch);
  }

  /// The micro-batches of a wave. The last wave may have fewer.
  [[nodiscard]] Index wave_size(const Plan& plan) const { return ceil_div(micro_batches(plan), plan.waves); }

  /// The tokens of a wave whose micro-batches are all full.
  [[nodiscard]] Index wave_tokens(const Plan& plan) const {
    return wave_size(plan) * plan.micro_batch * options.seq_len;
  }

  [[nodiscard]] const Profile& profile(const Plan& plan) const {
    return profiles->get(plan.micro_batch, wave_size(plan), plan.ample_scratch);
  }

  /// The bytes of a resident layer's retained gradients that share memory with its saved activations. The two
  /// never live at once: the gradients arrive when the backward pass has used the activations, and the update
  /// has used the gradients before the next forward pass saves again.
  [[nodiscard]] Index shared_gradient_bytes(const Plan& plan, Index tile) const {
    const Placement placement = placement_of(view_of(plan.tiles)[tile]);
    if (placement.tier != Tier::device) return 0;
    // The table saves nothing, and a layer with segments gives up gradients while it still reads activations.
    if (tile == 0 || groups.segments(tile) > 1) return 0;
    // A gradient that adds up over the waves is alive while the next wave saves its activations.
    const StreamingOptions streaming{.clip = options.clip, .waves = plan.waves, .holds = plan.holds};
    if (!streaming.retains_gradients() || streaming.drains_each_wave()) return 0;

    Index elements = 0;
    for (const Group& group : groups.of(tile)) {
      if (group.trained() && Route::tier_of(group, placement) == Tier::device) elements += group.shard_size();
    }
    return elements * size_of(groups.type());
  }

  /// The options of the streamed passes that carry out a plan. Their `gradient_memory` has the right sizes,
  /// but is phantom: `StepBuffers::with_memory` puts the real memory in its place.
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
                               .holds = plan.holds,
                               .segment_slots = plan.segment_slots,
                               .shares_working_memory = !options.borrowed_memory.empty()};
    if (tied) streaming.table->tied_to = tiles() - 1;
    for (const TilePlan& tile : plan.tiles) streaming.placements.push_back(placement_of(tile));
    if (streaming.drains_each_wave()) return streaming;
    for (Index tile = 0; tile < tiles(); ++tile)
      streaming.gradient_memory.push_back(
          phantom_memory<Space::device>().first(shared_gradient_bytes(plan, tile)));
    return streaming;
  }
};

/// A trainer that only generates needs no size of batch. It gets the smallest: one token for each rank.
inline TrainerOptions with_step_size(TrainerOptions options,
                                     const std::vector<StateFormat>& optimizer_formats, int ranks) {
  if (std::ranges::any_of(optimizer_formats, &StateFormat::training)) return options;
  if (!options.generation || options.batch_size != 0 || options.seq_len != 0) return options;
  options.batch_size = ranks;
  options.seq_len = 1;
  return options;
}

inline void check_step_size(const TrainerOptions& options, int ranks) {
  require(ranks >= 1, "a run needs at least one GPU, not ", ranks);
  require(options.batch_size >= 1 && options.seq_len >= 1,
          "a batch needs at least one sequence of one token, not ", options.batch_size, " of ",
          options.seq_len);
  require(options.images.tokens_per_sequence >= 0 && options.images.tokens_per_image >= 0,
          "a limit on images cannot be negative");
  require(options.batch_size < (Index{1} << 31) / options.seq_len,
          "a step can have fewer than 2^31 tokens, not ", options.batch_size, " x ", options.seq_len);
}

/// Sets those members of `workload` that follow from its layers' traits, and refuses what they rule out.
inline void apply_layer_traits(Workload& workload) {
  for (Index tile = 0; tile < workload.tiles(); ++tile) {
    const LayerTraits& layer = view_of(workload.traits)[tile];
    const bool is_in_a_stack = tile > 0 && tile + 1 < workload.tiles();
    require(!is_in_a_stack || layer.has_stages || workload.groups.segments(tile) == 1, "layer ", tile,
            " has segments, so it needs has_stages(), and may use them only in its second stage");
    const bool is_plain = !layer.has_stages && layer.columns.empty() && layer.auxiliary_size == 0;
    require(is_plain || !workload.tower.contains(tile), "layer ", tile,
            " is in a tower, so it can have no stages, columns or auxiliary sums");
    merge_columns(workload.columns, layer.columns);
    workload.auxiliary_starts.push_back(workload.auxiliary_starts.back() + layer.auxiliary_size);
    workload.has_stages = workload.has_stages || layer.has_stages;
    workload.needs_one_wave = workload.needs_one_wave || layer.needs_whole_step;
  }
  const TrainerOptions& options = workload.options;
  const Index waves = options.plan ? options.plan->waves : options.choices.waves.value_or(1);
  require(!workload.needs_one_wave || waves == 1,
          "a layer needs sums over the whole step before any backward pass, as the load-balancing loss does, "
          "so a step cannot have ",
          waves, " waves");
}

/// The part of `make_workload` that does not depend on the model's type. The workload keeps `dry_run`, which
/// runs the model in its own scalar type. `dry_run_in_bf16` is called only here.
inline Workload assemble_workload(const ModelOutline& model,
                                  const std::vector<StateFormat>& optimizer_formats,
                                  const TrainerOptions& options, KernelChoices kernels, int ranks,
                                  ProfileCache::DryRun dry_run, const ProfileCache::DryRun& dry_run_in_bf16) {
  Workload workload{.layouts = model.layouts,
                    .traits = model.traits,
                    .groups = Groups(model.layouts, optimizer_formats, ranks),
                    .tied = model.tied,
                    .head_weighs_tokens = model.head_weighs_tokens,
                    .options = options,
                    .tower = model.tower};
  workload.set_batch_size(options.batch_size);
  if (!model.tower.empty()) check_tower(model.tower.shape);
  const BackwardTiles backward = workload.groups.backward_tiles();
  ProfileSetup setup{.kernels = kernels,
                     .seq_len = options.seq_len,
                     .backward = backward,
                     .images = workload.image_limits()};
  workload.profiles = std::make_shared<ProfileCache>(std::move(dry_run), setup);

  // The model's own operations are counted with fused attention, because that computes no masked scores, and
  // so in bf16. A frozen model is counted with the backward pass that it would have if it were trained.
  setup.kernels = {.fused_attention = true};
  setup.backward.lowest = workload.tiles();
  workload.flops_per_token = flops_per_token(model, dry_run_in_bf16(setup), options,
                                             workload.groups.training() ? backward : BackwardTiles{});

  apply_layer_traits(workload);
  return workload;
}

/// `asked.batch_size` counts the sequences of all `ranks`. The workload has its own copy of the model.
template <Scalar T, class M>
Workload make_workload(const M& model, const std::vector<StateFormat>& optimizer_formats,
                       const TrainerOptions& asked, KernelChoices kernels, int ranks = 1) {
  const TrainerOptions options = with_step_size(asked, optimizer_formats, ranks);
  check_step_size(options, ranks);
  const ModelOutline outline = outline_of(model);
  return assemble_workload(
      outline, optimizer_formats, options, kernels, ranks,
      [model, outline](const ProfileSetup& setup) { return profile_model<T>(model, outline, setup); },
      [&](const ProfileSetup& setup) { return profile_model<bf16>(model, outline, setup); });
}

}  // namespace megatrain::detail
