// When and where an element-wise optimizer, such as AdamW, updates each group.
//
// Where: a resident group is updated by a kernel on the compute stream. A streamed group is updated in the
// background, by the host's threads and the lanes of `UpdateWorkers`.
//
// When: with clipping, no update can start before the step's last gradient has given the global norm. All
// updates then start in the order in which the next forward pass needs them, and that pass waits tile by
// tile. Without clipping, each update starts as its gradient arrives, during the backward pass.
//
// A token table that goes by rows is the exception. Its update always waits until the next batch is known, so
// that the rows of that batch can go first. All other rows are updated after all other groups.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "megatrain/engine/updates/updater.hpp"
#include "megatrain/optim/update_workers.hpp"

namespace megatrain::detail {

template <Backend B>
class ElementUpdater final : public Updater<B> {
 public:
  ElementUpdater(const UpdaterContext<B>& context, const OptimizerBuffers& buffers,
                 std::unique_ptr<const ElementKernels<typename B::Stream>> kernels)
      : context_(context),
        gradients_(context.buffers.gradients),
        transient_slots_(buffers.transient_slots),
        states_(context.groups, [&] { return GroupState{context.backend.make_event()}; }),
        workers_(context.backend, std::move(kernels), buffers.offload) {}

  bool is_current(const Group& group) override { return workers_.done(states_[group].update); }

  void wait_until_current(const Group& group) override {
    const Route& route = context_.route(group);
    if (route.by_rows) {
      // The whole table is needed, so no rows go before the others.
      if (deferred_table_update_) start_table_update(RowSelection(table_shape()[0]));
      wait_for(urgent_rows_update_, route.tier);
    }
    wait_for(states_[group].update, route.tier);
  }

  void wait_for_rows(const RowSelection& rows) override {
    if (deferred_table_update_) {
      start_table_update(rows);
      wait_for(urgent_rows_update_, Tier::host);
    } else {
      // An update that has started put the rows of another batch first, so all of it must end.
      wait_until_current(context_.groups.table());
    }
  }

  void take_gradient(const GroupGradient& gradient) override {
    const Route& route = context_.route(*gradient.group);
    const bool updates_now = gradient.last_wave && !updates_after_step(route);
    if (route.streamed()) {
      take_streamed_gradient(gradient, updates_now);
    } else {
      take_resident_gradient(gradient, updates_now);
    }
  }

  void start_update(const Group& group, float clip_scale) override {
    const Route& route = context_.route(group);
    if (!updates_after_step(route)) return;
    Update update = context_.update_of(group, gradients_.retained[group], clip_scale);
    if (route.by_rows) {
      deferred_table_update_ = std::move(update);
      table_gradient_rows_ = context_.table_rows.selection();
    } else if (route.tier == Tier::host) {
      submit(group, std::move(update));
    } else if (route.tier == Tier::disk) {
      submit(group, std::move(update), [&state = states_[group]] {
        state.gradient_on_disk.wait();
        return true;
      });
    } else {
      context_.pipeline.mark_work("update", group.tile);
      workers_.launch(context_.pipeline.compute, update);
    }
  }

  std::vector<UpdateRecord> take_records() override { return workers_.take_records(); }

 private:
  struct GroupState {
    typename B::Event gradient_downloaded;
    DiskTransfer gradient_on_disk{};
    UpdateTicket update{};  // The latest update that was submitted.
  };

  /// The update that reads the gradient in a transient slot, and the tier of the group that it updates.
  struct SlotReader {
    UpdateTicket update{};
    Tier tier = Tier::host;
  };

  [[nodiscard]] bool updates_after_step(const Route& route) const {
    return context_.options.clip > 0 || route.by_rows;
  }

  [[nodiscard]] const std::vector<Index>& table_shape() const {
    return context_.groups.table().layout.params()[0].shape;
  }

  /// The host cannot know in time whether the gradient is finite, so the update's kernel checks the norm
  /// itself.
  void take_resident_gradient(const GroupGradient& gradient, bool updates_now) {
    const Group& group = *gradient.group;
    const auto launch_update = [&](View<std::byte> values) {
      const double* guard = &gradients_.squared_norms[group.number];
      workers_.launch(context_.pipeline.compute, context_.update_of(group, values, 1), guard);
    };
    if (context_.route(group).gradient == GradientPath::transient) {
      context_.drain.use_on_device(gradient, launch_update);
    } else {
      context_.drain.retain_on_device(gradient);
      if (updates_now) launch_update(gradients_.retained[group]);
    }
  }

  void take_streamed_gradient(const GroupGradient& gradient, bool updates_now) {
    const Group& group = *gradient.group;
    const Route& route = context_.route(group);
    const bool is_transient = route.gradient == GradientPath::transient;
    GroupState& state = states_[group];

    // 1. Find the gradient's place. For a transient slot, the host waits for the update that last read it.
    SlotReader& slot_reader = slot_readers_.at(next_slot_);
    if (is_transient) wait_for(slot_reader.update, slot_reader.tier);
    const View<std::byte> destination =
        is_transient ? View<std::byte>(transient_slots_.at(next_slot_)) : gradients_.retained[group];

    // 2. Queue the download.
    state.gradient_on_disk = context_.drain.download(gradient, destination, state.gradient_downloaded);
    if (!updates_now) return;

    // 3. Submit the update behind a gate. On a thread of the optimizer, the gate waits for the gradient, and
    //    cancels the update if the norm so far is not finite.
    const double* squared_norm = &gradients_.host_squared_norms[group.number];
    submit(group, context_.update_of(group, destination, 1), [&state, squared_norm] {
      state.gradient_downloaded.synchronize();
      state.gradient_on_disk.wait();
      return std::isfinite(*squared_norm);
    });
    if (is_transient) {
      slot_reader = {state.update, route.tier};
      next_slot_ = (next_slot_ + 1) % slot_readers_.size();
    }
  }

  void submit(const Group& group, Update update, std::function<bool()> gate = {}) {
    context_.binder.disk().forget(update.tile.weights);  // What has been read from the disk becomes stale.
    states_[group].update = workers_.submit(std::move(update), std::move(gate));
  }

  /// The timeline blames the disk for an update on disk, which takes as long as its reads and writes do.
  void wait_for(const UpdateTicket& update, Tier tier) {
    if (workers_.done(update)) return;
    if (tier == Tier::disk) {
      context_.pipeline.mark_disk_wait();
    } else {
      context_.pipeline.mark_optimizer_wait();
    }
    workers_.wait(update);
  }

  /// Submits the table's update in two halves. The `needed` rows go to the front of the queue, and all other
  /// rows to its back.
  void start_table_update(const RowSelection& needed) {
    const Group& table = context_.groups.table();
    const Index width = table_shape()[1];
    const bool is_compact = context_.route(table).compact_gradient;
    const RowSelection* gradient_rows = is_compact ? &table_gradient_rows_ : nullptr;
    const Shares gradient_shards =
        is_compact ? table_gradient_rows_.compact_shards(table.shards, width) : table.shards;
    const auto submit_half = [&](bool urgent) {
      Update half = *deferred_table_update_;
      const std::vector<UpdateSpan> spans = needed.update_spans(urgent, width, gradient_rows);
      half.spans = context_.spans_in_shard(table, spans, gradient_shards);
      half.urgent = urgent;
      return workers_.submit(std::move(half));
    };
    urgent_rows_update_ = submit_half(true);
    states_[table].update = submit_half(false);
    deferred_table_update_.reset();
  }

  UpdaterContext<B> context_;
  const GradientBuffers& gradients_;
  const std::vector<HostView<std::byte>>& transient_slots_;
  std::array<SlotReader, OptimizerBuffers::transient_slot_count> slot_readers_{};
  std::size_t next_slot_ = 0;
  PerGroup<GroupState> states_;

  std::optional<Update> deferred_table_update_;  // The table's update, while it waits for the next batch.
  RowSelection table_gradient_rows_;             // The rows of the step whose gradient that update applies.
  UpdateTicket urgent_rows_update_;

  UpdateWorkers<B> workers_;  // This is the last member, so its gates end before what they use is destroyed.
};

}  // namespace megatrain::detail
