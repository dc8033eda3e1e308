// When a tensor optimizer updates each group: on the compute stream, while its weights are on the device
// anyway.
//
// With no clipping and one wave, that is straight after its backward pass, from the fp32 sum, and no gradient
// is stored or moved. Otherwise the gradient is kept, and a streamed group's update waits for its next
// binding. Either way a streamed group's new weights go home from the ring.
//
// Several ranks each update the whole group, with a state of their own, and take their shares home.
#pragma once

#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "megatrain/engine/updates/state_loans.hpp"

namespace megatrain::detail {

template <Backend B, TensorOptimizer O>
class TensorUpdates final : public Updates<B> {
  using Base = Updates<B>;
  using Base::binder, Base::buffers, Base::drain, Base::home, Base::pipeline, Base::update_of;

 public:
  TensorUpdates(const PassParts<B>& parts, O optimizer, const DiskArena& disk, const PassBuffers::Rule& own)
      : Base(parts), optimizer_(std::move(optimizer)), loans_(parts, disk, own) {
    optimizer_.check();
    for (std::size_t i = 0; i < buffers().homes.size(); ++i) states_.push_back({parts.backend->make_event()});
  }

  void after_binding(const Group& group) override {
    auto& pending = state(group).pending;
    if (!pending) return;
    drain().from_home(group, home(group).kept, [&](View<std::byte> gradient) {
      pending->gradient = gradient;
      launch(group, *pending, binder()[group]);
    });
    binder().write_back(group);
    pending.reset();
  }

  void before_release(const Finished& gradient) override {
    const Group& group = *gradient.group;
    if (!from_sum(group)) return;
    drain().in_place(gradient, [&] {
      Update update = update_of(group, gradient.sum.as<std::byte>(), 1);
      update.gradient_type = DType::fp32;
      launch(group, update, home(group).route.binds_copy ? binder()[group] : update.tile.weights,
             &buffers().squares[group.number]);
      binder().write_back(group);
    });
  }

  void accept(const Finished& gradient) override {
    const Group& group = *gradient.group;
    if (from_sum(group)) return;
    if (!home(group).route.streamed()) return drain().to_device(gradient, home(group).kept);
    drain().to_home(gradient, home(group).kept, state(group).landed);
  }

  void start(const Group& group, float scale, const RowSelection& /*rows*/) override {
    if (from_sum(group)) return;
    Update update = update_of(group, home(group).kept, scale);
    if (!home(group).route.binds_copy) return launch(group, update, update.tile.weights);
    state(group).pending = std::move(update);
  }

  void settle(const Group& group) override {
    if (!state(group).pending) return;
    binder().send({&group, 1});
    binder().bind({&group, 1});
    after_binding(group);
    binder().release({&group, 1});
  }

  void flush() override { loans_.flush(); }

 private:
  struct GroupState {
    typename B::Event landed;
    std::optional<Update> pending{};
  };

  GroupState& state(const Group& group) { return states_[static_cast<std::size_t>(group.number)]; }
  [[nodiscard]] bool from_sum(const Group& group) const {
    return home(group).route.gradient == GradientPath::from_sum;
  }

  /// The weights and the gradient are on the device.
  void launch(const Group& group, const Update& update, View<std::byte> weights,
              const double* guard = nullptr) {
    loans_.lend(group, [&](const TileStorage& state) { launch(group, update, weights, state, guard); });
  }

  void launch(const Group& group, const Update& update, View<std::byte> weights, const TileStorage& state,
              const double* guard) {
    const Layout& layout = group.layout;
    const auto states = home(group).tensor_states(group);
    pipeline().mark_work("update", group.tile);
    for (std::size_t i = 0; i < layout.params().size(); ++i) {
      const Param& param = layout.params()[i];
      if (param.size() == 0) continue;
      const auto part = [&](auto bytes, DType type) {
        return bytes.slice(layout.offset(i) * size_of(type), param.size() * size_of(type));
      };
      std::vector<DeviceView<float>> moments;
      for (Index k = 0; k < state.moment_count; ++k)
        moments.emplace_back(&state.moments.as<float>()[k * state.moment_stride() + layout.offset(i)],
                             param.size());
      optimizer_.update(
          pipeline().compute, Scratch(buffers().update_scratch),
          TensorUpdate{.param = &param,
                       .weights = part(weights, update.tile.type),
                       .type = update.tile.type,
                       .gradient = part(update.gradient, update.gradient_type),
                       .gradient_type = update.gradient_type,
                       .gradient_scale = update.gradient_scale,
                       .state = states[i],
                       .context = {update.learning_rate, update.step, param.decays()},
                       .random = update.random.fork(static_cast<Index>(i)),
                       .guard = guard,
                       .remainders = state.remainders.empty()
                                         ? state.remainders
                                         : state.remainders.slice(layout.offset(i), param.size()),
                       .moments = std::move(moments)});
    }
  }

  O optimizer_;
  StateLoans<B> loans_;
  std::vector<GroupState> states_;
};

}  // namespace megatrain::detail
