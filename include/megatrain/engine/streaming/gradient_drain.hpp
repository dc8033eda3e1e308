// Takes a group's finished gradient off the device's fp32 sum, to wherever its update will read it.
#pragma once

#include <cstddef>

#include "megatrain/core/collective.hpp"
#include "megatrain/engine/streaming/gradient_kernels.hpp"
#include "megatrain/engine/streaming/pass_buffers.hpp"
#include "megatrain/pipeline/disk_ring.hpp"
#include "megatrain/pipeline/timeline.hpp"

namespace megatrain::detail {

/// A group's gradient after one wave.
struct Finished {
  const Group* group;
  DeviceView<float> sum;
  bool first_wave;
  bool last_wave;
  Index share_of = 0;  ///< If `sum` is one rank's share: the size of the whole.
};

template <Backend B>
class GradientDrain {
 public:
  GradientDrain(B& backend, TimedPipeline<B>& pipeline, const PassBuffers& buffers, const DiskArena& disk,
                const AnyCollective<typename B::Stream>& collective)
      : pipeline_(&pipeline),
        collective_(&collective),
        buffers_(&buffers),
        incoming_(backend, buffers.incoming, 1),
        outgoing_(backend, buffers.outgoing, buffers.outgoing_depth),
        disk_(backend, disk, buffers.disk_gradient_slots) {}

  void begin_step() { zero(pipeline_->compute, buffers_->squares); }

  /// Into a kept gradient on the device.
  void to_device(const Finished& gradient, View<std::byte> kept) {
    pipeline_->mark_work("gradient", gradient.group->tile);
    finish(gradient, gradient.first_wave ? nullptr : kept.as<float>().data, kept.data);
  }

  /// To `use(view)`, whose work on the compute stream is the gradient's only use.
  template <class Use>
  void to_kernel(const Finished& gradient, Use use) {
    finish_outgoing(gradient, nullptr);
    use(outgoing_.wait(pipeline_->compute));
    outgoing_.release(pipeline_->compute);
  }

  /// Leaves it in the sum for `use()`, whose work on the compute stream is its only use.
  template <class Use>
  void in_place(const Finished& gradient, Use use) {
    pipeline_->mark_work("gradient", gradient.group->tile);
    const auto parts = norm_parts(gradient);
    // A small team has several packs for each member between barriers.
    pipeline_->compute.for_each_row(parts.size, norm_block / 4,
                                    SweepGradient<false>{gradient.sum, parts.data});
    add_squares(gradient);
    use();
    zero(pipeline_->compute, gradient.sum);
  }

  /// Brings a kept gradient back, whole, for `use(view)`. It borrows the outgoing slot, which a forward pass
  /// leaves idle.
  template <class Use>
  void from_home(const Group& group, View<std::byte> kept, Use use) {
    auto& p = *pipeline_;
    const Index bytes = size_of(buffers_->gradient_type);
    const DeviceView<std::byte> slot = outgoing_.acquire(p.upload);
    const auto own = group.shards.times(bytes).of(slot, collective_->rank());
    if (disk_.on_disk(kept)) p.mark_disk_wait();
    disk_.read(kept, p.upload, [&](View<std::byte> from) {
      p.queue_upload("gradient", group.tile, own, from.first(own.size));
    });
    collective_->all_gather(p.upload, slot, group.shards, bytes);
    outgoing_.commit(p.upload);
    p.mark_upload_wait();
    use(outgoing_.wait(p.compute));
    outgoing_.release(p.compute);
  }

  /// To the host, with the norm so far, and on to the disk if `home` lies there. `landed` is recorded when
  /// both are on the host. After the first wave, `home` holds the earlier sum, and `landed` is its event.
  DiskTransfer to_home(const Finished& gradient, View<std::byte> home, typename B::Event& landed) {
    if (disk_.on_disk(home)) pipeline_->mark_disk_wait();
    return disk_.write(home, !gradient.first_wave, pipeline_->download,
                       [&](View<std::byte> destination) { to_host(gradient, destination, landed); });
  }

  /// Queues the download of the squares that `to_home` has not brought, and the total.
  void fetch_squares() {
    pipeline_->order(pipeline_->compute, pipeline_->download);
    const auto elsewhere = [&](Index i) {
      if (i == count(buffers_->homes)) return true;
      const Route& route = buffers_->homes[static_cast<std::size_t>(i)].route;
      return !route.streamed() || route.gradient == GradientPath::from_sum ||
             route.gradient == GradientPath::none;
    };
    // The others must not be written again: the optimizer's gates may be reading them.
    for (Index begin = 0, end = 0; begin < buffers_->squares.size; begin = ++end) {
      while (end < buffers_->squares.size && elsewhere(end)) ++end;
      copy(pipeline_->download, buffers_->host_squares.slice(begin, end - begin),
           buffers_->squares.slice(begin, end - begin));
    }
  }

 private:
  void to_host(const Finished& gradient, View<std::byte> destination, typename B::Event& landed) {
    auto& p = *pipeline_;
    const Index size = gradient.sum.size;
    if (gradient.first_wave) {
      finish_outgoing(gradient, nullptr);
    } else {
      p.upload.wait(landed);
      p.queue_upload("earlier gradient", gradient.group->tile, incoming_.acquire(p.upload).first(size),
                     destination.as<float>().first(size));
      incoming_.commit(p.upload);
      p.mark_upload_wait();
      finish_outgoing(gradient, incoming_.wait(p.compute).data);
      incoming_.release(p.compute);
    }
    const Index bytes = size * size_of(buffers_->gradient_type);
    p.queue_download("gradient", gradient.group->tile, destination.first(bytes),
                     outgoing_.wait(p.download).first(bytes));
    outgoing_.release(p.download);
    copy(p.download, buffers_->host_squares.slice(gradient.group->number, 1),
         buffers_->squares.slice(gradient.group->number, 1));
    p.download.record(landed);
  }

  void finish_outgoing(const Finished& gradient, const float* earlier) {
    pipeline_->mark_download_wait();
    const auto slot = outgoing_.acquire(pipeline_->compute);
    pipeline_->mark_work("gradient", gradient.group->tile);
    finish(gradient, earlier, slot.data);
    outgoing_.commit(pipeline_->compute);
  }

  void finish(const Finished& gradient, const float* earlier, std::byte* out) {
    const auto parts = norm_parts(gradient);
    pipeline_->compute.for_each_row(
        parts.size, norm_block,
        SweepGradient<true>{gradient.sum, parts.data, earlier, out, buffers_->gradient_type == DType::fp32});
    if (gradient.last_wave) add_squares(gradient);
  }

  /// As many on every rank, whatever its share.
  [[nodiscard]] DeviceView<float> norm_parts(const Finished& gradient) const {
    return buffers_->norm_parts.first(ceil_div(greater(gradient.sum.size, gradient.share_of), norm_block));
  }

  void add_squares(const Finished& gradient) {
    const auto parts = norm_parts(gradient);
    const auto squares = buffers_->squares;
    if (gradient.share_of > 0) collective_->all_reduce(pipeline_->compute, parts);
    pipeline_->compute.for_each_row(
        1, parts.size, AddSquares{parts, &squares[squares.size - 1], &squares[gradient.group->number]});
  }

  TimedPipeline<B>* pipeline_;
  const AnyCollective<typename B::Stream>* collective_;
  const PassBuffers* buffers_;
  Ring<B, float> incoming_;
  Ring<B> outgoing_;
  DiskRing<B> disk_;
};

}  // namespace megatrain::detail
