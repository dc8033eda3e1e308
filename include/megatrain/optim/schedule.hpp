// Learning rate schedules.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "megatrain/core/error.hpp"

namespace megatrain {

enum class ScheduleKind : std::uint8_t { constant, cosine, linear, wsd };

/// Gives the learning rate of each step. The rate rises in a line to `peak` at step `warmup`. Then it falls
/// towards `final_fraction` of the peak, which it would reach one step after the last. So no step is wasted
/// on a rate of zero.
///
///   const Schedule rate{.peak = 3e-4, .kind = ScheduleKind::cosine, .warmup = 100, .steps = 1000};
///   trainer.step(batch, rate(step));
struct Schedule {
  double peak = 0;
  ScheduleKind kind = ScheduleKind::constant;
  Index warmup = 0;
  Index steps = 0;
  double final_fraction = 0;
  /// With `wsd` (warmup, stable, decay), the rate stays at its peak until these last steps, which follow a
  /// cosine.
  Index decay_steps = 0;

  /// Steps count from 1.
  double operator()(Index step) const {
    detail::require(step >= 1, "a schedule's steps count from 1, not ", step);
    if (step <= warmup) return peak * static_cast<double>(step) / static_cast<double>(warmup);
    const Index stable_until = kind == ScheduleKind::wsd ? std::max(warmup, steps - decay_steps) : warmup;
    if (kind == ScheduleKind::constant || step <= stable_until) return peak;

    const auto decayed_steps = static_cast<double>(step - stable_until - 1);
    const auto decay_length = static_cast<double>(std::max<Index>(steps - stable_until, 1));
    const double progress = std::min(decayed_steps / decay_length, 1.0);
    const double left =
        kind == ScheduleKind::linear ? 1 - progress : (1 + std::cos(std::numbers::pi * progress)) / 2;
    return peak * (final_fraction + (1 - final_fraction) * left);
  }
};

}  // namespace megatrain
