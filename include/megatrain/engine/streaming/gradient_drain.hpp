// Takes a group's gradient off the device's fp32 sum, and brings it to where its update will read it.
#pragma once

#include <cstddef>

#include "megatrain/engine/streaming/gradient_kernels.hpp"
#include "megatrain/engine/streaming/pass_context.hpp"
#include "megatrain/pipeline/disk_ring.hpp"

namespace megatrain::detail {

/// The gradient that a backward visit has left in a group's sum.
struct GroupGradient {
  const Group* group = nullptr;
  DeviceView<float> sum{};  ///< It is empty for a frozen group.
  bool first_wave = true;   ///< Whether the step has taken no gradient of this group before.
  bool last_wave = true;    ///< Whether the step will take none after it.
  /// Once the ranks have reduced the gradient, `sum` is one rank's shard, and this is the size of the whole.
  /// Until then it is 0.
  Index whole_size = 0;
};

/// To drain a gradient is to sweep its sum once on the compute stream. The sweep adds the earlier waves,
/// rounds the result to the gradients' type, and clears the sum for the next tile. In a step's last wave, it
/// also adds the squares to the global norm.
///
/// There is one function for each place where an update may read the gradient. All of them only queue work,
/// and block the host only for the disk.
template <Backend B>
class GradientDrain {
 public:
  explicit GradientDrain(const PassContext<B>& context)
      : context_(context),
        buffers_(context.buffers.gradients),
        incoming_(context.backend, buffers_.incoming_ring, 1),
        outgoing_(context.backend, buffers_.outgoing_ring, buffers_.outgoing_ring_depth),
        disk_(context.backend, context.disk, buffers_.disk_slots) {}

  void begin_step() { zero(context_.pipeline.compute, buffers_.squared_norms); }

  /// Drains the gradient of a resident group into the device memory in which it is retained.
  void retain_on_device(const GroupGradient& gradient) {
    const View<std::byte> retained = buffers_.retained[*gradient.group];
    context_.pipeline.mark_work("gradient", gradient.group->tile);
    drain(gradient, gradient.first_wave ? nullptr : retained.as<float>().data, retained.data);
  }

  /// Drains a gradient into a slot of the outgoing ring, and calls `use(slot)`. That queues the gradient's
  /// only use, on the compute stream.
  template <class Use>
  void use_on_device(const GroupGradient& gradient, Use use) {
    drain_into_ring(gradient, nullptr);
    use(outgoing_.wait(context_.pipeline.compute));
    outgoing_.release(context_.pipeline.compute);
  }

  /// Adds a gradient to the norm, but leaves it in its sum for `use()`. That queues the gradient's only use,
  /// on the compute stream. The sum is cleared afterwards.
  template <class Use>
  void use_in_sum(const GroupGradient& gradient, Use use) {
    auto& pipeline = context_.pipeline;
    const DeviceView<float> squares = block_squares(gradient);
    // This asks for a smaller team, whose members each have several packs to read between two barriers.
    constexpr Index team_width = norm_block / 4;
    pipeline.mark_work("gradient", gradient.group->tile);
    pipeline.compute.for_each_row(squares.size, team_width, SweepGradient<false>{gradient.sum, squares.data});
    add_to_norm(gradient);
    use();
    zero(pipeline.compute, gradient.sum);
  }

  /// Drains a gradient and downloads it to `destination`, which lies on the host or on disk. The squared norm
  /// so far is downloaded with it, and `downloaded` is recorded when both have reached the host. The result
  /// tells when the gradient has reached the disk too.
  ///
  /// After the first wave, `destination` must hold the sum of the earlier waves, and `downloaded` must be the
  /// event that was recorded for that.
  DiskTransfer download(const GroupGradient& gradient, View<std::byte> destination,
                        typename B::Event& downloaded) {
    auto& pipeline = context_.pipeline;
    const auto queue = [&, this](View<std::byte> on_host) {
      download_to_host(gradient, on_host, downloaded);
    };
    if (disk_.on_disk(destination)) pipeline.mark_disk_wait();
    if (gradient.first_wave) return disk_.write(destination, pipeline.download, queue);
    return disk_.modify(destination, pipeline.download, queue);
  }

  /// Brings a group's retained gradient back to the device, with the shards of all ranks, and calls
  /// `use(gradient)`. That queues its use on the compute stream. The gradient travels in a slot of the
  /// outgoing ring, which a forward pass leaves idle.
  template <class Use>
  void upload_retained(const Group& group, Use use) {
    auto& pipeline = context_.pipeline;
    const View<std::byte> retained = buffers_.retained[group];
    const Index element_bytes = size_of(buffers_.type);

    const DeviceView<std::byte> slot = outgoing_.acquire(pipeline.upload);
    const DeviceView<std::byte> shard =
        group.shards.times(element_bytes).of(slot, context_.collective.rank());
    if (disk_.on_disk(retained)) pipeline.mark_disk_wait();
    disk_.read(retained, pipeline.upload, [&](View<std::byte> readable) {
      pipeline.queue_upload("gradient", group.tile, shard, readable.first(shard.size));
    });
    context_.collective.all_gather(pipeline.upload, slot, group.shards, element_bytes);
    outgoing_.commit(pipeline.upload);

    pipeline.mark_upload_wait();
    use(outgoing_.wait(pipeline.compute));
    outgoing_.release(pipeline.compute);
  }

  /// Queues the download of the total squared norm, and of each group's that did not come with its gradient.
  /// Those that did must not be written again, because an optimizer's thread may be reading them.
  void download_norms() {
    auto& pipeline = context_.pipeline;
    const auto download_entries = [&](Index begin, Index end) {
      copy(pipeline.download, buffers_.host_squared_norms.slice(begin, end - begin),
           buffers_.squared_norms.slice(begin, end - begin));
    };
    pipeline.order(pipeline.compute, pipeline.download);
    Index begin = 0;
    for (const Group& group : context_.groups.all()) {
      if (!is_downloaded(context_.route(group))) continue;
      download_entries(begin, group.number);
      begin = group.number + 1;
    }
    download_entries(begin, buffers_.squared_norms.size);
  }

 private:
  static bool is_downloaded(const Route& route) {
    return route.streamed() &&
           (route.gradient == GradientPath::transient || route.gradient == GradientPath::retained);
  }

  void download_to_host(const GroupGradient& gradient, View<std::byte> destination,
                        typename B::Event& downloaded) {
    auto& pipeline = context_.pipeline;
    const Group& group = *gradient.group;
    const Index size = gradient.sum.size;

    // 1. Drain the sum into the outgoing ring. The earlier waves are added on the device, so their sum is
    //    uploaded first, as soon as its own download is over.
    if (gradient.first_wave) {
      drain_into_ring(gradient, nullptr);
    } else {
      pipeline.upload.wait(downloaded);
      const DeviceView<float> earlier_waves = incoming_.acquire(pipeline.upload).first(size);
      pipeline.queue_upload("earlier gradient", group.tile, earlier_waves,
                            destination.as<float>().first(size));
      incoming_.commit(pipeline.upload);
      pipeline.mark_upload_wait();
      drain_into_ring(gradient, incoming_.wait(pipeline.compute).data);
      incoming_.release(pipeline.compute);
    }

    // 2. The download stream waits for that sweep, and copies the gradient and the norm so far.
    const Index bytes = size * size_of(buffers_.type);
    const DeviceView<std::byte> slot = outgoing_.wait(pipeline.download);
    pipeline.queue_download("gradient", group.tile, destination.first(bytes), slot.first(bytes));
    outgoing_.release(pipeline.download);
    copy(pipeline.download, buffers_.host_squared_norms.slice(group.number, 1),
         buffers_.squared_norms.slice(group.number, 1));
    pipeline.download.record(downloaded);
  }

  /// The compute stream first waits until the gradient that had the slot before has left it.
  void drain_into_ring(const GroupGradient& gradient, const float* earlier_waves) {
    auto& pipeline = context_.pipeline;
    pipeline.mark_download_wait();
    const DeviceView<std::byte> slot = outgoing_.acquire(pipeline.compute);
    pipeline.mark_work("gradient", gradient.group->tile);
    drain(gradient, earlier_waves, slot.data);
    outgoing_.commit(pipeline.compute);
  }

  void drain(const GroupGradient& gradient, const float* earlier_waves, std::byte* out) {
    const DeviceView<float> squares = block_squares(gradient);
    const SweepGradient<true> sweep{.sum = gradient.sum,
                                    .block_squares = squares.data,
                                    .earlier_waves = earlier_waves,
                                    .out = out,
                                    .out_is_fp32 = buffers_.type == DType::fp32};
    context_.pipeline.compute.for_each_row(squares.size, norm_block, sweep);
    if (gradient.last_wave) add_to_norm(gradient);
  }

  /// Every rank uses the same number of blocks, whatever the size of its shard, so that they can be summed.
  [[nodiscard]] DeviceView<float> block_squares(const GroupGradient& gradient) const {
    const Index size = greater(gradient.sum.size, gradient.whole_size);
    return buffers_.block_squares.first(ceil_div(size, norm_block));
  }

  void add_to_norm(const GroupGradient& gradient) {
    auto& compute = context_.pipeline.compute;
    const DeviceView<float> squares = block_squares(gradient);
    const DeviceView<double> norms = buffers_.squared_norms;
    const bool is_shard = gradient.whole_size > 0;
    if (is_shard) context_.collective.all_reduce(compute, squares);
    compute.for_each_row(1, squares.size,
                         AddSquares{.block_squares = squares,
                                    .running_total = &norms[norms.size - 1],
                                    .total_after_group = &norms[gradient.group->number]});
  }

  PassContext<B> context_;
  const GradientBuffers& buffers_;
  Ring<B, float> incoming_;
  Ring<B> outgoing_;
  DiskRing<B> disk_;
};

}  // namespace megatrain::detail
