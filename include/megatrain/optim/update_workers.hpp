// The threads that run an element-wise optimizer in the background. There are three kinds, which all take
// their work from one queue:
//
// - A host thread updates a piece of a host tile in place.
// - A device lane uploads a piece of a host tile, updates it there and downloads it. It has a stream of its
//   own, because on the pipeline's streams it would hold up the weights that are queued behind it.
// - A disk lane reads a piece of a tile on disk, updates it as a host thread would, and writes it back.
#pragma once

#include <sys/resource.h>
#include <unistd.h>

#include <exception>
#include <functional>
#include <memory>
#include <stop_token>
#include <thread>
#include <utility>
#include <vector>

#include "megatrain/core/clock.hpp"
#include "megatrain/core/system.hpp"
#include "megatrain/core/worker.hpp"
#include "megatrain/memory/device_arena.hpp"
#include "megatrain/memory/host_arena.hpp"
#include "megatrain/optim/offload_options.hpp"
#include "megatrain/optim/update_queue.hpp"

namespace megatrain {
namespace detail {

template <Backend B>
class UpdateWorkers;

}  // namespace detail

/// Stands for an update that has been submitted. A default one is done.
class UpdateTicket {
  template <Backend B>
  friend class detail::UpdateWorkers;

  std::shared_ptr<detail::UpdateJob> job_;
};

namespace detail {

/// The whole of `OffloadedOptimizer` but for the type of its optimizer, so that it is compiled once for all.
///
/// Updates start in the order of their submission. Two that are under way must not share an element. If a
/// worker fails, every wait throws its error. The destructor abandons the updates that are not done.
template <Backend B>
class UpdateWorkers {
 public:
  using Stream = typename B::Stream;

  UpdateWorkers(B& backend, std::unique_ptr<const ElementKernels<Stream>> kernels, OffloadOptions options)
      : kernels_(std::move(kernels)),
        options_(options),
        device_staging_(backend,
                        staging_bytes<Space::device>(options, kernels_->moments(), kernels_->rounding())),
        host_staging_(backend,
                      staging_bytes<Space::host>(options, kernels_->moments(), kernels_->rounding())) {
    require(options.simd <= best_simd(), "this processor lacks the vector instructions asked for");
    require(options.device_piece > 0 && options.disk_piece > 0,
            "the optimizer's pieces cannot have 0 elements");
    kernels_->check();  // So a bad setting is reported now, and not later by a worker.
    const int host_threads = options.threads > 0 ? options.threads : available_threads();
    for (int i = 0; i < options.device_lanes; ++i) start_device_lane(backend, i);
    for (int i = 0; i < options.disk_lanes; ++i) start_disk_lane(i);
    for (int i = 0; i < host_threads; ++i) start_host_thread(i);
  }

  /// Starts the update of a tile on the host or on disk, and returns at once.
  ///
  /// If there is a `gate`, a background thread first calls it, and the update runs only if it returns true. A
  /// gate may block until the gradient has arrived. Gates are called in the order of their submission.
  UpdateTicket submit(Update update, std::function<bool()> gate = {}) {
    check(update, /*on_device=*/false);
    require(update.tile.tier != Tier::disk || options_.disk_lanes > 0,
            "optimizer: a tile on disk needs at least one disk lane");
    if (options_.device_lanes == 0) update.site = UpdateSite::host;
    UpdateTicket ticket;
    ticket.job_ = std::make_shared<UpdateJob>(std::move(update));
    if (gate) {
      gate_thread_.push([this, job = ticket.job_, gate = std::move(gate)] { pass_gate(job, gate); });
    } else {
      queue_.push(ticket.job_);
    }
    return ticket;
  }

  /// Whether an update is done. After a failure it is false, so that the caller goes on to `wait`.
  [[nodiscard]] bool done(const UpdateTicket& ticket) { return !ticket.job_ || queue_.done(*ticket.job_); }

  /// Blocks until an update is done.
  void wait(const UpdateTicket& ticket) {
    if (ticket.job_) queue_.wait(*ticket.job_);
  }

  /// Queues the update of a tile on the device on `stream`. If `guard` points to a number in device memory
  /// that is not finite when the update runs, nothing is written.
  void launch(Stream& stream, const Update& update, const double* guard = nullptr) const {
    check(update, /*on_device=*/true);
    for (const UpdateSpan& span : update.spans)
      kernels_->launch(stream, update, span.decay, arrays_of(update.tile, update.gradient, update, span),
                       guard);
  }

  /// Which worker worked on which update since the last call, if `trace` is on.
  std::vector<UpdateRecord> take_records() { return log_.take(); }

 private:
  static constexpr Index host_piece = Index{1} << 18;  // The elements that a host thread takes at once.

  void check(const Update& update, bool on_device) const {
    const TileStorage& tile = update.tile;
    require((tile.tier == Tier::device) == on_device,
            "optimizer: device tiles are launched, and all others submitted");
    const DType master_type = kernels_->rounding() == Rounding::none ? DType::fp32 : options_.type;
    const bool has_right_master = tile.size() == 0 || tile.master_type() == master_type;
    require(tile.type == options_.type && has_right_master && tile.moment_count == kernels_->moments(),
            "optimizer: the tile has another type, another rounding or another number of moments");
    const Index gradient_size = update.gradient.size / size_of(update.gradient_type);
    for (const UpdateSpan& span : update.spans) {
      const bool in_tile = span.offset >= 0 && span.size >= 0 && span.offset + span.size <= tile.size();
      const bool in_gradient = span.gradient_offset >= 0 && span.gradient_offset + span.size <= gradient_size;
      require(in_tile && (in_gradient || !has_gradient(span)), "optimizer: ", span.size, " elements from ",
              span.offset, " lie outside the tile or its gradient");
    }
  }

  void pass_gate(const std::shared_ptr<UpdateJob>& job, const std::function<bool()>& gate) {
    try {
      if (gate()) {
        queue_.push(job);
      } else {
        queue_.cancel(*job);
      }
    } catch (...) {
      queue_.fail(std::current_exception());
    }
  }

  /// The life of one worker. It takes pieces of up to `piece_size` elements and calls `run(piece)` for each,
  /// until it is told to stop or fails.
  template <class Run>
  void serve(Tier kind, int number, Index piece_size, const std::stop_token& stop, Run run) {
    try {
      UpdatePiece piece;
      while (queue_.take(kind, piece_size, stop, piece)) {
        const double begin = now();
        run(piece);
        if (options_.trace) {
          log_.add({.kind = kind,
                    .worker = number,
                    .label = piece.job->update.label,
                    .begin = begin,
                    .end = now()});
        }
        queue_.finish_piece(*piece.job);
      }
    } catch (...) {
      queue_.fail(std::current_exception());
    }
  }

  template <class Arena>
  UpdateStaging allocate_staging(Arena& arena, Index elements) const {
    return UpdateStaging::allocate(arena, elements, options_.type, kernels_->moments(), kernels_->rounding());
  }

  void start_host_thread(int number) {
    threads_.emplace_back([this, number](const std::stop_token& stop) {
      // Give way to the threads that feed the device. On Linux this changes the calling thread alone.
      const auto self = static_cast<id_t>(gettid());
      setpriority(PRIO_PROCESS, self, getpriority(PRIO_PROCESS, self) + 10);
      serve(Tier::host, number, host_piece, stop, [this](const UpdatePiece& piece) {
        const Update& update = piece.job->update;
        for (const UpdateSpan& span : piece.spans) {
          const UpdateArrays arrays = arrays_of(update.tile, update.gradient, update, span);
          kernels_->run_on_host(update, span.decay, arrays, options_.simd);
        }
      });
    });
  }

  void start_disk_lane(int number) {
    const UpdateStaging staging = allocate_staging(host_staging_, options_.disk_piece);
    threads_.emplace_back([this, number, staging](const std::stop_token& stop) {
      serve(Tier::disk, number, options_.disk_piece, stop, [&](const UpdatePiece& piece) {
        for (const UpdateSpan& span : piece.spans)
          update_from_disk(staging, *kernels_, piece.job->update, span, options_.simd);
      });
    });
  }

  void start_device_lane(B& backend, int number) {
    const UpdateStaging staging = allocate_staging(device_staging_, options_.device_piece);
    auto stream = std::make_shared<Stream>(backend.make_stream(StreamKind::transfer));
    threads_.emplace_back([this, number, staging, stream](const std::stop_token& stop) {
      serve(Tier::device, number, options_.device_piece, stop, [&](const UpdatePiece& piece) {
        for (const UpdateSpan& span : piece.spans)
          update_through_device(*stream, staging, *kernels_, piece.job->update, span);
        stream->synchronize();
      });
    });
  }

  std::unique_ptr<const ElementKernels<Stream>> kernels_;
  OffloadOptions options_;
  DeviceArena<B> device_staging_;
  HostArena<B> host_staging_;
  UpdateQueue queue_;
  UpdateLog log_;
  // The threads are the last members, so they end before what they use is destroyed.
  std::vector<std::jthread> threads_;
  Worker gate_thread_;
};

}  // namespace detail
}  // namespace megatrain
