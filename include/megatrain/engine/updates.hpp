// What the streamed passes ask of whatever applies their gradients, and the part that all such share.
#pragma once

#include <cmath>
#include <cstddef>
#include <vector>

#include "megatrain/engine/gradient_drain.hpp"
#include "megatrain/engine/row_selection.hpp"
#include "megatrain/engine/weight_binder.hpp"

namespace megatrain {

struct StepOutcome {
  double grad_norm = 0;  ///< Before clipping.
  /// With clipping, all tiles or, if the norm is not finite, none. Without, those that backward had passed
  /// before the first gradient that was not finite.
  Index updated_tiles = 0;
  Index tiles = 0;
  TimeSplit time{};

  [[nodiscard]] bool skipped() const { return updated_tiles < tiles; }
};

namespace detail {

/// What updates work with. All of it must outlive them.
template <Backend B>
struct PassParts {
  B* backend;
  TimedPipeline<B>* pipeline;
  WeightBinder<B>* weights;
  const PassBuffers* buffers;
  const DiskArena* disk;
  ParameterStore* store;
  const StreamingOptions* options;
};

/// A tile's visit calls `await_tile`, binds, calls `after_binding`, and works. In backward, it then calls
/// `before_release`, releases the weights, and calls `accept`.
template <Backend B>
class Updates {
 public:
  using Finished = typename GradientDrain<B>::Finished;

  explicit Updates(const PassParts<B>& parts)
      : parts_(parts), drain_(*parts.backend, *parts.pipeline, *parts.buffers, *parts.disk) {}

  Updates(const Updates&) = delete;
  Updates& operator=(const Updates&) = delete;
  virtual ~Updates() = default;

  void begin_step(double learning_rate) {
    learning_rate_ = learning_rate;
    drain_.begin_step();
  }

  /// Whether `await_tile` would return at once.
  virtual bool is_current(Index /*tile*/) { return true; }
  /// Blocks until a tile's weights may be bound.
  virtual void await_tile(Index /*tile*/) {}
  /// Blocks until these rows of the streamed table are current. The others follow all other tiles.
  virtual void await_rows(const RowSelection& /*rows*/) {}
  /// Once the pipeline has drained too, all weights are current where they lie.
  virtual void await_all() = 0;

  virtual void after_binding(Index /*tile*/) {}
  virtual void before_release(const Finished& /*gradient*/) {}
  /// Takes the gradient that a tile's backward pass has left in its sum.
  virtual void accept(const Finished& gradient) = 0;

  /// Waits for the last gradient, and starts the updates that needed it. `rows` are the step's table rows.
  StepOutcome end_step(const RowSelection& rows) {
    drain_.fetch_squares();
    pipeline().await_download();
    pipeline().drain();
    StepOutcome outcome{.grad_norm = std::sqrt(buffers().host_squares[store().tiles()]),
                        .tiles = store().tiles()};
    const auto scale =
        static_cast<float>(clips() ? lesser(parts_.options->clip / (outcome.grad_norm + 1e-6), 1.0) : 1);
    for (Index i = 0; i < store().tiles(); ++i) {
      if (!std::isfinite(clips() ? outcome.grad_norm : buffers().host_squares[i])) continue;
      start(i, scale, rows);
      parts_.store->set_updates(i, store().updates(i) + 1);
      ++outcome.updated_tiles;
    }
    return outcome;
  }

  virtual std::vector<UpdateRecord> take_records() { return {}; }

 protected:
  /// At the end of a step: starts a tile's update, unless backward has done so.
  virtual void start(Index tile, float scale, const RowSelection& rows) = 0;

  /// This step's update of a tile.
  [[nodiscard]] Update update_of(Index i, View<std::byte> gradient, float scale) const {
    const Index step = store().updates(i) + 1;
    const bool is_rows = i == 0 && buffers().streams_rows;
    return {.tile = store().storage(i),
            .spans = spans_of(store().layout(i)),
            .gradient = gradient,
            .gradient_type = buffers().gradient_type,
            .gradient_scale = scale,
            .learning_rate = learning_rate_,
            .step = step,
            .random = Random(parts_.options->seed).fork("rounding").fork(step).fork(i),
            .site = is_rows ? UpdateSite::host : PassBuffers::placement(*parts_.options, i).update,
            .label = i};
  }

  TimedPipeline<B>& pipeline() { return *parts_.pipeline; }
  WeightBinder<B>& binder() { return *parts_.weights; }
  GradientDrain<B>& drain() { return drain_; }
  [[nodiscard]] const PassBuffers& buffers() const { return *parts_.buffers; }
  [[nodiscard]] const ParameterStore& store() const { return *parts_.store; }
  [[nodiscard]] bool clips() const { return parts_.options->clip > 0; }

 private:
  PassParts<B> parts_;
  GradientDrain<B> drain_;
  double learning_rate_ = 0;
};

}  // namespace detail
}  // namespace megatrain
