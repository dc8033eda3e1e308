// When an element-wise optimizer updates each group.
//
// With clipping, no update can start before the last gradient is known. All then start in the order in which
// the next forward pass needs them, and that pass waits tile by tile. Without clipping, each starts as its
// gradient arrives. A table on the host always waits for the next batch, whose rows go first.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "megatrain/engine/updates/updates.hpp"
#include "megatrain/optim/offloaded_optimizer.hpp"

namespace megatrain::detail {

template <Backend B, ElementOptimizer O>
class UpdateSchedule final : public Updates<B> {
  using Base = Updates<B>;
  using Base::binder, Base::buffers, Base::clips, Base::drain, Base::groups, Base::home, Base::pipeline,
      Base::own_spans, Base::update_of;

 public:
  UpdateSchedule(const PassParts<B>& parts, O optimizer, const PassBuffers::Rule& own)
      : Base(parts),
        passing_(&own.passing),
        states_(make_states(*parts.backend, parts.buffers->homes.size())),
        optimizer_(*parts.backend, std::move(optimizer), own.offload) {}

  void accept(const Finished& gradient) override {
    const Group& group = *gradient.group;
    const Route& route = home(group).route;
    const bool passes = route.gradient == GradientPath::transient;
    const bool now = !clips() && gradient.last_wave && !route.by_rows;
    if (!route.streamed()) {
      const auto launch = [&](View<std::byte> values) {
        optimizer_.launch(pipeline().compute, update_of(group, values, 1), &buffers().squares[group.number]);
      };
      if (passes) return drain().to_kernel(gradient, launch);
      drain().to_device(gradient, home(group).kept);
      if (now) launch(home(group).kept);
      return;
    }
    const auto slot = static_cast<std::size_t>(passed_ % PassBuffers::passing_slots);
    if (passes) wait_for(slot_users_.at(slot).ticket, slot_users_.at(slot).tier);
    const View<std::byte> destination = passes ? View<std::byte>(passing_->at(slot)) : home(group).kept;
    GroupState& own = state(group);
    own.stored = drain().to_home(gradient, destination, own.landed);
    if (!now) return;
    submit(group, update_of(group, destination, 1), [&own, squares = &buffers().host_squares[group.number]] {
      own.landed.synchronize();
      own.stored.wait();
      return std::isfinite(*squares);
    });
    if (!passes) return;
    slot_users_.at(slot) = {route.tier, own.ticket};
    ++passed_;
  }

  void start(const Group& group, float scale, const RowSelection& rows) override {
    const Route& route = home(group).route;
    if (!clips() && !route.by_rows) return;
    Update update = update_of(group, home(group).kept, scale);
    if (route.by_rows) {
      table_update_ = std::move(update);
      gradient_rows_ = rows;
    } else if (route.tier == Tier::host) {
      submit(group, std::move(update));
    } else if (route.tier == Tier::disk) {
      submit(group, std::move(update), [own = &state(group)] { return own->stored.wait(), true; });
    } else {
      pipeline().mark_work("update", group.tile);
      optimizer_.launch(pipeline().compute, update);
    }
  }

  bool is_current(const Group& group) override { return optimizer_.done(state(group).ticket); }

  void await(const Group& group) override {
    const Route& route = home(group).route;
    if (route.by_rows && table_update_) start_table(RowSelection(table_shape()[0]));
    if (route.by_rows) wait_for(urgent_rows_, route.tier);
    wait_for(state(group).ticket, route.tier);
  }

  void await_rows(const RowSelection& rows) override {
    if (!table_update_) return await(groups().table());
    start_table(rows);
    wait_for(urgent_rows_, Tier::host);
  }

  std::vector<UpdateRecord> take_records() override { return optimizer_.take_records(); }

 private:
  struct GroupState {
    typename B::Event landed;
    DiskTransfer stored{};
    UpdateTicket ticket{};
  };

  struct SlotUser {
    Tier tier = Tier::host;
    UpdateTicket ticket{};
  };

  static std::vector<GroupState> make_states(B& backend, std::size_t count) {
    std::vector<GroupState> states;
    for (std::size_t i = 0; i < count; ++i) states.push_back({backend.make_event()});
    return states;
  }

  GroupState& state(const Group& group) { return states_[static_cast<std::size_t>(group.number)]; }
  [[nodiscard]] const std::vector<Index>& table_shape() const {
    return groups().table().layout.params()[0].shape;
  }

  void submit(const Group& group, Update update, std::function<bool()> gate = {}) {
    binder().disk().forget(update.tile.weights);
    state(group).ticket = optimizer_.submit(std::move(update), std::move(gate));
  }

  /// An update on disk takes as long as the disk does.
  void wait_for(const UpdateTicket& ticket, Tier tier) {
    if (optimizer_.done(ticket)) return;
    tier == Tier::disk ? pipeline().mark_disk_wait() : pipeline().mark_optimizer_wait();
    optimizer_.wait(ticket);
  }

  void start_table(const RowSelection& needed) {
    const Group& table = groups().table();
    const bool compact = buffers().table().route.compact_gradient;
    const Index width = table_shape()[1];
    const Shares gradient = compact ? gradient_rows_.shares(table.shards, width) : table.shards;
    const auto submit_rows = [&](bool urgent) {
      Update part = *table_update_;
      part.spans =
          own_spans(table, needed.spans(urgent, width, compact ? &gradient_rows_ : nullptr), gradient);
      part.urgent = urgent;
      return optimizer_.submit(std::move(part));
    };
    urgent_rows_ = submit_rows(true);
    state(table).ticket = submit_rows(false);
    table_update_.reset();
  }

  const std::vector<HostView<std::byte>>* passing_;
  std::vector<GroupState> states_;
  std::array<SlotUser, PassBuffers::passing_slots> slot_users_{};
  Index passed_ = 0;
  std::optional<Update> table_update_;  // Not started yet.
  RowSelection gradient_rows_;
  UpdateTicket urgent_rows_;
  OffloadedOptimizer<B, O> optimizer_;  // Last: its gates use the members above.
};

}  // namespace megatrain::detail
