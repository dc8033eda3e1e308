// When and where a tensor optimizer, such as Adafactor or Muon, updates each group.
//
// Such an optimizer needs whole tensors, so it always runs on the compute stream, at a time when the group's
// weights are on the device anyway. There are three cases:
//
// - With no clipping and one wave, the update comes straight after the group's backward pass. It reads the
//   fp32 sum, so no gradient is stored or moved.
// - Otherwise the gradient is retained. A group that is bound where it lies is updated at the end of the
//   step.
// - The update of a group that binds a copy is deferred until the group is bound next, which is normally in
//   the next forward pass. Its gradient is then uploaded beside its weights.
//
// Whenever a copy has been updated, it is written back from the weight ring. With several ranks, each rank
// updates the whole group, and writes back its own shard.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "megatrain/engine/updates/state_ring.hpp"
#include "megatrain/engine/updates/updater.hpp"

namespace megatrain::detail {

template <Backend B>
class TensorUpdater final : public Updater<B> {
 public:
  /// The `update` function of a `TensorOptimizer`, which queues the update of one run of tensors.
  using UpdateTensor = std::function<void(typename B::Stream&, Scratch, const TensorUpdate&)>;

  TensorUpdater(const UpdaterContext<B>& context, const OptimizerBuffers& buffers, UpdateTensor update_tensor)
      : context_(context),
        gradients_(context.buffers.gradients),
        update_tensor_(std::move(update_tensor)),
        state_ring_(context, buffers),
        states_(context.groups, [&] { return GroupState{context.backend.make_event()}; }) {}

  /// Runs a deferred update, before the layer uses the weights.
  void after_bind(const Group& group) override {
    std::optional<Update>& deferred = states_[group].deferred_update;
    if (!deferred) return;
    context_.drain.upload_retained(group, [&, this](View<std::byte> gradient) {
      deferred->gradient = gradient;
      launch(group, *deferred, context_.binder.weights(group));
    });
    context_.binder.write_back(group);
    deferred.reset();
  }

  /// Runs an update that reads the sum. Its kernels write nothing if the norm so far is not finite.
  void before_release(const GroupGradient& gradient) override {
    const Group& group = *gradient.group;
    if (!reads_sum(group)) return;
    context_.drain.use_in_sum(gradient, [&, this] {
      Update update = context_.update_of(group, gradient.sum.as<std::byte>(), 1);
      update.gradient_type = DType::fp32;
      const View<std::byte> weights =
          context_.route(group).binds_copy ? context_.binder.weights(group) : update.tile.weights;
      launch(group, update, weights, &gradients_.squared_norms[group.number]);
      context_.binder.write_back(group);
    });
  }

  void take_gradient(const GroupGradient& gradient) override {
    const Group& group = *gradient.group;
    if (reads_sum(group)) return;
    if (context_.route(group).streamed()) {
      context_.drain.download(gradient, gradients_.retained[group], states_[group].gradient_downloaded);
    } else {
      context_.drain.retain_on_device(gradient);
    }
  }

  void start_update(const Group& group, float clip_scale) override {
    if (reads_sum(group)) return;
    Update update = context_.update_of(group, gradients_.retained[group], clip_scale);
    if (context_.route(group).binds_copy) {
      states_[group].deferred_update = std::move(update);
    } else {
      launch(group, update, update.tile.weights);
    }
  }

  /// Binds a group for no other purpose than to run its deferred update.
  void finish_update(const Group& group) override {
    if (!states_[group].deferred_update) return;
    const std::span<const Group> alone(&group, 1);
    context_.binder.upload(alone);
    context_.binder.bind(alone);
    after_bind(group);
    context_.binder.release(alone);
  }

  void flush_disk() override { state_ring_.flush_disk(); }

 private:
  struct GroupState {
    typename B::Event gradient_downloaded;
    std::optional<Update> deferred_update{};
  };

  [[nodiscard]] bool reads_sum(const Group& group) const {
    return context_.route(group).gradient == GradientPath::from_sum;
  }

  /// Queues the update of each tensor of a group, whose whole `weights` and gradient are on the device.
  void launch(const Group& group, const Update& update, View<std::byte> weights,
              const double* guard = nullptr) {
    state_ring_.with_state(group, [&](const TileStorage& fp32_state) {
      const std::vector<DeviceView<float>> tensor_states = context_.buffers.state_by_tensor(group);
      context_.pipeline.mark_work("update", group.tile);
      for (const TensorRun& run : group.tensor_runs) {
        const auto first = static_cast<std::size_t>(run.first_number);
        TensorUpdate tensor = tensor_of(group.layout, first, update, weights, fp32_state);
        tensor.state = tensor_states[first];
        tensor.guard = guard;
        tensor.run = run;
        tensor.run.random = update.random;
        update_tensor_(context_.pipeline.compute, Scratch(context_.buffers.update_scratch), tensor);
      }
    });
  }

  /// Cuts the arrays of one tensor out of those of its group.
  static TensorUpdate tensor_of(const Layout& layout, std::size_t number, const Update& update,
                                View<std::byte> weights, const TileStorage& fp32_state) {
    const Param& param = layout.params()[number];
    const Index offset = layout.offset(number);
    const Index size = param.size();
    const Index weight_bytes = size_of(update.tile.type);
    const Index gradient_bytes = size_of(update.gradient_type);
    TensorUpdate tensor{
        .param = &param,
        .weights = weights.slice(offset * weight_bytes, size * weight_bytes),
        .type = update.tile.type,
        .gradient = update.gradient.slice(offset * gradient_bytes, size * gradient_bytes),
        .gradient_type = update.gradient_type,
        .gradient_scale = update.gradient_scale,
        .context = {.learning_rate = update.learning_rate, .step = update.step, .decay = param.decays()},
        .random = update.random.fork(static_cast<Index>(number))};
    if (!fp32_state.remainders.empty()) tensor.remainders = fp32_state.remainders.slice(offset, size);
    const View<float> moments = fp32_state.moments.as<float>();
    for (Index k = 0; k < fp32_state.moment_count; ++k)
      tensor.moments.emplace_back(&moments[k * fp32_state.moment_stride() + offset], size);
    return tensor;
  }

  UpdaterContext<B> context_;
  const GradientBuffers& gradients_;
  UpdateTensor update_tensor_;
  StateRing<B> state_ring_;
  PerGroup<GroupState> states_;
};

}  // namespace megatrain::detail
