// Streamed passes, for a loop of your own: "for each tile, with its weights on the device, call this".
//
//   passes.begin_step(learning_rate);
//   passes.forward(0, n, [&](const BoundTile<T>& tile) { ... });
//   passes.backward(0, n, [&](const BoundTile<T>& tile) { ... });
//   passes.end_step();
//
// The callbacks queue work on `stream()`. The host runs a few tiles ahead of the device, which is
// all the prefetching there is: a tile's upload is queued while the tiles before it are still being computed.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/engine/group_updates.hpp"
#include "megatrain/engine/pacer.hpp"
#include "megatrain/engine/table_rows.hpp"
#include "megatrain/memory/owned_buffers.hpp"

namespace megatrain {
namespace detail {

/// Lets the trainer enter its own copies and waits in the passes' timeline.
struct PassAccess {
  template <class Passes>
  static auto& timed(Passes& passes) {
    return passes.pipeline_;
  }
};

}  // namespace detail

/// A tile on the device, for the length of one callback.
template <Scalar T>
struct BoundTile {
  Index index = 0;
  Tile<const T> weights{};  ///< For a table, only in the forward pass.
  Tile<float> grads{};      ///< In the backward pass: zero at first, to be added to. Frozen ones are empty.
  Matrix<const T> table{};  ///< For the tile that the table is tied to,
  Matrix<float> table_grad{};  ///< and in the backward pass, unless it is frozen.
};

/// Owns the weights, the optimizer's state, and all that moves them.
/// Memory that callbacks use must outlive it. After a failure in a pass or an update it refuses all work.
template <detail::CheckedBackend B, detail::CheckedOptimizer O, Scalar T = bf16>
class StreamedPasses {
 public:
  StreamedPasses(B& backend, const std::vector<Layout>& layouts, const O& optimizer,
                 StreamingOptions options = {})
      : options_((detail::check_streaming(layouts, options), std::move(options))),
        groups_(layouts, detail::StateFormat::of(optimizer, dtype_of<T>)),
        buffers_(backend, options_.disk, groups_, options_),
        store_(make_store(backend, layouts)),
        pipeline_(backend, options_.trace),
        weights_(backend, pipeline_, *buffers_, buffers_.disk(), options_.ring_depth),
        updates_({&backend, &pipeline_, &weights_, &groups_, &*buffers_, &store_, &options_}, buffers_.disk(),
                 optimizer),
        rows_(*buffers_, layouts[0], options_),
        // Where resident tiles lie between streamed ones, an upload must be queued several tiles early.
        pacer_(backend, std::max(options_.ring_depth, 2) * (groups_.per_tensor() ? 3 : 1), options_.progress),
        waves_done_(layouts.size()) {
    if (options_.initialize) store_.initialize(options_.seed, options_.threads);
  }

  /// Where callbacks queue their work.
  [[nodiscard]] typename B::Stream& stream() { return pipeline_.compute; }
  /// That stream and the two beside it, for copies of your own that should overlap with computing.
  [[nodiscard]] StreamPipeline<B>& pipeline() { return pipeline_; }

  /// Finishes all work and all updates. The store is then the caller's until the next pass.
  ParameterStore& parameters() {
    check_idle("parameters");
    busy_ = true;
    updates_.settle();
    synchronize();
    weights_.disk().flush();
    busy_ = false;
    return store_;
  }

  /// With a table: names the ids that the passes will look up, from here to the end of the step.
  void select_rows(HostView<const Token> ids) {
    detail::require(!busy_, "select_rows: a pass is under way, or earlier work has failed");
    if (!table_route().rows) return;
    rows_.select(ids);
    updates_[groups_.table()].await_rows(rows_.selection());
    pipeline_.await_upload();
    pipeline_.upload.synchronize();  // The last selection may still be on its way.
    rows_.gather();
  }

  /// Where a selected id lies in the table's bound weights, and in its bound gradients.
  [[nodiscard]] Token weight_row(Token id) const {
    return table_route().rows ? rows_.selection().place(id) : id;
  }
  [[nodiscard]] Token gradient_row(Token id) const {
    return table_route().compact ? rows_.selection().place(id) : id;
  }

  /// Each tile that is not wholly frozen must then get exactly `waves` backward calls, a tied table after the
  /// tile it is tied to.
  void begin_step(double learning_rate, Index waves = 1) {
    check_idle("begin_step");
    detail::require(groups_.training(), "a frozen model cannot be trained");
    detail::require(std::isfinite(learning_rate) && learning_rate >= 0, "the learning rate cannot be ",
                    learning_rate);
    detail::require(waves >= 1 && waves <= options_.waves, "a step can have 1 to ", options_.waves,
                    " waves, not ", waves);
    waves_ = waves;
    std::fill(waves_done_.begin(), waves_done_.end(), 0);
    pacer_.expect(waves * store_.tiles(), waves * (store_.tiles() - groups_.lowest_trained_tile()));
    busy_ = true;
    updates_.begin_step(learning_rate);
    busy_ = false;
  }

  /// Calls `body` for tiles `first` to `last` - 1. It works outside a step too, for evaluation.
  template <class Body>
  void forward(Index first, Index last, Body body) {
    for (Index i = first; i < last; ++i) visit(i, false, body);
  }

  /// Calls `body` for tiles `last` - 1 down to `first`, and takes each one's gradient.
  template <class Body>
  void backward(Index first, Index last, Body body) {
    for (Index i = last - 1; i >= first; --i) visit(i, true, body);
  }

  /// Returns when the norm is known. The updates go on in the background, and later passes wait for them.
  StepOutcome end_step() {
    detail::require(waves_ > 0 && !busy_, "end_step: no step is under way, or it has failed");
    for (const detail::Group& group : groups_.all()) {
      const Index done = waves_done_[static_cast<std::size_t>(group.tile)];
      detail::require(done == waves_ || !group.trained(), "end_step: tile ", group.tile, " had ", done,
                      " of its ", waves_, " backward calls");
    }
    busy_ = true;
    StepOutcome outcome = updates_.end_step(rows_.selection());
    if (!options_.overlap_updates) updates_.settle();
    pipeline_.idle();
    pipeline_.compute.synchronize();  // Or the last wait would count towards the next step.
    outcome.time = pipeline_.take_split();
    waves_ = 0;
    pacer_.expect(0, 0);
    busy_ = false;
    return outcome;
  }

  /// Waits for the passes queued outside a step.
  void synchronize() {
    pipeline_.idle();
    pipeline_.drain();
    pipeline_.take_split();
  }

  /// What the streams and the optimizer's workers did since the last call, if `trace` is on.
  std::vector<TimelineSpan> take_timeline() {
    std::vector<TimelineSpan> spans = pipeline_.take_spans();
    for (const UpdateRecord& r : updates_.take_records()) {
      spans.push_back({detail::concat("optimizer ",
                                      r.kind == Tier::host   ? "thread "
                                      : r.kind == Tier::disk ? "disk lane "
                                                             : "GPU lane ",
                                      r.worker),
                       detail::concat("update ", r.label), r.begin, r.end});
    }
    return spans;
  }

 private:
  friend struct detail::PassAccess;

  ParameterStore make_store(B& backend, const std::vector<Layout>& layouts) const {
    std::vector<TileStorage> storages;
    std::vector<std::vector<DeviceView<float>>> states;
    for (const auto& home : buffers_->homes) {
      storages.push_back(home.storage);
      states.push_back(home.tensor_states);
    }
    return {backend, layouts, std::move(storages), states};
  }

  [[nodiscard]] const detail::Route& table_route() const { return buffers_->table().route; }

  void check_idle(const char* call) const {
    detail::require(waves_ == 0 && !busy_, call, ": a step is under way, or earlier work has failed");
  }

  [[nodiscard]] bool uses_table(Index i) const { return options_.table && options_.table->tied_to == i; }

  template <class Body>
  void visit(Index i, bool backward, Body& body) {
    detail::require(!busy_, "a pass is under way, or earlier work has failed");
    detail::require(i >= 0 && i < store_.tiles(), "there is no tile ", i, " among ", store_.tiles());
    Index& waves_done = waves_done_[static_cast<std::size_t>(i)];
    detail::require(
        waves_ > 0 ? waves_done < waves_ : !backward, "tile ", i,
        waves_ > 0 ? " has had its last backward call of this step" : ": backward needs begin_step");
    busy_ = true;
    pacer_.await_turn();

    BoundTile<T> bound{.index = i};
    bind_weights(bound, backward);
    if (backward) bind_gradients(bound);
    pipeline_.work(backward ? "backward" : "forward", i);
    body(std::as_const(bound));
    if (backward) ++waves_done;
    const auto finished = [&](const detail::Group& group) {
      return detail::Finished{&group, sum_of(group), waves_done == 1, waves_done == waves_};
    };
    const auto with_gradients = backward ? groups_.of(i) : std::span<const detail::Group>{};
    for (const detail::Group& group : with_gradients) updates_[group].before_release(finished(group));
    weights_.release();
    pacer_.queued(pipeline_.compute, backward);
    read_ahead(i, backward ? -1 : 1);
    for (const detail::Group& group : with_gradients) updates_[group].accept(finished(group));
    pipeline_.collect();
    busy_ = false;
  }

  /// Starts reading the next group on disk in this direction, unless its update is still under way.
  void read_ahead(Index from, Index direction) {
    if (buffers_->disk_weight_slots.empty()) return;
    const Index lowest =
        std::max<Index>(options_.table ? 1 : 0, direction < 0 ? groups_.lowest_trained_tile() : 0);
    for (Index i = from + direction; i >= lowest && i < store_.tiles(); i += direction) {
      for (const detail::Group& group : groups_.of(i)) {
        const TileStorage& storage = (*buffers_)[group].storage;
        if (storage.tier != Tier::disk) continue;
        if (updates_[group].is_current(group)) weights_.disk().prefetch(storage.weights);
        return;
      }
    }
  }

  void bind_weights(BoundTile<T>& bound, bool backward) {
    const Index i = bound.index;
    const detail::Group& table = groups_.table();
    const bool is_rows = i == 0 && table_route().rows;
    for (const detail::Group& group : groups_.of(i)) {
      if (!is_rows || backward) updates_[group].await(group);
    }
    if (uses_table(i)) updates_[table].await(table);
    if (i == 0 && options_.table && backward) return;
    weights_.bind(groups_.of(i), rows_.weights(), uses_table(i) ? &table : nullptr);
    bound.weights = {is_rows ? rows_.layout() : store_.layout(i), nullptr};
    for (const detail::Group& group : groups_.of(i)) {
      updates_[group].after_binding(group);
      bound.weights.bind(group.part, weights_[group].template as<const T>().data);
    }
    if (uses_table(i))
      bound.table = Tile<const T>(table.layout, weights_[table].template as<const T>().data)[0];
  }

  void bind_gradients(BoundTile<T>& bound) const {
    const Index i = bound.index;
    bound.grads = {i == 0 && table_route().compact ? rows_.layout() : store_.layout(i), nullptr};
    for (const detail::Group& group : groups_.of(i)) bound.grads.bind(group.part, sum_of(group).data);
    if (uses_table(i))
      bound.table_grad = Tile<float>(groups_.table().layout, sum_of(groups_.table()).data)[0];
  }

  /// Where a group's gradient adds up. A tied table has a sum of its own, since two tiles add to it.
  [[nodiscard]] DeviceView<float> sum_of(const detail::Group& group) const {
    if (!group.trained()) return {};
    if (group.tile == 0 && !buffers_->tied_sum.empty()) return buffers_->tied_sum;
    return buffers_->sum.slice(group.sum_offset,
                               (*buffers_)[group].route.compact ? rows_.size() : group.size());
  }

  // The order matters: threads and streams end before the memory that they work on.
  StreamingOptions options_;
  detail::Groups groups_;
  detail::OwnedBuffers<B, detail::PassBuffers> buffers_;
  ParameterStore store_;
  detail::TimedPipeline<B> pipeline_;
  detail::WeightBinder<B> weights_;
  detail::GroupUpdates<B> updates_;
  detail::TableRows rows_;
  detail::Pacer<B> pacer_;
  std::vector<Index> waves_done_;
  Index waves_ = 0;    // 0 outside a step.
  bool busy_ = false;  // An exception leaves it set, so that half-made work is never repeated or handed out.
};

}  // namespace megatrain
