// When each tile is updated.
//
// With clipping, no update can start before the last gradient is known. All then start in the order in which
// the next forward pass needs them, and that pass waits tile by tile. Without clipping, each starts as its
// gradient arrives. A table on the host always waits for the next batch, whose rows go first.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "megatrain/engine/gradient_drain.hpp"
#include "megatrain/engine/row_selection.hpp"
#include "megatrain/optim/offloaded_optimizer.hpp"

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

template <Backend B, Optimizer O>
class UpdateSchedule {
 public:
  using Finished = typename GradientDrain<B>::Finished;

  UpdateSchedule(B& backend, TimedPipeline<B>& pipeline, const PassBuffers& buffers,
                 const ParameterStore& store, const StreamingOptions& options, O optimizer)
      : pipeline_(&pipeline),
        buffers_(&buffers),
        store_(&store),
        options_(&options),
        drain_(backend, pipeline, buffers),
        tiles_(make_tiles(backend, store.tiles())),
        optimizer_(backend, std::move(optimizer), buffers.offload) {}

  void begin_step(double learning_rate) {
    learning_rate_ = learning_rate;
    drain_.begin_step();
  }

  /// Takes the gradient that a tile's backward pass has left in its sum.
  void accept(const Finished& gradient) {
    const Index i = gradient.tile;
    const View<std::byte> kept = buffers_->kept[static_cast<std::size_t>(i)];
    const bool now = options_->clip == 0 && gradient.last_wave && !is_streamed_table(i);
    if (store_->storage(i).tier == Tier::device) {
      const auto launch = [&](View<std::byte> values) {
        optimizer_.launch(pipeline_->compute, update_of(i, values, 1), &buffers_->squares[i]);
      };
      if (kept.empty()) return drain_.to_kernel(gradient, launch);
      drain_.to_device(gradient, kept);
      if (now) launch(kept);
      return;
    }
    const auto slot = static_cast<std::size_t>(passed_ % PassBuffers::passing_slots);
    if (kept.empty()) await(slot_users_.at(slot));
    const View<std::byte> destination = kept.empty() ? View<std::byte>(buffers_->passing[slot]) : kept;
    drain_.to_host(gradient, destination, tile(i).landed);
    if (!now) return;
    tile(i).ticket = optimizer_.submit(update_of(i, destination, 1), [this, i] {
      tile(i).landed.synchronize();
      return std::isfinite(buffers_->host_squares[i]);
    });
    if (!kept.empty()) return;
    slot_users_.at(slot) = tile(i).ticket;
    ++passed_;
  }

  /// Waits for the last gradient, and starts the updates that needed it. `rows` are the step's table rows.
  StepOutcome end_step(const RowSelection& rows) {
    drain_.fetch_squares();
    pipeline_->await_download();
    pipeline_->drain();
    StepOutcome outcome{.grad_norm = std::sqrt(buffers_->host_squares[store_->tiles()]),
                        .tiles = store_->tiles()};
    const bool clips = options_->clip > 0;
    const auto scale =
        static_cast<float>(clips ? lesser(options_->clip / (outcome.grad_norm + 1e-6), 1.0) : 1);
    for (Index i = 0; i < store_->tiles(); ++i) {
      if (!std::isfinite(clips ? outcome.grad_norm : buffers_->host_squares[i])) continue;
      if (clips || is_streamed_table(i)) start(i, scale, rows);
      ++tile(i).steps;
      ++outcome.updated_tiles;
    }
    return outcome;
  }

  /// Blocks until a tile's weights are current.
  void await_tile(Index i) {
    if (is_streamed_table(i) && table_update_) start_table(RowSelection(table_shape()[0]));
    if (is_streamed_table(i)) await(urgent_rows_);
    await(tile(i).ticket);
  }

  /// Blocks until these rows of the streamed table are current. The others follow all other tiles.
  void await_rows(const RowSelection& rows) {
    if (!table_update_) return await_tile(0);
    start_table(rows);
    await(urgent_rows_);
  }

  void await_all() {
    for (Index i = 0; i < store_->tiles(); ++i) await_tile(i);
  }

  std::vector<UpdateRecord> take_records() { return optimizer_.take_records(); }

 private:
  struct TileState {
    typename B::Event landed;
    UpdateTicket ticket{};
    Index steps = 0;
  };

  static std::vector<TileState> make_tiles(B& backend, Index count) {
    std::vector<TileState> tiles;
    for (Index i = 0; i < count; ++i) tiles.push_back({backend.make_event()});
    return tiles;
  }

  TileState& tile(Index i) { return tiles_[static_cast<std::size_t>(i)]; }
  [[nodiscard]] bool is_streamed_table(Index i) const { return i == 0 && buffers_->streams_rows; }
  [[nodiscard]] const std::vector<Index>& table_shape() const { return store_->layout(0).params()[0].shape; }

  void await(const UpdateTicket& ticket) {
    if (optimizer_.done(ticket)) return;
    pipeline_->await_optimizer();
    optimizer_.wait(ticket);
  }

  Update update_of(Index i, View<std::byte> gradient, float scale) {
    return {.tile = store_->storage(i),
            .spans = spans_of(store_->layout(i)),
            .gradient = gradient,
            .gradient_type = buffers_->gradient_type,
            .gradient_scale = scale,
            .learning_rate = learning_rate_,
            .step = tile(i).steps + 1,
            .site = is_streamed_table(i) ? UpdateSite::host : PassBuffers::placement(*options_, i).update,
            .label = i};
  }

  void start(Index i, float scale, const RowSelection& rows) {
    Update update = update_of(i, buffers_->kept[static_cast<std::size_t>(i)], scale);
    if (is_streamed_table(i)) {
      table_update_ = std::move(update);
      gradient_rows_ = rows;
    } else if (update.tile.tier == Tier::host) {
      tile(i).ticket = optimizer_.submit(std::move(update));
    } else {
      pipeline_->work("update", i);
      optimizer_.launch(pipeline_->compute, update);
    }
  }

  void start_table(const RowSelection& needed) {
    const auto submit = [&](bool urgent) {
      Update part = *table_update_;
      part.spans =
          needed.spans(urgent, table_shape()[1], buffers_->compact_gradient ? &gradient_rows_ : nullptr);
      part.urgent = urgent;
      return optimizer_.submit(std::move(part));
    };
    urgent_rows_ = submit(true);
    tile(0).ticket = submit(false);
    table_update_.reset();
  }

  TimedPipeline<B>* pipeline_;
  const PassBuffers* buffers_;
  const ParameterStore* store_;
  const StreamingOptions* options_;
  GradientDrain<B> drain_;
  std::vector<TileState> tiles_;
  double learning_rate_ = 0;
  std::array<UpdateTicket, PassBuffers::passing_slots> slot_users_{};
  Index passed_ = 0;
  std::optional<Update> table_update_;  // Not started yet.
  RowSelection gradient_rows_;
  UpdateTicket urgent_rows_;
  OffloadedOptimizer<B, O> optimizer_;  // Last: its gates use the members above.
};

}  // namespace detail
}  // namespace megatrain
