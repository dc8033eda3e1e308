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
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/engine/pacer.hpp"
#include "megatrain/engine/table_rows.hpp"
#include "megatrain/engine/tensor_updates.hpp"
#include "megatrain/engine/update_schedule.hpp"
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
  Tile<const T> weights{};     ///< For a table, only in the forward pass.
  Tile<float> grads{};         ///< In the backward pass: zero at first, to be added to.
  Matrix<const T> table{};     ///< For the tile that the table is tied to,
  Matrix<float> table_grad{};  ///< and in the backward pass.
};

/// Owns the weights, the optimizer's state, and all that moves them.
/// Memory that callbacks use must outlive it. After a failure in a pass or an update it refuses all work.
template <detail::CheckedBackend B, detail::CheckedOptimizer O, Scalar T = bf16>
class StreamedPasses {
 public:
  StreamedPasses(B& backend, const std::vector<Layout>& layouts, const O& optimizer,
                 StreamingOptions options = {})
      : options_((detail::check_streaming(layouts, options), std::move(options))),
        format_(detail::StateFormat::of(optimizer, dtype_of<T>)),
        buffers_(backend, options_.disk, layouts, format_, options_),
        store_(backend, layouts, buffers_->tiles, buffers_->tensor_states),
        pipeline_(backend, options_.trace),
        weights_(backend, pipeline_, *buffers_, buffers_.disk(), options_.ring_depth),
        updates_(detail::with_optimizer(
            optimizer, [&](const auto& chosen) { return this->make_updates(backend, chosen); })),
        rows_(*buffers_, layouts[0], options_),
        // Where resident tiles lie between streamed ones, an upload must be queued several tiles early.
        pacer_(backend, std::max(options_.ring_depth, 2) * (format_.per_tensor() ? 3 : 1), options_.progress),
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
    updates_->await_all();
    synchronize();
    weights_.disk().flush();
    busy_ = false;
    return store_;
  }

  /// With a table: names the ids that the passes will look up, from here to the end of the step.
  void select_rows(HostView<const Token> ids) {
    detail::require(!busy_, "select_rows: a pass is under way, or earlier work has failed");
    if (!buffers_->streams_rows) return;
    rows_.select(ids);
    updates_->await_rows(rows_.selection());
    pipeline_.await_upload();
    pipeline_.upload.synchronize();  // The last selection may still be on its way.
    rows_.gather();
  }

  /// Where a selected id lies in the table's bound weights, and in its bound gradients.
  [[nodiscard]] Token weight_row(Token id) const {
    return buffers_->streams_rows ? rows_.selection().place(id) : id;
  }
  [[nodiscard]] Token gradient_row(Token id) const {
    return buffers_->compact_gradient ? rows_.selection().place(id) : id;
  }

  /// Each tile must then get exactly `waves` backward calls, a tied table after the tile it is tied to.
  void begin_step(double learning_rate, Index waves = 1) {
    check_idle("begin_step");
    detail::require(format_.training, "a frozen model cannot be trained");
    detail::require(std::isfinite(learning_rate) && learning_rate >= 0, "the learning rate cannot be ",
                    learning_rate);
    detail::require(waves >= 1 && waves <= options_.waves, "a step can have 1 to ", options_.waves,
                    " waves, not ", waves);
    waves_ = waves;
    std::fill(waves_done_.begin(), waves_done_.end(), 0);
    pacer_.expect(waves * store_.tiles());
    busy_ = true;
    updates_->begin_step(learning_rate);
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
    for (std::size_t i = 0; i < waves_done_.size(); ++i) {
      detail::require(waves_done_[i] == waves_, "end_step: tile ", i, " had ", waves_done_[i], " of its ",
                      waves_, " backward calls");
    }
    busy_ = true;
    StepOutcome outcome = updates_->end_step(rows_.selection());
    if (!options_.overlap_updates) updates_->await_all();
    pipeline_.idle();
    pipeline_.compute.synchronize();  // Or the last wait would count towards the next step.
    outcome.time = pipeline_.take_split();
    waves_ = 0;
    pacer_.expect(0);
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
    for (const UpdateRecord& r : updates_->take_records()) {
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

  template <class Chosen>
  std::unique_ptr<detail::Updates<B>> make_updates(B& backend, const Chosen& optimizer) {
    const detail::PassParts<B> parts{&backend,         &pipeline_, &weights_, &*buffers_,
                                     &buffers_.disk(), &store_,    &options_};
    if constexpr (TensorOptimizer<Chosen>) {
      return std::make_unique<detail::TensorUpdates<B, Chosen>>(parts, optimizer);
    } else {
      return std::make_unique<detail::UpdateSchedule<B, Chosen>>(parts, optimizer);
    }
  }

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
    const DeviceView<float> sum = backward ? bind_gradients(bound) : DeviceView<float>{};
    pipeline_.work(backward ? "backward" : "forward", i);
    body(std::as_const(bound));
    if (backward) ++waves_done;
    const typename detail::Updates<B>::Finished gradient{i, sum, waves_done == 1, waves_done == waves_};
    if (backward) updates_->before_release(gradient);
    weights_.release();
    pacer_.queued(pipeline_.compute, backward);
    read_ahead(i, backward ? -1 : 1);
    if (backward) updates_->accept(gradient);
    pipeline_.collect();
    busy_ = false;
  }

  /// Starts reading the next tile on disk in this direction, unless its update is still under way.
  void read_ahead(Index from, Index direction) {
    if (buffers_->disk_weight_slots.empty()) return;
    for (Index i = from + direction; i >= (options_.table ? 1 : 0) && i < store_.tiles(); i += direction) {
      if (store_.storage(i).tier != Tier::disk) continue;
      if (updates_->is_current(i)) weights_.disk().prefetch(store_.storage(i).weights);
      return;
    }
  }

  void bind_weights(BoundTile<T>& bound, bool backward) {
    const Index i = bound.index;
    const bool is_rows = i == 0 && buffers_->streams_rows;
    if (!is_rows || backward) updates_->await_tile(i);
    if (uses_table(i)) updates_->await_tile(0);
    if (i == 0 && options_.table && backward) return;

    weights_.bind(i, is_rows ? rows_.weights() : store_.storage(i).weights, uses_table(i));
    updates_->after_binding(i);
    bound.weights = {is_rows ? rows_.layout() : store_.layout(i), weights_.own().template as<const T>().data};
    if (uses_table(i))
      bound.table = Tile<const T>(store_.layout(0), weights_.table().template as<const T>().data)[0];
  }

  /// Returns the part of the sum that is the tile's own.
  DeviceView<float> bind_gradients(BoundTile<T>& bound) const {
    const Index i = bound.index;
    const bool compact = i == 0 && buffers_->compact_gradient;
    const auto sum = i == 0 && !buffers_->tied_sum.empty() ? buffers_->tied_sum : buffers_->sum;
    bound.grads = {compact ? rows_.layout() : store_.layout(i), sum.data};
    if (uses_table(i)) bound.table_grad = Tile<float>(store_.layout(0), buffers_->tied_sum.data)[0];
    return sum.first(compact ? rows_.size() : store_.layout(i).size());
  }

  // The order matters: threads and streams end before the memory that they work on.
  StreamingOptions options_;
  detail::StateFormat format_;
  detail::OwnedBuffers<B, detail::PassBuffers> buffers_;
  ParameterStore store_;
  detail::TimedPipeline<B> pipeline_;
  detail::WeightBinder<B> weights_;
  std::unique_ptr<detail::Updates<B>> updates_;
  detail::TableRows rows_;
  detail::Pacer<B> pacer_;
  std::vector<Index> waves_done_;
  Index waves_ = 0;    // 0 outside a step.
  bool busy_ = false;  // An exception leaves it set, so that half-made work is never repeated or handed out.
};

}  // namespace megatrain
