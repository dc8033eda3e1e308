// The offloaded optimizer: runs a rule on state in host memory or on disk, in the background.
#pragma once

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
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
#include "megatrain/optim/update_queue.hpp"
#include "megatrain/optim/update_sites.hpp"

namespace megatrain {

struct OffloadOptions {
  DType type = DType::bf16;  ///< Of the tiles.
  int threads = 0;           ///< 0 means all that are available. The number changes no result.
  /// Pieces on their way through the device at once, each on a stream of its own, so that uploads, kernels
  /// and downloads overlap. With 0 the host does everything.
  int device_lanes = 0;
  Index device_piece = Index{1} << 23;  ///< Elements.
  /// Threads that each read, update and write a piece of a tile on disk. Such tiles need at least one.
  int disk_lanes = 0;
  Index disk_piece = Index{1} << 20;  ///< Elements; fastest if a multiple of 2,048.
  Simd simd = best_simd();
  bool trace = false;
};

namespace detail {

/// The memory that the lanes through the device take there, or that those from the disk take on the host.
template <Space S>
Index staging_bytes(const OffloadOptions& options, int moments, Rounding rounding) {
  constexpr bool on_device = S == Space::device;
  ArenaSizer<S> sizer;
  UpdateStaging::allocate(sizer, on_device ? options.device_piece : options.disk_piece, options.type, moments,
                          rounding);
  return (on_device ? options.device_lanes : options.disk_lanes) * sizer.used_bytes();
}

}  // namespace detail

/// Stands for a submitted update. A default one is done.
class UpdateTicket {
  template <Backend, ElementOptimizer>
  friend class OffloadedOptimizer;

  std::shared_ptr<detail::UpdateJob> job_;
};

/// Updates start in the order of their submission. Two that are under way must not share an element. If a
/// worker fails, every wait throws its error. Destruction abandons the updates that are not done.
template <Backend B, ElementOptimizer O>
class OffloadedOptimizer {
 public:
  OffloadedOptimizer(B& backend, O optimizer, OffloadOptions options = {})
      : optimizer_(std::move(optimizer)),
        options_(options),
        device_staging_(backend, detail::staging_bytes<Space::device>(options, O::moments, rounding)),
        host_staging_(backend, detail::staging_bytes<Space::host>(options, O::moments, rounding)) {
    detail::require(options.simd <= best_simd(), "this processor lacks the vector instructions asked for");
    detail::require(options.device_piece > 0 && options.disk_piece > 0,
                    "the optimizer's pieces cannot have 0 elements");
    static_cast<void>(optimizer_.rule({}));  // Bad settings are reported now, not by a worker.
    for (int i = 0; i < options.device_lanes; ++i) start_device_lane(backend, i);
    for (int i = 0; i < options.disk_lanes; ++i) start_disk_lane(i);
    for (int i = 0; i < (options.threads > 0 ? options.threads : available_threads()); ++i) start_thread(i);
  }

  /// Starts the update of a tile on the host or on disk. With a `gate`, it first calls that on a background
  /// thread, in order, and updates only if it returns true: the gate may block until the gradient has
  /// arrived.
  UpdateTicket submit(Update update, std::function<bool()> gate = {}) {
    check(update, false);
    detail::require(update.tile.tier != Tier::disk || options_.disk_lanes > 0,
                    "optimizer: a tile on disk needs at least one disk lane");
    if (options_.device_lanes == 0) update.site = UpdateSite::host;
    UpdateTicket ticket;
    ticket.job_ = std::make_shared<detail::UpdateJob>(std::move(update));
    if (!gate) {
      queue_.push(ticket.job_);
      return ticket;
    }
    gates_.push([this, job = ticket.job_, gate = std::move(gate)] {
      guarded([&] { gate() ? queue_.push(job) : queue_.cancel(*job); });
    });
    return ticket;
  }

  [[nodiscard]] bool done(const UpdateTicket& ticket) { return !ticket.job_ || queue_.done(*ticket.job_); }

  void wait(const UpdateTicket& ticket) {
    if (ticket.job_) queue_.wait(*ticket.job_);
  }

  /// Queues the update of a device tile on `stream`. If `guard`, in device memory, is not finite by then,
  /// nothing is written.
  void launch(typename B::Stream& stream, const Update& update, const double* guard = nullptr) const {
    check(update, true);
    for (const UpdateSpan& span : update.spans) {
      detail::launch_update(stream, optimizer_, update, span.decay,
                            detail::arrays_of(update.tile, update.gradient, update, span), guard);
    }
  }

  /// Who worked on what since the last call, if `trace` is on.
  std::vector<UpdateRecord> take_records() { return log_.take(); }

 private:
  static constexpr Rounding rounding = detail::rounding_of<O>;
  static constexpr Index host_piece = Index{1} << 18;

  void check(const Update& update, bool on_device) const {
    const TileStorage& tile = update.tile;
    detail::require((tile.tier == Tier::device) == on_device,
                    "optimizer: device tiles are launched, and all others submitted");
    const DType master = rounding == Rounding::none ? DType::fp32 : options_.type;
    detail::require(tile.type == options_.type && (tile.size() == 0 || tile.master_type() == master) &&
                        tile.moment_count == O::moments,
                    "optimizer: the tile has another type, another rounding or another number of moments");
    const Index gradients = update.gradient.size / size_of(update.gradient_type);
    for (const UpdateSpan& s : update.spans) {
      const bool has_gradient = s.gradient_offset != UpdateSpan::zero_gradient;
      detail::require(
          s.offset >= 0 && s.size >= 0 && s.offset + s.size <= tile.size() &&
              (!has_gradient || (s.gradient_offset >= 0 && s.gradient_offset + s.size <= gradients)),
          "optimizer: ", s.size, " elements from ", s.offset, " lie outside the tile or its gradient");
    }
  }

  template <class F>
  void guarded(F f) {
    try {
      f();
    } catch (...) {
      queue_.fail(std::current_exception());
    }
  }

  template <class Run>
  void serve(Tier kind, int worker, Index most, const std::stop_token& stop, Run run) {
    guarded([&] {
      for (detail::UpdatePiece piece; queue_.take(kind, most, stop, piece); queue_.finish(*piece.job)) {
        const double begin = detail::now();
        run(piece.job->update, piece.spans);
        if (!options_.trace) continue;
        log_.add({kind, worker, piece.job->update.label, begin, detail::now()});
      }
    });
  }

  void start_thread(int number) {
    workers_.emplace_back([this, number](const std::stop_token& stop) {
      // Give way to the threads that feed the device. On Linux this changes the calling thread alone.
      const auto self = static_cast<id_t>(gettid());
      setpriority(PRIO_PROCESS, self, getpriority(PRIO_PROCESS, self) + 10);
      serve(Tier::host, number, host_piece, stop, [this](const Update& update, const auto& spans) {
        for (const UpdateSpan& span : spans) {
          detail::update_on_host(optimizer_, update, span.decay,
                                 detail::arrays_of(update.tile, update.gradient, update, span),
                                 options_.simd);
        }
      });
    });
  }

  void start_disk_lane(int number) {
    const auto staging = detail::UpdateStaging::allocate(host_staging_, options_.disk_piece, options_.type,
                                                         O::moments, rounding);
    workers_.emplace_back([this, number, staging](const std::stop_token& stop) {
      serve(Tier::disk, number, options_.disk_piece, stop, [&](const Update& update, const auto& spans) {
        for (const UpdateSpan& span : spans)
          detail::update_from_disk(staging, optimizer_, update, span, options_.simd);
      });
    });
  }

  void start_device_lane(B& backend, int number) {
    const auto staging = detail::UpdateStaging::allocate(device_staging_, options_.device_piece,
                                                         options_.type, O::moments, rounding);
    auto stream = std::make_shared<typename B::Stream>(backend.make_stream(StreamKind::transfer));
    workers_.emplace_back([this, number, staging, stream](const std::stop_token& stop) {
      serve(Tier::device, number, options_.device_piece, stop, [&](const Update& update, const auto& spans) {
        for (const UpdateSpan& span : spans)
          detail::update_through_device(*stream, staging, optimizer_, update, span);
        stream->synchronize();
      });
    });
  }

  O optimizer_;
  OffloadOptions options_;
  DeviceArena<B> device_staging_;
  HostArena<B> host_staging_;
  detail::UpdateQueue queue_;
  detail::UpdateLog log_;
  std::vector<std::jthread> workers_;  // These and the gates end before what they use.
  detail::Worker gates_;
};

}  // namespace megatrain
