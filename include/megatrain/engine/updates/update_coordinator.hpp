// What concerns the updates of all groups together: which updater each has, the sum of its gradient over the
// ranks, and the one norm by which all gradients are clipped.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <memory>
#include <vector>

#include "megatrain/engine/streaming/gradient_reducer.hpp"
#include "megatrain/engine/updates/element_updater.hpp"
#include "megatrain/engine/updates/tensor_updater.hpp"

namespace megatrain {

/// What a step did with its gradients.
struct StepOutcome {
  double grad_norm = 0;  ///< The global norm, before clipping.
  /// With clipping, all tiles are updated, or none if the norm is not finite. Without clipping, those are
  /// updated that the backward pass had passed before the first gradient that was not finite. A frozen tile
  /// counts as updated unless clipping has stopped the whole step.
  Index updated_tiles = 0;
  Index tiles = 0;
  TimeSplit time{};

  /// Whether any tile missed its update.
  [[nodiscard]] bool skipped() const { return updated_tiles < tiles; }
};

namespace detail {

/// Owns one `Updater` for each optimizer, and stands between them and the visits.
template <Backend B>
class UpdateCoordinator {
 public:
  /// Only this constructor knows the optimizer's type. All else is compiled once for each backend.
  template <class O>
  UpdateCoordinator(const PassContext<B>& context, const TableRows& table_rows, WeightBinder<B>& binder,
                    const O& optimizer)
      : drain_(context), reducer_(context), context_{context, table_rows, binder, drain_, learning_rate_} {
    if (!context.groups.training()) return;
    for_each_optimizer(optimizer, [this](const auto& each) { this->add_updater(each); });
  }

  Updater<B>& updater_of(const Group& group) {
    return group.trained() ? *updaters_[static_cast<std::size_t>(group.kind.rule)] : frozen_updater_;
  }

  void begin_step(double learning_rate) {
    learning_rate_ = learning_rate;
    drain_.begin_step();
  }

  /// A visit calls this while the group's weights are still bound. An update that reads the sum runs now, so
  /// the ranks must add up that sum now.
  void before_release(const GroupGradient& gradient) {
    if (context_.route(*gradient.group).gradient == GradientPath::from_sum) all_reduce(gradient.sum);
    updater_of(*gradient.group).before_release(gradient);
  }

  /// Hands a gradient to its updater. With several ranks, it stays in its sum until `start_reductions`.
  void take_gradient(const GroupGradient& gradient) {
    if (context_.has_other_ranks()) {
      unreduced_.push_back(gradient);
    } else {
      updater_of(*gradient.group).take_gradient(gradient);
    }
  }

  /// Starts to sum the gradients of the last segment over the ranks, and hands those of the segment before it
  /// to their updaters. This must come before the next segment computes, since that adds to the same sum.
  ///
  /// Collectives run in the order of their calls, and a reduction waits for its segment's backward pass. So
  /// the caller first queues the gathers that should run during that pass.
  void start_reductions() {
    if (unreduced_.empty()) return;
    finish_reductions();
    for (const GroupGradient& gradient : unreduced_) {
      const Group& group = *gradient.group;
      const Route& route = context_.route(group);
      if (route.gradient == GradientPath::none || route.gradient == GradientPath::from_sum) continue;
      reducer_.start(gradient, route.compact_gradient ? context_.table_rows.shards() : group.shards);
    }
    unreduced_.clear();
  }

  /// Queues the sum of `values` over all ranks on the compute stream, behind the reductions of the gradients.
  void all_reduce(DeviceView<float> values) {
    if (!context_.has_other_ranks()) return;
    start_reductions();
    finish_reductions();
    context_.pipeline.mark_download_wait();
    context_.collective.all_reduce(context_.pipeline.compute, values);
  }

  /// Blocks until the global norm is known, and starts the updates that have waited for it.
  StepOutcome end_step() {
    // 1. Send the last gradients on their way, and wait until the streams are idle. The host then has the
    // norms.
    start_reductions();
    finish_reductions();
    drain_.download_norms();
    context_.pipeline.mark_download_wait();
    context_.pipeline.drain();

    // 2. Find the factor that clips the gradients. The small addend is the one in PyTorch's
    // `clip_grad_norm_`.
    const Groups& groups = context_.groups;
    const HostView<double> squared_norms = context_.buffers.gradients.host_squared_norms;
    const double norm = std::sqrt(squared_norms[squared_norms.size - 1]);
    const double clip = context_.options.clip;
    const auto clip_scale = static_cast<float>(clip > 0 ? lesser(clip / (norm + 1e-6), 1.0) : 1);

    // 3. Start and count the updates, in the order in which the next forward pass needs them. Without
    //    clipping, a group is updated if the norm was still finite once its own gradient had been added.
    const auto is_updated = [&](const Group& group) {
      return std::isfinite(clip > 0 ? norm : squared_norms[group.number]);
    };
    for (const Group& group : groups.all()) {
      if (!group.trained() || !is_updated(group)) continue;
      updater_of(group).start_update(group, clip_scale);
      const Index updates_so_far = context_.store.updates(group.tile, group.index_in_tile);
      context_.store.set_updates(group.tile, updates_so_far + 1, group.index_in_tile);
    }

    StepOutcome outcome{.grad_norm = norm, .tiles = groups.tiles()};
    for (Index tile = 0; tile < groups.tiles(); ++tile) {
      if (std::ranges::all_of(groups.of(tile), is_updated)) ++outcome.updated_tiles;
    }
    return outcome;
  }

  /// Blocks until the updates in the background are done, and runs the deferred ones. Updates of resident
  /// groups may then still be queued on the compute stream, and weights may still be on their way to the
  /// disk.
  void finish_updates() {
    for (const Group& group : context_.groups.all()) updater_of(group).finish_update(group);
    if (!context_.groups.has_tensor_optimizer()) return;
    context_.pipeline.mark_download_wait();
    context_.pipeline.drain();
    for (const auto& updater : updaters_) updater->flush_disk();
  }

  /// What the workers of all optimizers did since the last call, if the passes are traced.
  std::vector<TimelineSpan> take_spans() {
    std::vector<TimelineSpan> spans;
    for (const auto& updater : updaters_) {
      for (const UpdateRecord& record : updater->take_records()) {
        spans.push_back({.lane = concat("optimizer ", worker_name(record.kind), " ", record.worker),
                         .name = concat("update ", record.label),
                         .begin = record.begin,
                         .end = record.end});
      }
    }
    return spans;
  }

 private:
  static const char* worker_name(Tier kind) {
    if (kind == Tier::host) return "thread";
    return kind == Tier::disk ? "disk lane" : "GPU lane";
  }

  void finish_reductions() {
    reducer_.finish([this](const GroupGradient& shard) { updater_of(*shard.group).take_gradient(shard); });
  }

  template <class O>
  void add_updater([[maybe_unused]] const O& optimizer) {
    using Stream = typename B::Stream;
    [[maybe_unused]] const OptimizerBuffers& buffers = context_.buffers.optimizers[updaters_.size()];
    if constexpr (AlwaysFrozen<O>) {
      updaters_.push_back(std::make_unique<Updater<B>>());
    } else if constexpr (TensorOptimizer<O>) {
      optimizer.check();
      const typename TensorUpdater<B>::UpdateTensor update_tensor =
          [optimizer](Stream& stream, Scratch scratch, const TensorUpdate& tensor) {
            optimizer.update(stream, scratch, tensor);
          };
      updaters_.push_back(std::make_unique<TensorUpdater<B>>(context_, buffers, update_tensor));
    } else {
      updaters_.push_back(
          std::make_unique<ElementUpdater<B>>(context_, buffers, kernels_of<Stream>(optimizer)));
    }
  }

  double learning_rate_ = 0;
  GradientDrain<B> drain_;
  GradientReducer<B> reducer_;
  UpdaterContext<B> context_;
  std::vector<GroupGradient> unreduced_;  // The gradients that wait for `start_reductions`.
  Updater<B> frozen_updater_;
  // These come last, so that their threads end before the drain, whose transfers they wait for.
  std::vector<std::unique_ptr<Updater<B>>> updaters_;
};

}  // namespace detail
}  // namespace megatrain
