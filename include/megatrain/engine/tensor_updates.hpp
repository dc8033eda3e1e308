// When a tensor optimizer updates each tile: on the compute stream, while its weights are on the device
// anyway.
//
// With no clipping and one wave, that is straight after its backward pass, from the fp32 sum, and no gradient
// is stored or moved. Otherwise the gradient is kept, and a streamed tile's update waits for its next
// binding. Either way a streamed tile's new weights go home from the ring.
#pragma once

#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "megatrain/engine/updates.hpp"

namespace megatrain::detail {

template <Backend B, TensorOptimizer O>
class TensorUpdates final : public Updates<B> {
  using Base = Updates<B>;
  using Base::binder, Base::buffers, Base::drain, Base::pipeline, Base::store, Base::update_of;

 public:
  using Finished = typename Base::Finished;

  TensorUpdates(const PassParts<B>& parts, O optimizer)
      : Base(parts), optimizer_(std::move(optimizer)), pending_(parts.buffers->tiles.size()) {
    optimizer_.check();
    for (Index i = 0; i < store().tiles(); ++i) landed_.push_back(parts.backend->make_event());
  }

  void after_binding(Index i) override {
    auto& pending = pending_[static_cast<std::size_t>(i)];
    if (!pending) return;
    drain().from_home(i, buffers().kept[static_cast<std::size_t>(i)], [&](View<std::byte> gradient) {
      pending->gradient = gradient;
      launch(*pending, binder().own());
    });
    binder().write_back();
    pending.reset();
  }

  void before_release(const Finished& gradient) override {
    if (!buffers().updates_from_sum) return;
    const Index i = gradient.tile;
    drain().in_place(gradient, [&] {
      Update update = update_of(i, gradient.sum.template as<std::byte>(), 1);
      update.gradient_type = DType::fp32;
      launch(update, streamed(i) ? binder().own() : update.tile.weights, &buffers().squares[i]);
      if (streamed(i)) binder().write_back();
    });
  }

  void accept(const Finished& gradient) override {
    if (buffers().updates_from_sum) return;
    const auto i = static_cast<std::size_t>(gradient.tile);
    if (!streamed(gradient.tile)) return drain().to_device(gradient, buffers().kept[i]);
    drain().to_home(gradient, buffers().kept[i], landed_[i]);
  }

  void await_all() override {
    for (Index i = 0; i < store().tiles(); ++i) {
      if (!pending_[static_cast<std::size_t>(i)]) continue;
      binder().bind(i, store().storage(i).weights);
      after_binding(i);
      binder().release();
    }
    pipeline().await_download();
    pipeline().drain();
  }

 protected:
  void start(Index i, float scale, const RowSelection& /*rows*/) override {
    if (buffers().updates_from_sum) return;
    Update update = update_of(i, buffers().kept[static_cast<std::size_t>(i)], scale);
    if (!streamed(i)) return launch(update, update.tile.weights);
    pending_[static_cast<std::size_t>(i)] = std::move(update);
  }

 private:
  [[nodiscard]] bool streamed(Index i) const { return store().storage(i).tier != Tier::device; }

  /// The weights and the gradient are on the device.
  void launch(const Update& update, View<std::byte> weights, const double* guard = nullptr) {
    const Index tile = update.label;
    const Layout& layout = store().layout(tile);
    pipeline().work("update", tile);
    for (std::size_t i = 0; i < layout.params().size(); ++i) {
      const Param& param = layout.params()[i];
      if (param.size() == 0) continue;
      const auto part = [&](auto bytes, DType type) {
        return bytes.slice(layout.offset(i) * size_of(type), param.size() * size_of(type));
      };
      optimizer_.update(pipeline().compute, Scratch(buffers().update_scratch),
                        TensorUpdate{.param = &param,
                                     .weights = part(weights, update.tile.type),
                                     .type = update.tile.type,
                                     .gradient = part(update.gradient, update.gradient_type),
                                     .gradient_type = update.gradient_type,
                                     .gradient_scale = update.gradient_scale,
                                     .state = buffers().tensor_states[static_cast<std::size_t>(tile)][i],
                                     .context = {update.learning_rate, update.step, param.decays()},
                                     .random = update.random.fork(static_cast<Index>(i)),
                                     .guard = guard});
    }
  }

  O optimizer_;
  std::vector<std::optional<Update>> pending_;
  std::vector<typename B::Event> landed_;
};

}  // namespace megatrain::detail
