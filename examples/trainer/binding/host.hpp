// The program that has loaded the module, as the training code sees it. module.cpp implements this in
// Python's terms.
//
// This header and session.hpp include little, and no header of Python. So module.cpp, which is compiled anew
// for each Python, compiles in seconds, and all other code is compiled once for the module and the command.
#pragma once

#include <string>

#include "megatrain/core/types.hpp"

namespace command {

/// Each member is called on the thread that has called the session. None may throw: a host that has a failure
/// of its own requests a stop instead.
class Host {
 public:
  Host() = default;
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  virtual ~Host() = default;

  /// Shows lines that the command would write to standard output, or if `is_aside` to standard error.
  virtual void write(const std::string& lines, bool is_aside) = 0;
  /// Shows the `share` of a slow task that is done, from 0 to 1. An empty `task` says that it has ended.
  virtual void show_task(const std::string& task, double share) = 0;

  /// A run of so many `steps` goes on after the `taken` ones.
  virtual void begin_steps(megatrain::Index taken, megatrain::Index steps) = 0;
  /// `metrics` is the step's line of metrics.jsonl.
  virtual void report_step(const std::string& metrics) = 0;

  /// Answers a request to the rewards, if those are the host's own functions. Both texts are JSON.
  virtual std::string ask_rewards(const std::string& request) = 0;

  /// Returns 0, or the number of the signal that has asked for a stop.
  virtual int stop_cause() = 0;
  /// Another rank has got this signal.
  virtual void request_stop(int cause) = 0;
};

}  // namespace command
