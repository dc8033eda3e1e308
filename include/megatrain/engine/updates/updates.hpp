// What the streamed passes ask of whatever applies one optimizer's gradients, and the part that all such
// share.
#pragma once

#include <cstddef>
#include <vector>

#include "megatrain/engine/streaming/gradient_drain.hpp"
#include "megatrain/engine/streaming/row_selection.hpp"
#include "megatrain/engine/streaming/weight_binder.hpp"

namespace megatrain {

struct StepOutcome {
  double grad_norm = 0;  ///< Before clipping.
  /// With clipping, all tiles or, if the norm is not finite, none. Without, those that backward had passed
  /// before the first gradient that was not finite. A frozen tile has nothing to miss.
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
  const Groups* groups;
  const PassBuffers* buffers;
  ParameterStore* store;
  const StreamingOptions* options;
  const AnyCollective<typename B::Stream>* collective;
  GradientDrain<B>* drain = nullptr;
  const double* learning_rate = nullptr;  // Of the step that is under way.
};

/// For each of its groups, a tile's visit calls `await`, binds, calls `after_binding`, and works. In
/// backward, it then calls `before_release`, releases the weights, and calls `accept`. This class itself does
/// nothing at any of those points, which is all that a frozen group needs.
template <Backend B>
class Updates {
 public:
  explicit Updates(const PassParts<B>& parts) : parts_(parts) {}
  Updates(const Updates&) = delete;
  Updates& operator=(const Updates&) = delete;
  virtual ~Updates() = default;

  /// Whether `await` would return at once.
  virtual bool is_current(const Group& /*group*/) { return true; }
  /// Blocks until a group's weights may be bound.
  virtual void await(const Group& /*group*/) {}
  /// Blocks until these rows of the streamed table are current. The others follow all other groups.
  virtual void await_rows(const RowSelection& /*rows*/) {}
  /// Once the pipeline has drained too, the group's weights are current where they lie.
  virtual void settle(const Group& group) { await(group); }
  /// After that: waits for what is still on its way to the disk.
  virtual void flush() {}

  virtual void after_binding(const Group& /*group*/) {}
  virtual void before_release(const Finished& /*gradient*/) {}
  /// Takes the gradient that a tile's backward pass has left in its sum.
  virtual void accept(const Finished& /*gradient*/) {}
  /// At the end of a step: starts a group's update, unless backward has done so. `rows` are the step's.
  virtual void start(const Group& /*group*/, float /*scale*/, const RowSelection& /*rows*/) {}

  virtual std::vector<UpdateRecord> take_records() { return {}; }

 protected:
  /// This step's update of this rank's share of a group.
  [[nodiscard]] Update update_of(const Group& group, View<std::byte> gradient, float scale) const {
    const Index step = parts_.store->updates(group.tile, group.index_in_tile) + 1;
    const Random random = Random(parts_.options->seed).fork("rounding").fork(step).fork(group.tile);
    return {.tile = home(group).storage,
            .spans = own_spans(group, spans_of(group.layout), group.shards),
            .gradient = gradient,
            .gradient_type = buffers().gradient_type,
            .gradient_scale = scale,
            .learning_rate = *parts_.learning_rate,
            .step = step,
            .random =
                group.index_in_tile == 0 ? random : random.fork(-static_cast<Index>(group.index_in_tile) - 1),
            .site = home(group).route.update,
            .label = group.tile,
            .first = group.shards.begin(parts_.collective->rank())};
  }

  [[nodiscard]] std::vector<UpdateSpan> own_spans(const Group& group, const std::vector<UpdateSpan>& spans,
                                                  const Shares& gradient) const {
    const int rank = parts_.collective->rank();
    return spans_within(spans, group.shards.begin(rank), group.shards.end(rank), gradient.begin(rank));
  }

  TimedPipeline<B>& pipeline() { return *parts_.pipeline; }
  WeightBinder<B>& binder() { return *parts_.weights; }
  GradientDrain<B>& drain() { return *parts_.drain; }
  [[nodiscard]] const Groups& groups() const { return *parts_.groups; }
  [[nodiscard]] const PassBuffers& buffers() const { return *parts_.buffers; }
  [[nodiscard]] const PassBuffers::Home& home(const Group& group) const { return buffers()[group]; }
  [[nodiscard]] bool clips() const { return parts_.options->clip > 0; }

 private:
  PassParts<B> parts_;
};

}  // namespace detail
}  // namespace megatrain
