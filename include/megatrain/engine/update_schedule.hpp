// When an element-wise optimizer updates each tile.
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

#include "megatrain/engine/updates.hpp"
#include "megatrain/optim/offloaded_optimizer.hpp"

namespace megatrain::detail {

template <Backend B, ElementOptimizer O>
class UpdateSchedule final : public Updates<B> {
  using Base = Updates<B>;
  using Base::binder, Base::buffers, Base::clips, Base::drain, Base::pipeline, Base::store, Base::update_of;

 public:
  using Finished = typename Base::Finished;

  UpdateSchedule(const PassParts<B>& parts, O optimizer)
      : Base(parts),
        tiles_(make_tiles(*parts.backend, parts.store->tiles())),
        optimizer_(*parts.backend, std::move(optimizer), parts.buffers->offload) {}

  void accept(const Finished& gradient) override {
    const Index i = gradient.tile;
    const View<std::byte> kept = buffers().kept[static_cast<std::size_t>(i)];
    const bool now = !clips() && gradient.last_wave && !is_streamed_table(i);
    if (store().storage(i).tier == Tier::device) {
      const auto launch = [&](View<std::byte> values) {
        optimizer_.launch(pipeline().compute, update_of(i, values, 1), &buffers().squares[i]);
      };
      if (kept.empty()) return drain().to_kernel(gradient, launch);
      drain().to_device(gradient, kept);
      if (now) launch(kept);
      return;
    }
    const auto slot = static_cast<std::size_t>(passed_ % PassBuffers::passing_slots);
    if (kept.empty()) await(slot_users_.at(slot).ticket, slot_users_.at(slot).tile);
    const View<std::byte> destination = kept.empty() ? View<std::byte>(buffers().passing[slot]) : kept;
    tile(i).stored = drain().to_home(gradient, destination, tile(i).landed);
    if (!now) return;
    submit(update_of(i, destination, 1), [this, i, squares = &buffers().host_squares[i]] {
      tile(i).landed.synchronize();
      tile(i).stored.wait();
      return std::isfinite(*squares);
    });
    if (!kept.empty()) return;
    slot_users_.at(slot) = {i, tile(i).ticket};
    ++passed_;
  }

  bool is_current(Index i) override { return optimizer_.done(tile(i).ticket); }

  void await_tile(Index i) override {
    if (is_streamed_table(i) && table_update_) start_table(RowSelection(table_shape()[0]));
    if (is_streamed_table(i)) await(urgent_rows_, 0);
    await(tile(i).ticket, i);
  }

  void await_rows(const RowSelection& rows) override {
    if (!table_update_) return await_tile(0);
    start_table(rows);
    await(urgent_rows_, 0);
  }

  void await_all() override {
    for (Index i = 0; i < store().tiles(); ++i) await_tile(i);
  }

  std::vector<UpdateRecord> take_records() override { return optimizer_.take_records(); }

 private:
  struct TileState {
    typename B::Event landed;
    DiskTransfer stored{};
    UpdateTicket ticket{};
  };

  struct SlotUser {
    Index tile = 0;
    UpdateTicket ticket{};
  };

  static std::vector<TileState> make_tiles(B& backend, Index count) {
    std::vector<TileState> tiles;
    for (Index i = 0; i < count; ++i) tiles.push_back({backend.make_event()});
    return tiles;
  }

  TileState& tile(Index i) { return tiles_[static_cast<std::size_t>(i)]; }
  [[nodiscard]] bool is_streamed_table(Index i) const { return i == 0 && buffers().streams_rows; }
  [[nodiscard]] const std::vector<Index>& table_shape() const { return store().layout(0).params()[0].shape; }

  void submit(Update update, std::function<bool()> gate = {}) {
    binder().disk().forget(update.tile.weights);
    TileState& state = tile(update.label);
    state.ticket = optimizer_.submit(std::move(update), std::move(gate));
  }

  /// An update on disk takes as long as the disk does.
  void await(const UpdateTicket& ticket, Index i) {
    if (optimizer_.done(ticket)) return;
    store().storage(i).tier == Tier::disk ? pipeline().await_disk() : pipeline().await_optimizer();
    optimizer_.wait(ticket);
  }

  void start(Index i, float scale, const RowSelection& rows) override {
    if (!clips() && !is_streamed_table(i)) return;
    Update update = update_of(i, buffers().kept[static_cast<std::size_t>(i)], scale);
    if (is_streamed_table(i)) {
      table_update_ = std::move(update);
      gradient_rows_ = rows;
    } else if (update.tile.tier == Tier::host) {
      submit(std::move(update));
    } else if (update.tile.tier == Tier::disk) {
      submit(std::move(update), [this, i] { return tile(i).stored.wait(), true; });
    } else {
      pipeline().work("update", i);
      optimizer_.launch(pipeline().compute, update);
    }
  }

  void start_table(const RowSelection& needed) {
    const auto submit_rows = [&](bool urgent) {
      Update part = *table_update_;
      part.spans =
          needed.spans(urgent, table_shape()[1], buffers().compact_gradient ? &gradient_rows_ : nullptr);
      part.urgent = urgent;
      return optimizer_.submit(std::move(part));
    };
    urgent_rows_ = submit_rows(true);
    tile(0).ticket = submit_rows(false);
    table_update_.reset();
  }

  std::vector<TileState> tiles_;
  std::array<SlotUser, PassBuffers::passing_slots> slot_users_{};
  Index passed_ = 0;
  std::optional<Update> table_update_;  // Not started yet.
  RowSelection gradient_rows_;
  UpdateTicket urgent_rows_;
  OffloadedOptimizer<B, O> optimizer_;  // Last: its gates use the members above.
};

}  // namespace megatrain::detail
