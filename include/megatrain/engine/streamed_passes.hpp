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
#include <string>
#include <utility>
#include <vector>

#include "megatrain/engine/streaming/pacer.hpp"
#include "megatrain/engine/tile_visit.hpp"
#include "megatrain/memory/owned_buffers.hpp"

namespace megatrain {
namespace detail {

/// Lets the trainer enter its own copies and waits in the passes' timeline.
struct PassAccess {
  template <class Passes>
  static auto& timed_pipeline(Passes& passes) {
    return passes.pipeline_;
  }
};

}  // namespace detail

/// Owns the weights, the optimizer's state, and all that moves them.
/// Memory that callbacks use must outlive it. After a failure in a pass or an update it refuses all work.
///
/// With a `collective`, it owns one rank's share of them. All ranks then make the same calls with the same
/// options, each callback on data of its own, and an update takes the sum of their gradients.
template <detail::CheckedBackend B, detail::CheckedOptimizer O, Scalar T = bf16>
class StreamedPasses {
 public:
  StreamedPasses(B& backend, const std::vector<Layout>& layouts, const O& optimizer,
                 StreamingOptions options = {}, AnyCollective<typename B::Stream> collective = {})
      : collective_(std::move(collective)),
        options_((detail::check_streaming(layouts, options), std::move(options))),
        groups_(layouts, detail::StateFormat::of(optimizer, dtype_of<T>), collective_.size(),
                options_.table.has_value()),
        buffers_(backend, options_.disk, groups_, options_),
        store_(make_store(backend, layouts)),
        pipeline_(backend, options_.trace),
        weights_(backend, pipeline_, *buffers_, buffers_.disk(), options_.ring_depth, collective_),
        parts_{&backend, &pipeline_, &weights_, &groups_, &*buffers_, &store_, &options_, &collective_},
        updates_(parts_, buffers_.disk(), optimizer),
        rows_(*buffers_, groups_.table(), layouts.front(), options_, collective_.rank()),
        // Where resident tiles lie between streamed ones, an upload must be queued several tiles early.
        pacer_(backend, std::max(options_.ring_depth, 2) * (groups_.has_tensor_optimizer() ? 3 : 1),
               options_.progress),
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

  /// With a table: names the ids that the passes will look up, from here to the end of the step. Those of
  /// all ranks, if there are several, and of all waves: it is refused after a step's first backward call.
  void select_rows(HostView<const Token> ids) {
    detail::require(!busy_, "select_rows: a pass is under way, or earlier work has failed");
    // The gradients of all waves add up row by row, in the order of one selection.
    detail::require(waves_ == 0 || std::ranges::max(waves_done_) == 0,
                    "select_rows: the step has had a backward call; select the ids of all its waves at once, "
                    "before the first");
    if (!table_route().by_rows) return;
    rows_.select(ids);
    weights_.let_go();
    updates_[groups_.table()].await_rows(rows_.selection());
    pipeline_.mark_upload_wait();
    pipeline_.upload.synchronize();  // The last selection may still be on its way.
    rows_.gather();
  }

  /// Where a selected id lies in the table's bound weights, and in its bound gradients.
  [[nodiscard]] Token weight_row(Token id) const {
    return table_route().by_rows ? rows_.selection().place(id) : id;
  }
  [[nodiscard]] Token gradient_row(Token id) const {
    return table_route().compact_gradient ? rows_.selection().place(id) : id;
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

  /// Between callbacks: queues the sum of `values` over all ranks on `stream()`.
  void all_reduce(DeviceView<float> values) {
    detail::require(!busy_, "all_reduce: a pass is under way, or earlier work has failed");
    busy_ = true;
    updates_.all_reduce(values);
    busy_ = false;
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
    weights_.let_go();
    StepOutcome outcome = updates_.end_step(rows_.selection());
    if (!options_.overlap_updates) updates_.settle();
    pipeline_.mark_idle();
    pipeline_.compute.synchronize();  // Or the last wait would count towards the next step.
    outcome.time = pipeline_.take_split();
    waves_ = 0;
    pacer_.expect(0, 0);
    busy_ = false;
    return outcome;
  }

  /// Waits for the passes queued outside a step.
  void synchronize() {
    weights_.let_go();
    pipeline_.mark_idle();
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
    Sharding sharding{collective_.others()};
    for (const detail::Group& group : groups_.all()) {
      sharding.groups.push_back(group.shards);
      storages.push_back((*buffers_)[group].storage);
      states.push_back((*buffers_)[group].tensor_states(group));
    }
    return {backend, layouts, std::move(storages), states, std::move(sharding)};
  }

  [[nodiscard]] const detail::Route& table_route() const { return buffers_->table().route; }

  void check_idle(const char* call) const {
    detail::require(waves_ == 0 && !busy_, call, ": a step is under way, or earlier work has failed");
  }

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
    if (backward) ++waves_done;
    const bool last = waves_done == waves_;
    const detail::Direction direction{backward, backward && (last || !options_.holds),
                                      waves_done == 1 || options_.holds, last};
    detail::TileVisit<B, T>(parts_, updates_, rows_, i, direction).run(body, [&] {
      pacer_.queued(pipeline_.compute, backward);
    });
    pipeline_.collect();
    busy_ = false;
  }

  // The order matters: threads and streams end before the memory that they work on.
  AnyCollective<typename B::Stream> collective_;
  StreamingOptions options_;
  detail::Groups groups_;
  detail::OwnedBuffers<B, detail::PassBuffers> buffers_;
  ParameterStore store_;
  detail::TimedPipeline<B> pipeline_;
  detail::WeightBinder<B> weights_;
  detail::PassParts<B> parts_;
  detail::GroupUpdates<B> updates_;
  detail::TableRows rows_;
  detail::Pacer<B> pacer_;
  std::vector<Index> waves_done_;
  Index waves_ = 0;    // 0 outside a step.
  bool busy_ = false;  // An exception leaves it set, so that half-made work is never repeated or handed out.
};

}  // namespace megatrain
