// Gives each group the updates of its optimizer, and clips all their gradients by one norm.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <iterator>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "megatrain/engine/streaming/gradient_exchange.hpp"
#include "megatrain/engine/updates/tensor_updates.hpp"
#include "megatrain/engine/updates/update_schedule.hpp"

namespace megatrain::detail {

template <Backend B>
class GroupUpdates {
 public:
  template <class O>
  GroupUpdates(const PassParts<B>& parts, const DiskArena& disk, const O& optimizer)
      : parts_(parts),
        drain_(*parts.backend, *parts.pipeline, *parts.buffers, disk, *parts.collective),
        exchange_(*parts.backend, *parts.pipeline, *parts.buffers, *parts.collective),
        frozen_(parts) {
    parts_.drain = &drain_;
    parts_.learning_rate = &learning_rate_;
    if (!parts.groups->training()) return;
    for_each_optimizer(optimizer, [&](const auto& rule) { rules_.push_back(this->make(rule, disk)); });
  }

  Updates<B>& operator[](const Group& group) {
    return group.trained() ? *rules_[static_cast<std::size_t>(group.kind.rule)] : frozen_;
  }

  void begin_step(double learning_rate) {
    learning_rate_ = learning_rate;
    drain_.begin_step();
  }

  /// While the group's weights are still bound. An update from the sum needs that of all ranks now.
  void before_release(const Finished& gradient) {
    if (from_sum(*gradient.group)) all_reduce(gradient.sum);
    (*this)[*gradient.group].before_release(gradient);
  }

  /// Takes the gradients of one segment, each `finished(group)`. `rows` are the shares of a compact one.
  /// With several ranks they stay in their sums until `start_exchange`.
  template <class F>
  void accept(std::span<const Group> groups, F finished, const Shares& rows) {
    for (const Group& group : groups) {
      if (parts_.collective->size() == 1) {
        (*this)[group].accept(finished(group));
      } else {
        waiting_.emplace_back(finished(group),
                              (*parts_.buffers)[group].route.compact_gradient ? rows : group.shards);
      }
    }
  }

  /// Starts summing the accepted gradients over the ranks. It must come before the next segment computes.
  ///
  /// Collectives run in the order of their calls, and these wait for the segment's backward pass. So the
  /// caller first queues the gathers that should run during that pass.
  void start_exchange() {
    if (waiting_.empty()) return;
    finish_exchange();
    for (const auto& [gradient, shares] : waiting_) {
      const Group& group = *gradient.group;
      if (!group.trained() || from_sum(group)) {
        (*this)[group].accept(gradient);
      } else {
        exchange_.start(gradient, shares);
      }
    }
    waiting_.clear();
  }

  /// On the compute stream, and after the sums that are under way.
  void all_reduce(DeviceView<float> values) {
    if (parts_.collective->size() == 1) return;
    start_exchange();
    finish_exchange();
    parts_.pipeline->mark_download_wait();
    parts_.collective->all_reduce(parts_.pipeline->compute, values);
  }

  /// Waits for the last gradient, and starts the updates that needed it. `rows` are the step's table rows.
  StepOutcome end_step(const RowSelection& rows) {
    start_exchange();
    finish_exchange();
    drain_.fetch_squares();
    parts_.pipeline->mark_download_wait();
    parts_.pipeline->drain();

    const HostView<double> squares = parts_.buffers->host_squares;
    const double clip = parts_.options->clip;
    StepOutcome outcome{.grad_norm = std::sqrt(squares[squares.size - 1]), .tiles = parts_.groups->tiles()};
    const auto scale = static_cast<float>(clip > 0 ? lesser(clip / (outcome.grad_norm + 1e-6), 1.0) : 1);
    const auto is_finite = [&](const Group& group) {
      return std::isfinite(clip > 0 ? outcome.grad_norm : squares[group.number]);
    };
    for (const Group& group : parts_.groups->all()) {
      if (!group.trained() || !is_finite(group)) continue;
      (*this)[group].start(group, scale, rows);
      parts_.store->set_updates(group.tile, parts_.store->updates(group.tile, group.index_in_tile) + 1,
                                group.index_in_tile);
    }
    for (Index tile = 0; tile < outcome.tiles; ++tile)
      outcome.updated_tiles += std::ranges::all_of(parts_.groups->of(tile), is_finite) ? 1 : 0;
    return outcome;
  }

  /// Returns when all weights are current where they lie, or on their way through the disk's slots.
  void settle() {
    for (const Group& group : parts_.groups->all()) (*this)[group].settle(group);
    if (!parts_.groups->has_tensor_optimizer()) return;
    parts_.pipeline->mark_download_wait();
    parts_.pipeline->drain();
    for (const auto& rule : rules_) rule->flush();
  }

  std::vector<UpdateRecord> take_records() {
    std::vector<UpdateRecord> all;
    for (const auto& rule : rules_) std::ranges::copy(rule->take_records(), std::back_inserter(all));
    return all;
  }

 private:
  [[nodiscard]] bool from_sum(const Group& group) const {
    return (*parts_.buffers)[group].route.gradient == GradientPath::from_sum;
  }

  void finish_exchange() {
    exchange_.finish([this](const Finished& gradient) { (*this)[*gradient.group].accept(gradient); });
  }

  template <class O>
  std::unique_ptr<Updates<B>> make([[maybe_unused]] const O& optimizer,
                                   [[maybe_unused]] const DiskArena& disk) {
    [[maybe_unused]] const PassBuffers::Rule& own = parts_.buffers->optimizers[rules_.size()];
    if constexpr (AlwaysFrozen<O>) {
      return std::make_unique<Updates<B>>(parts_);
    } else if constexpr (TensorOptimizer<O>) {
      return std::make_unique<TensorUpdates<B, O>>(parts_, optimizer, disk, own);
    } else {
      return std::make_unique<UpdateSchedule<B, O>>(parts_, optimizer, own);
    }
  }

  PassParts<B> parts_;
  double learning_rate_ = 0;
  GradientDrain<B> drain_;
  GradientExchange<B> exchange_;
  std::vector<std::pair<Finished, Shares>> waiting_;  // For `start_exchange`.
  Updates<B> frozen_;
  std::vector<std::unique_ptr<Updates<B>>> rules_;  // Last: their threads use the drain's events.
};

}  // namespace megatrain::detail
