// A visit is all the work that one pass does on one tile. It brings the tile's weights to the device, calls
// the layer, and in the backward pass takes the gradients away.
//
// The host only queues this work, on three streams that run side by side. For streamed tiles and a weight
// ring of two slots, the backward pass looks like this, with time going to the right:
//
//   upload    | weights 9 | weights 8 |   | weights 7 |       | weights 6 |
//   compute               | backward 9    | f | backward 8    | f | backward 7    | f |
//   download                                  | gradient 9 |      | gradient 8 |      | gradient 7 |
//
// `f` is the kernel that takes a gradient off its fp32 sum. Events make the streams wait for each other:
// - An upload waits for a free slot. Tile 7 takes that of tile 9, so it waits until tile 9 has been computed.
// - The computing of a tile waits for its upload, and its `f` for the download of the gradient before.
// - A download waits for its `f`.
// The forward pass has no `f` and no gradients. The host itself waits only for the disk, and for an update of
// the tile that is still under way.
//
// A large tile is divided into segments. Segment 0 stays on the device for the whole visit. The others pass
// through a ring of their own as the layer asks for them, and each goes through the same three streams.
#pragma once

#include <algorithm>
#include <exception>
#include <span>
#include <utility>

#include "megatrain/engine/streaming/table_rows.hpp"
#include "megatrain/engine/updates/group_updates.hpp"

namespace megatrain {

/// A tile on the device, for the length of one callback.
template <Scalar T>
struct BoundTile {
  Index index = 0;
  Tile<const T> weights{};  ///< For a table, only in the forward pass.
  Tile<float> grads{};      ///< In the backward pass: zero at first, to be added to. Frozen ones are empty.
  Matrix<const T> table{};  ///< For the tile that the table is tied to,
  Matrix<float> table_grad{};           ///< and in the backward pass, unless it is frozen.
  TrainedRows<const T> tied_rows{};     ///< Likewise, the trained rows of that table,
  TrainedRows<float> tied_rows_grad{};  ///< and their gradient.
};

namespace detail {

struct Direction {
  bool backward = false;
  bool drains = false;      ///< This visit takes the gradients off their sums.
  bool first_wave = false;  ///< No earlier visit of this step has done that.
  bool last_wave = false;   ///< No later visit of this step will.
};

template <Backend B, Scalar T>
class TileVisit {
 public:
  TileVisit(const PassParts<B>& parts, GroupUpdates<B>& updates, const TableRows& rows, Index tile,
            Direction direction)
      : parts_(parts), updates_(&updates), rows_(&rows), tile_(tile), direction_(direction) {}
  TileVisit(const TileVisit&) = delete;
  TileVisit& operator=(const TileVisit&) = delete;
  ~TileVisit() = default;

  /// Calls `body(tile)`, which queues the layer's work, and then `queued()` before the last gradients leave.
  template <class Body, class Queued>
  void run(Body& body, Queued queued) {
    // 1. Upload segment 0, and make the compute stream wait for it.
    BoundTile<T> bound{.index = tile_};
    const bool has_weights = bind_weights(bound);
    if (direction_.backward) bind_gradients(bound);

    // 2. Let the layer ask for the other segments, and start to bring the first of them.
    if (segments() > 1) {
      bound.weights.bind(lend_weights_);
      bound.grads.bind(lend_grads_);
      send_ahead();
      read_ahead();
    }

    // 3. Queue the layer's work. If a segment could not be brought, that counts although the layer caught it.
    announce();
    body(std::as_const(bound));
    if (failure_) std::rethrow_exception(failure_);

    // 4. Pass through the segments that the layer did not ask for, since they too get an update.
    advance_to(segments());

    // 5. Free the slot of segment 0 for a later tile, and start to read the next tile that is on disk.
    release(groups(0), has_weights);
    queued();
    read_ahead();

    // 6. Take the gradients of segment 0 off their sum, and send them towards their update.
    accept(groups(0));
  }

 private:
  [[nodiscard]] int segments() const { return parts_.groups->segments(tile_); }
  [[nodiscard]] std::span<const Group> groups(int segment) const { return parts_.groups->of(tile_, segment); }
  [[nodiscard]] const PassBuffers::Home& home(const Group& group) const { return (*parts_.buffers)[group]; }
  [[nodiscard]] const Layout& layout() const { return parts_.store->layout(tile_); }
  [[nodiscard]] const Group& table() const { return parts_.groups->table(); }
  [[nodiscard]] bool uses_table() const {
    return parts_.options->table && parts_.options->table->tied_to == tile_;
  }
  /// The groups of the table's tile, if this tile is tied to it.
  [[nodiscard]] std::span<const Group> tied_groups() const {
    return uses_table() ? parts_.groups->of(0) : std::span<const Group>{};
  }
  Updates<B>& updates(const Group& group) { return (*updates_)[group]; }
  WeightBinder<B>& binder() { return *parts_.weights; }
  void announce() { parts_.pipeline->mark_work(direction_.backward ? "backward" : "forward", tile_); }

  /// Returns false for the table's backward pass, which needs none unless it ends in their update.
  bool bind_weights(BoundTile<T>& bound) {
    for (const Group& group : groups(0)) {
      if (!home(group).route.by_rows || direction_.backward) updates(group).await(group);
    }
    for (const Group& group : tied_groups()) updates(group).settle(group);
    const auto updates_now = [&](const Group& group) {
      return home(group).route.gradient == GradientPath::from_sum;
    };
    const bool needs_weights = tile_ != 0 || !parts_.options->table || !direction_.backward ||
                               std::ranges::any_of(groups(0), updates_now);
    if (needs_weights) binder().send(groups(0), rows_->weights(), tied_groups());
    updates_->start_exchange();  // Of the last tile, behind this one's gather.
    if (!needs_weights) return false;
    bind(0);
    const bool is_rows = tile_ == 0 && home(table()).route.by_rows;
    bound.weights = weights_of(is_rows ? rows_->layout() : layout(), groups(0));
    if (uses_table()) {
      const Tile<const T> tied = weights_of(parts_.store->layout(0), tied_groups());
      bound.table = tied[0];
      bound.tied_rows = tied.trained_rows();
    }
    return true;
  }

  void bind_gradients(BoundTile<T>& bound) const {
    bound.grads =
        grads_of(tile_ == 0 && home(table()).route.compact_gradient ? rows_->layout() : layout(), groups(0));
    if (!uses_table()) return;
    const Tile<float> tied = grads_of(parts_.store->layout(0), tied_groups());
    bound.table_grad = tied[0];
    bound.tied_rows_grad = tied.trained_rows();
  }

  void bind(int segment) {
    binder().bind(groups(segment));
    for (const Group& group : groups(segment)) updates(group).after_binding(group);
  }

  /// `segment` has all groups of one segment of the layout.
  Tile<const T> weights_of(const Layout& whole, std::span<const Group> segment) {
    Tile<const T> weights(whole, nullptr, segment.front().kind.segment);
    for (const Group& group : segment)
      weights.bind(group.index_in_tile, binder()[group].template as<const T>().data);
    return weights;
  }

  [[nodiscard]] Tile<float> grads_of(const Layout& whole, std::span<const Group> segment) const {
    Tile<float> grads(whole, nullptr, segment.front().kind.segment);
    for (const Group& group : segment) grads.bind(group.index_in_tile, sum_of(group).data);
    return grads;
  }

  /// Where a group's gradient adds up. Empty if it is frozen.
  [[nodiscard]] DeviceView<float> sum_of(const Group& group) const {
    const DeviceView<float> sum = home(group).sum;
    return group.trained() && home(group).route.compact_gradient ? sum.first(rows_->size()) : sum;
  }

  [[nodiscard]] Finished finished(const Group& group) const {
    return {&group, sum_of(group), direction_.first_wave, direction_.last_wave};
  }

  void release(std::span<const Group> own, bool has_weights = true) {
    for (const Group& group : own) {
      if (direction_.drains) updates_->before_release(finished(group));
    }
    if (has_weights) binder().release(own);
  }

  void accept(std::span<const Group> own) {
    if (direction_.drains)
      updates_->accept(own, [this](const Group& group) { return finished(group); }, rows_->shares());
  }

  /// Binds the segment that the layer asks for. A failure is stored too, since the layer may catch it.
  void lend(int segment) {
    require(segment >= current_ || !direction_.backward, "tile ", tile_, ": segment ", segment,
            " has given up its gradient, so a backward call can pass each segment once; use waves for more");
    if (failure_) std::rethrow_exception(failure_);
    try {
      if (segment < current_) {
        advance_to(segments());
        current_ = sent_ = 0;
      }
      advance_to(segment);
    } catch (...) {
      failure_ = std::current_exception();
      throw;
    }
  }

  /// Releases each segment before `segment`, and binds the next. `segments()` releases the last one too.
  void advance_to(int segment) {
    while (current_ < segment) {
      if (current_ > 0) {
        release(groups(current_));
        // The next gather needs the slot that was just released, so sums behind it would wait for its upload.
        const bool sums_first = parts_.collective->size() > 1;
        if (!sums_first) send_ahead();
        accept(groups(current_));
        updates_->start_exchange();
        if (sums_first) send_ahead();
      }
      if (++current_ == segments()) return;
      if (sent_ < current_) {
        for (const Group& group : groups(current_)) updates(group).await(group);
        binder().send(groups(++sent_));
        send_ahead();
      }
      bind(current_);
      read_ahead();
      announce();
    }
  }

  /// A layer may wait for the device, as a router does, so the host's lead alone would not keep the link
  /// busy. It stops short of whatever would block. But several ranks must all send at the same point,
  /// whenever their updates end, so they wait for those.
  void send_ahead() {
    const auto is_ready = [&](const Group& group) {
      if (home(group).route.tier == Tier::disk) return false;
      if (parts_.collective->size() > 1) updates(group).await(group);
      return updates(group).is_current(group);
    };
    while (sent_ + 1 < segments() && binder().has_room() && std::ranges::all_of(groups(sent_ + 1), is_ready))
      binder().send(groups(++sent_));
  }

  /// Starts reading the next group on disk, unless its update is still under way.
  void read_ahead() {
    if (parts_.buffers->disk_weight_slots.empty()) return;
    const Groups& all = *parts_.groups;
    const Index lowest =
        std::max<Index>(parts_.options->table ? 1 : 0, direction_.backward ? all.lowest_trained_tile() : 0);
    for (Index i = tile_; (i == tile_ || i >= lowest) && i < all.tiles(); i += direction_.backward ? -1 : 1) {
      for (const Group& group : all.of(i)) {
        if (home(group).route.tier != Tier::disk || (i == tile_ && group.kind.segment <= current_)) continue;
        if (updates(group).is_current(group) && !binder().holds(group))
          binder().disk().prefetch(home(group).storage.weights);
        return;
      }
    }
  }

  PassParts<B> parts_;
  GroupUpdates<B>* updates_;
  const TableRows* rows_;
  Index tile_;
  Direction direction_;
  int current_ = 0;  // The last segment that was bound,
  int sent_ = 0;     // and the last that is on its way.
  std::exception_ptr failure_;
  typename Tile<const T>::Lender lend_weights_ = [this](int n) {
    return lend(n), weights_of(layout(), groups(n));
  };
  Tile<float>::Lender lend_grads_ = [this](int n) { return lend(n), grads_of(layout(), groups(n)); };
};

}  // namespace detail
}  // namespace megatrain
