// Predicts how long a step takes under a plan, by following it tile by tile. tile_times.hpp gives each tile's
// seconds of computing and its bytes on the link to the host, whose bandwidth is L in each direction.
//
// Transfers. With a weight ring of two slots or more, a tile's transfers hide behind the computing:
//
//   tile = max(computing, bytes / L)        and with one slot, computing + bytes / L
//
// The bytes are those of the busier direction. A pass takes the sum of its tiles.
//
// Updates of an element-wise rule. The host updates H parameters a second. The device updates others beside
// it, each of which costs s bytes on the link. So N parameters, while the link also carries X other bytes,
// take
//
//   updates(N, X) = (N + X / s) / (H + L / s)
//
// in the slower direction, or longer if the plan gives some tiles to one side alone. With clipping, they run
// during the next forward pass, in which a tile cannot start before updates(N, X) of itself and of all tiles
// before it. Without clipping, they run during the backward pass, which ends when they do.
//
// Updates of a tensor optimizer. They run on the compute stream while a tile is bound, so no such formula
// holds. `bound_pass` follows the three streams and the ring's slots instead.
//
// The step. For w waves,
//
//   step = max(w (forward + backward), the time of all reads and writes of the disk)
//
// where one of the passes waits for updates as above. If the plan holds all weights on the device, only one
// wave moves weights and gradients, and each of the others costs its computing and its saved activations.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "megatrain/engine/planning/tile_times.hpp"

namespace megatrain::detail {

class StepTime {
 public:
  StepTime(const Workload& w, const Machine& m, const Plan& plan, const Profile& profile,
           BatchMakeup makeup = {})
      : w_(&w),
        m_(&m),
        t_(w, m, plan, profile, makeup),
        held_waves_(static_cast<double>(plan.waves) - t_.waves),
        ring_depth_(static_cast<std::size_t>(plan.ring_depth)) {
    link_ = all().total > 0 && !w.groups.has_tensor_optimizer() ? m.busy_link_bandwidth : m.link_bandwidth;
  }

  [[nodiscard]] double operator()() const { return streamed_waves() + held_waves_ * held_wave(); }

 private:
  using Stop = TileTimes::Stop;

  /// The seconds of a wave that finds all weights on the device, and leaves its gradients there.
  [[nodiscard]] double held_wave() const {
    double time = 0;
    for (const Stop& stop : t_.stops)
      time += overlap(stop.forward, stop.saved) +
              (w_->groups.training() ? overlap(stop.backward - stop.finish, stop.saved) : 0);
    return time;
  }

  [[nodiscard]] double streamed_waves() const {
    const double disk_pass = t_.on_disk * t_.weight_bytes / m_->disk_read_bandwidth;
    if (!w_->groups.training()) return t_.waves * std::max(forward(false), disk_pass);
    // A kept gradient is written in each wave, and read in each but the first, and by the update.
    const double disk_gradients =
        t_.from_sum ? 0 : t_.waves * disk_seconds(t_.gradient_bytes, t_.gradient_bytes);
    const double disk_updates =
        disk_seconds(w_->groups.has_tensor_optimizer() ? t_.state_bytes - t_.weight_bytes : t_.state_bytes,
                     t_.state_bytes);
    const double disk = 2 * t_.waves * disk_pass + disk_gradients + disk_updates;
    if (w_->groups.has_tensor_optimizer()) return std::max(bound_step(), disk);
    const bool clips = w_->options.clip > 0;
    const bool hides = w_->options.overlap_updates;
    const double other_waves = (t_.waves - 1) * (forward(false) + backward(false));
    const double updates = clips && !hides ? update_seconds(all(), 0, 0) : 0;
    // The head's weights are needed by its one pass, which `forward` therefore waits for too.
    const double first_pass =
        std::max(forward(clips && hides, t_.resident_updates), clips ? disk_updates + disk_pass : 0);
    return std::max(first_pass + backward(!clips) + other_waves + updates, disk);
  }

  /// Parameters to update: in all, those that the host alone may take, and those that the device alone may.
  struct Backlog {
    double total = 0, host_only = 0, device_only = 0;

    void add(const Stop& stop) {
      total += stop.streamed;
      if (!stop.shares) host_only += stop.streamed;
      if (!stop.host) device_only += stop.streamed;
    }
  };

  [[nodiscard]] Backlog all() const {
    Backlog backlog;
    for (const Stop& stop : t_.stops) backlog.add(stop);
    return backlog;
  }

  /// The time to read and write so many bytes for each trained parameter on disk.
  [[nodiscard]] double disk_seconds(double read, double written) const {
    return t_.trained_on_disk * (read / m_->disk_read_bandwidth + written / m_->disk_write_bandwidth);
  }

  /// The time to clear a backlog while the link also carries `up` and `down` bytes of other traffic.
  [[nodiscard]] double update_seconds(const Backlog& b, double up, double down) const {
    const auto one_way = [&](double other, double per_parameter) {
      return std::max((b.total + other / per_parameter) / (m_->host_updates + link_ / per_parameter),
                      (b.device_only * per_parameter + other) / link_);
    };
    return std::max({b.host_only / m_->host_updates, one_way(up, t_.state_bytes + t_.gradient_bytes),
                     one_way(down, t_.state_bytes)});
  }

  [[nodiscard]] double overlap(double compute, double bytes) const {
    const double transfer = bytes / link_;
    return ring_depth_ > 1 ? std::max(compute, transfer) : compute + transfer;
  }

  /// A backward pass's gather and sum share the links between the ranks. This gives their time as the bytes
  /// that the link to the host would carry meanwhile.
  [[nodiscard]] double exchanged(const Stop& stop) const { return (stop.gather_again + stop.reduce) * link_; }

  /// The seconds of a forward pass. The device is busy with updates until `time`. If `updating`, each tile
  /// also waits for the updates of the step before.
  [[nodiscard]] double forward(bool updating, double time = 0) const {
    double up = 0, down = 0;
    Backlog backlog;
    for (const Stop& stop : t_.stops) {
      backlog.add(stop);
      if (updating) time = std::max(time, update_seconds(backlog, up, down) + stop.upload / link_);
      up += stop.upload;
      down += stop.saved;
      time += overlap(stop.forward, std::max(stop.upload + stop.gather * link_, stop.saved));
    }
    return time;
  }

  /// The seconds of a backward pass. If `updating`, it ends only when the updates that it starts have.
  [[nodiscard]] double backward(bool updating) const {
    double time = 0, up = 0, down = 0, updated = 0;
    Backlog backlog;
    for (auto stop = t_.stops.rbegin(); stop != t_.stops.rend(); ++stop) {
      const double gradient = stop->streamed * t_.gradient_bytes;
      const double incoming = stop->upload_again + stop->saved + (t_.waves > 1 ? gradient : 0);
      up += incoming;
      down += gradient;
      time += overlap(stop->backward,
                      std::max({incoming + stop->gather_again * link_, gradient, exchanged(*stop)}));
      if (!updating || stop->streamed == 0) continue;
      Backlog own;
      own.add(*stop);
      backlog.add(*stop);
      updated =
          std::max({updated, update_seconds(backlog, up, down), time + update_seconds(own, 0, gradient)});
    }
    return std::max(time, updated);
  }

  /// A step whose host tiles are updated while they are bound.
  [[nodiscard]] double bound_step() const {
    if (t_.from_sum) return bound_pass(false, false) + bound_pass(true, true);
    return t_.resident_updates + bound_pass(false, true) + (t_.waves - 1) * bound_pass(false, false) +
           t_.waves * bound_pass(true, false);
  }

  /// Follows the three streams. An upload starts when the link and a slot are free, however early that is.
  [[nodiscard]] double bound_pass(bool backward, bool updating) const {
    double time = 0, up = 0, down = 0;
    std::vector<double> slots(ring_depth_);
    std::size_t turn = 0;
    for (std::size_t i = 0; i < t_.stops.size(); ++i) {
      const Stop& stop = t_.stops[backward ? t_.stops.size() - 1 - i : i];
      const double upload = backward
                                ? std::max(stop.upload_again + stop.gather_again * link_, exchanged(stop))
                                : stop.upload + stop.gather * link_;
      const bool streamed = upload > 0;
      const double state = updating ? stop.state : 0;
      const double returned = updating ? stop.streamed * t_.weight_bytes + state : 0;
      const double gradient = t_.from_sum ? 0 : stop.streamed * t_.gradient_bytes;
      const bool gradient_comes = backward ? t_.waves > 1 : updating;
      double& slot = slots[turn % ring_depth_];
      const double incoming = upload + state + (gradient_comes ? gradient : 0) + (backward ? stop.saved : 0);
      const double outgoing = returned + (backward ? gradient : stop.saved);
      const double compute = (backward ? stop.backward : stop.forward) +
                             (updating && (returned > 0 || t_.from_sum) ? stop.update : 0);
      if (stop.in_segments) {  // Their ring is short, so each layer hides its own transfers.
        up = down = time += overlap(compute, std::max(incoming, outgoing));
        continue;
      }
      up = std::max(up, streamed ? slot : 0) + incoming / link_;
      if (incoming > 0) time = std::max(time, up);
      time += compute;
      if (outgoing > 0) down = std::max(down, time) + outgoing / link_;
      if (!streamed) continue;
      slot = returned > 0 ? down : time;
      ++turn;
    }
    return std::max(time, down);
  }

  const Workload* w_;
  const Machine* m_;
  TileTimes t_;
  double held_waves_;
  std::size_t ring_depth_;
  double link_ = 0;
};

}  // namespace megatrain::detail
