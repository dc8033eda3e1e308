// When a run saves by the clock.
#pragma once

#include <algorithm>

#include "training/support/text.hpp"

namespace command {

class SaveClock {
 public:
  /// With 0 minutes no save is ever due. `bytes` are those of a save, and tell how long the first will take.
  SaveClock(double minutes, Index bytes)
      : wanted_seconds_(60 * minutes), save_seconds_(static_cast<double>(bytes) / assumed_bytes_per_second) {}

  [[nodiscard]] bool is_on() const { return wanted_seconds_ > 0; }
  /// The seconds of work between two saves: as wanted, or more if saving would take 5% of the run.
  [[nodiscard]] double interval() const { return std::max(wanted_seconds_, 20 * save_seconds_); }
  [[nodiscard]] bool is_due() const {
    return is_on() && since_.seconds() >= interval() * (failed_ ? 0.1 : 1);
  }

  /// The work that a kill would lose begins now.
  void restart() {
    since_ = {};
    failed_ = false;
  }
  void note_save(double seconds) {
    save_seconds_ = seconds;
    restart();
  }
  /// The next try comes after a tenth of the interval.
  void note_failure() {
    since_ = {};
    failed_ = true;
  }

 private:
  static constexpr double assumed_bytes_per_second = 2e9;

  double wanted_seconds_;
  double save_seconds_;
  bool failed_ = false;
  Stopwatch since_;
};

}  // namespace command
