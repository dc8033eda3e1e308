// Says when a run has done so much unsaved work that it should save.
#pragma once

#include <algorithm>

#include "megatrain/core/types.hpp"
#include "training/support/stopwatch.hpp"

namespace command {

class SaveClock {
 public:
  /// With 0 `minutes`, no save is ever due. The `bytes` of one save tell how long the first will take.
  SaveClock(double minutes, megatrain::Index bytes)
      : wanted_seconds_(60 * minutes), save_seconds_(static_cast<double>(bytes) / assumed_bytes_per_second) {}

  [[nodiscard]] bool is_on() const { return wanted_seconds_ > 0; }

  /// Returns the seconds of work between two saves. They are as many as were asked for, or more if saving
  /// would otherwise take over 5% of the run.
  [[nodiscard]] double interval() const { return std::max(wanted_seconds_, 20 * save_seconds_); }

  /// After a save that has failed, the next one is due after a tenth of the interval.
  [[nodiscard]] bool is_due() const {
    return is_on() && unsaved_.seconds() >= interval() * (has_failed_ ? 0.1 : 1);
  }

  /// Notes that the work which a kill would lose begins now.
  void restart() {
    unsaved_ = {};
    has_failed_ = false;
  }

  void note_save(double seconds) {
    save_seconds_ = seconds;
    restart();
  }

  void note_failure() {
    unsaved_ = {};
    has_failed_ = true;
  }

 private:
  static constexpr double assumed_bytes_per_second = 2e9;

  double wanted_seconds_;
  double save_seconds_;  // What the last save took.
  bool has_failed_ = false;
  Stopwatch unsaved_;
};

}  // namespace command
