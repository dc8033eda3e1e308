// The streamed passes, for a training loop of your own: "for each tile, with its weights on the device, call
// this". The ready `Trainer` is such a loop.
//
// The passes own the weights, the gradients, the optimizer's state, and the streams and buffers that move
// them. All of that is allocated by the constructor. The activations and the loss are the caller's, and
// memory that the callbacks use must outlive the passes. One step looks like this:
//
//   passes.begin_step(learning_rate);
//   passes.forward(0, n, [&](const BoundTile<T>& tile) { /* read tile.weights */ });
//   passes.backward(0, n, [&](const BoundTile<T>& tile) { /* add to tile.grads */ });
//   passes.end_step();
//
// The callbacks only queue work, on `stream()`. So the host runs a few tiles ahead of the device, and a
// tile's upload is queued while the tiles before it are still being computed. A streamed tile's weights cross
// the link once in each pass, and its gradient once.
//
// With a collective, the passes own one rank's shard of everything. All ranks then make the same calls with
// the same options, each with data of its own, and an update applies the sum of their gradients.
//
// After a failure in a pass or an update, the state is partly updated, and all further work is refused.
//
// To see how they work, read streaming/groups.hpp and streaming/routes.hpp for what is moved where, then
// tile_visit.hpp for the order of the work, and updates/updater.hpp for the optimizer's place in it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <exception>
#include <functional>
#include <utility>
#include <vector>

#include "megatrain/engine/streaming/idle_memory_loan.hpp"
#include "megatrain/engine/tile_visit.hpp"
#include "megatrain/memory/owned_buffers.hpp"

namespace megatrain {
namespace detail {

/// Gives the engine what users of the passes do not need.
struct PassAccess {
  /// The trainer enters its own copies and waits in this timeline.
  template <class Passes>
  static auto& timed_pipeline(Passes& passes) {
    return passes.pipeline_;
  }

  /// Generation reads the stored weights through these two.
  template <class Passes>
  static const auto& context(Passes& passes) {
    return passes.context_;
  }
  template <class Passes>
  static auto& disk_ring(Passes& passes) {
    return passes.binder_.disk();
  }
};

/// The whole of `StreamedPasses` but for the type of their optimizer. This class, and all code that takes a
/// reference to it, is compiled once for all optimizers.
template <Backend B, Scalar T>
class StreamedPassesBase {
 public:
  /// `layouts` has one entry for each tile. The backend and the collective must outlive the passes.
  template <class O>
  StreamedPassesBase(B& backend, const std::vector<Layout>& layouts, const O& optimizer,
                     StreamingOptions options, AnyCollective<typename B::Stream> collective)
      : collective_(std::move(collective)),
        options_(checked(layouts, std::move(options))),
        groups_(make_groups(layouts, StateFormat::of(optimizer, dtype_of<T>))),
        buffers_(backend, options_.disk, groups_, options_),
        store_(make_store(backend, layouts)),
        pipeline_(backend, options_.trace),
        context_{backend, collective_, options_, groups_, *buffers_, buffers_.disk(), store_, pipeline_},
        table_rows_(*buffers_, groups_.table(), layouts.front(), options_, collective_.rank()),
        binder_(context_, table_rows_),
        expander_(context_, binder_),
        updates_(context_, table_rows_, binder_, optimizer),
        pacer_(backend, host_lead(), options_.progress),
        backward_calls_(layouts.size()) {
    if (options_.initialize) store_.initialize(options_.seed, options_.threads);
  }

  /// The stream on which callbacks queue their work.
  [[nodiscard]] typename B::Stream& stream() { return pipeline_.compute; }
  /// That stream and the two beside it, for copies of your own that should overlap with computing.
  [[nodiscard]] StreamPipeline<B>& pipeline() { return pipeline_; }

  /// Finishes all work and all updates. The caller may then read and write the store until the next pass.
  ParameterStore& parameters() {
    require_outside_step("parameters");
    busy_ = true;
    updates_.finish_updates();
    synchronize();
    binder_.disk().flush();
    expander_.forget();
    busy_ = false;
    return store_;
  }

  /// If there is a table, names the ids that the passes will look up from here to the end of the step. They
  /// must be those of all ranks and of all waves, so this is refused after a step's first backward call.
  void select_rows(HostView<const Token> ids) {
    require(!busy_, "select_rows: a pass is under way, or earlier work has failed");
    // The gradients of all waves add up row by row, in the order of one selection.
    require(waves_ == 0 || std::ranges::max(backward_calls_) == 0,
            "select_rows: the step has had a backward call; select the ids of all its waves at once, "
            "before the first");
    if (!table_route().by_rows) return;
    table_rows_.select(ids);
    binder_.drop_cache();
    // The host waits for the update of these rows, and for the upload of the last selection, whose buffer it
    // is about to overwrite.
    updates_.updater_of(groups_.table()).wait_for_rows(table_rows_.selection());
    pipeline_.mark_upload_wait();
    pipeline_.upload.synchronize();
    table_rows_.gather();
  }

  /// The row of a selected id in the table's bound weights.
  [[nodiscard]] Token weight_row(Token id) const {
    return table_route().by_rows ? table_rows_.selection().place(id) : id;
  }
  /// The row of a selected id in the table's bound gradient.
  [[nodiscard]] Token gradient_row(Token id) const {
    return table_route().compact_gradient ? table_rows_.selection().place(id) : id;
  }

  /// Starts a step. Each tile that is not wholly frozen must then get exactly `waves` backward calls. A tied
  /// table must get each of them after the tile that it is tied to.
  void begin_step(double learning_rate, Index waves = 1) {
    require_outside_step("begin_step");
    require(groups_.training(), "a frozen model cannot be trained");
    require(std::isfinite(learning_rate) && learning_rate >= 0, "the learning rate cannot be ",
            learning_rate);
    require(waves >= 1 && waves <= options_.waves, "a step can have 1 to ", options_.waves, " waves, not ",
            waves);
    waves_ = waves;
    std::fill(backward_calls_.begin(), backward_calls_.end(), 0);
    const Index backward_tiles = groups_.backward_tiles().count(groups_.tiles());
    pacer_.expect(waves * groups_.tiles(), waves * backward_tiles);
    busy_ = true;
    updates_.begin_step(learning_rate);
    busy_ = false;
  }

  /// Calls `body(BoundTile)` for the tiles from `first` to `last` - 1. This also works outside a step, for
  /// evaluation.
  template <class Body>
  void forward(Index first, Index last, Body body) {
    const Callback callback(std::ref(body));
    for (Index tile = first; tile < last; ++tile) visit(tile, /*backward=*/false, callback);
  }

  /// Calls `body(BoundTile)` for the tiles from `last` - 1 down to `first`, and takes each one's gradient.
  template <class Body>
  void backward(Index first, Index last, Body body) {
    const Callback callback(std::ref(body));
    for (Index tile = last - 1; tile >= first; --tile) visit(tile, /*backward=*/true, callback);
  }

  /// Queues the sum of `values` over all ranks on `stream()`. It may not be called from a callback.
  void all_reduce(DeviceView<float> values) {
    require(!busy_, "all_reduce: a pass is under way, or earlier work has failed");
    busy_ = true;
    updates_.all_reduce(values);
    busy_ = false;
  }

  /// Returns when the gradient's norm is known and `stream()` is idle. The updates go on in the background,
  /// and later passes wait for them tile by tile.
  StepOutcome end_step() {
    require(waves_ > 0 && !busy_, "end_step: no step is under way, or it has failed");
    for (const Group& group : groups_.all()) {
      const Index calls = view_of(backward_calls_)[group.tile];
      require(calls == waves_ || !group.trained(), "end_step: tile ", group.tile, " had ", calls, " of its ",
              waves_, " backward calls");
    }
    busy_ = true;
    binder_.drop_cache();
    StepOutcome outcome = updates_.end_step();
    if (!options_.overlap_updates) updates_.finish_updates();
    pipeline_.mark_idle();
    pipeline_.compute.synchronize();  // Otherwise the last wait would count towards the next step.
    outcome.time = pipeline_.take_split();
    waves_ = 0;
    pacer_.expect(0, 0);
    busy_ = false;
    return outcome;
  }

  /// Waits for the passes that were queued outside a step. Returns where their time went, which counts
  /// towards no step.
  TimeSplit synchronize() {
    binder_.drop_cache();
    if (options_.shares_working_memory) expander_.forget();
    pipeline_.mark_idle();
    pipeline_.drain();
    return pipeline_.take_split();
  }

  /// Waits until the streams are done with `StreamingOptions::working_memory`, and refuses all work until the
  /// loan ends. Updates on the host go on meanwhile.
  IdleMemoryLoan lend_working_memory() {
    require_outside_step("lend_working_memory");
    busy_ = true;
    // A tensor optimizer's deferred updates need the rings, and their gradients may lie on the device.
    if (groups_.has_tensor_optimizer()) updates_.finish_updates();
    synchronize();
    expander_.forget();
    is_lent_ = true;
    return IdleMemoryLoan([this] { take_back_working_memory(); });
  }

  /// Throws InvalidArgument while the working memory is lent. If the device failed during a loan, this throws
  /// that error.
  void require_not_lent() const {
    if (loan_failure_) std::rethrow_exception(loan_failure_);
    require(!is_lent_, "the trainer's memory is lent, as to a Decoder, which must be destroyed first");
  }

  /// What the streams and the optimizer's workers did since the last call, if `trace` is on.
  std::vector<TimelineSpan> take_timeline() {
    std::vector<TimelineSpan> spans = pipeline_.take_spans();
    for (TimelineSpan& span : updates_.take_spans()) spans.push_back(std::move(span));
    return spans;
  }

 private:
  friend struct PassAccess;
  using Callback = std::function<void(const BoundTile<T>&)>;

  static StreamingOptions checked(const std::vector<Layout>& layouts, StreamingOptions options) {
    check_streaming(layouts, options);
    return options;
  }

  /// A missing kernel is reported here, before the weights are allocated.
  [[nodiscard]] Groups make_groups(const std::vector<Layout>& layouts,
                                   std::vector<StateFormat> formats) const {
    Groups groups(layouts, std::move(formats), collective_.size(), options_.table.has_value());
    require_expansion_kernels<typename B::Stream>(groups);
    return groups;
  }

  ParameterStore make_store(B& backend, const std::vector<Layout>& layouts) const {
    std::vector<TileStorage> storages;
    std::vector<std::vector<DeviceView<float>>> tensor_states;
    Sharding sharding{collective_.others()};
    for (const Group& group : groups_.all()) {
      storages.push_back(buffers_->weights.storage[group]);
      tensor_states.push_back(buffers_->state_by_tensor(group));
      sharding.groups.push_back(group.shards);
    }
    return {backend, layouts, std::move(storages), tensor_states, std::move(sharding)};
  }

  /// How many visits the host may queue ahead of the device. The plans for a tensor optimizer put resident
  /// tiles between the streamed ones, so an upload must be queued several tiles earlier.
  [[nodiscard]] int host_lead() const {
    const int lead = std::max(options_.ring_depth, 2);
    return groups_.has_tensor_optimizer() ? 3 * lead : lead;
  }

  [[nodiscard]] const Route& table_route() const { return context_.route(groups_.table()); }

  /// The gradient sums must be all zeros again. After a failure here, the passes stay busy for good.
  void take_back_working_memory() noexcept {
    is_lent_ = false;
    try {
      if (!options_.working_memory.empty())
        zero(pipeline_.compute, options_.working_memory.first(buffers_->working_bytes));
      pipeline_.drain();
      busy_ = false;
    } catch (...) {
      loan_failure_ = std::current_exception();
    }
  }

  void require_outside_step(const char* call) const {
    require_not_lent();
    require(waves_ == 0 && !busy_, call, ": a step is under way, or earlier work has failed");
  }

  void visit(Index tile, bool backward, const Callback& callback) {
    require(!busy_, "a pass is under way, or earlier work has failed");
    require(tile >= 0 && tile < groups_.tiles(), "there is no tile ", tile, " among ", groups_.tiles());
    Index& backward_calls = view_of(backward_calls_)[tile];
    if (waves_ > 0) {
      require(backward_calls < waves_, "tile ", tile, " has had its last backward call of this step");
    } else {
      require(!backward, "tile ", tile, ": backward needs begin_step");
    }

    busy_ = true;
    if (backward) ++backward_calls;
    // Where weights are cached, all waves add to the same sums, and only the last wave drains them.
    const bool last_wave = backward_calls == waves_;
    const VisitKind kind{.backward = backward,
                         .drains = backward && (last_wave || !options_.holds),
                         .first_wave = backward_calls == 1 || options_.holds,
                         .last_wave = last_wave};
    const VisitContext<B> context{context_, table_rows_, binder_, expander_, updates_, pacer_};
    TileVisit<B>(context, tile, kind).run([&](const UntypedTile& untyped) {
      const TypedTile<T> typed(untyped);
      callback(typed.views());
    });
    pipeline_.read_passed_events();
    busy_ = false;
  }

  // Members are destroyed from the last to the first, so threads and streams end before their memory does.
  AnyCollective<typename B::Stream> collective_;
  StreamingOptions options_;
  Groups groups_;
  OwnedBuffers<B, PassBuffers> buffers_;
  ParameterStore store_;
  TimedPipeline<B> pipeline_;
  PassContext<B> context_;
  TableRows table_rows_;
  WeightBinder<B> binder_;
  WeightExpander<B> expander_;
  UpdateCoordinator<B> updates_;
  Pacer<B> pacer_;
  std::vector<Index> backward_calls_;  // How many each tile has had in this step.
  Index waves_ = 0;                    // The waves of the step that is under way, and 0 outside a step.
  // An exception leaves this set, so that half-done work is never repeated or handed out.
  bool busy_ = false;
  bool is_lent_ = false;
  std::exception_ptr loan_failure_;  // The end of a loan cannot throw, so the next call does.
};

}  // namespace detail

/// The streamed passes on backend `B`, with optimizer `O`, for layers that compute in `T`. The top of this
/// file describes them, and the base class above has their public functions.
///
///   StreamedPasses<CpuBackend, AdamW, float> passes(backend, layouts, AdamW{}, {.clip = 1});
template <detail::CheckedBackend B, detail::CheckedOptimizer O, Scalar T = bf16>
class StreamedPasses : public detail::StreamedPassesBase<B, T> {
 public:
  StreamedPasses(B& backend, const std::vector<Layout>& layouts, const O& optimizer,
                 StreamingOptions options = {}, AnyCollective<typename B::Stream> collective = {})
      : detail::StreamedPassesBase<B, T>(backend, layouts, optimizer, std::move(options),
                                         std::move(collective)) {}
};

}  // namespace megatrain
