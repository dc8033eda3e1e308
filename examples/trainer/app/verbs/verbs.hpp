// What the command does. Each verb has a file of its own, prints its results, and throws on failure.
#pragma once

#include <filesystem>
#include <string>

#include "app/options/command.hpp"
#include "app/reports/console.hpp"
#include "training/events/stop_request.hpp"

namespace command {

/// Calls one of the functions below, and returns the exit status.
int run_verb(const Command& command, StopRequest& stop);

struct TrainOutcome {
  int status = 0;  ///< The exit status, which tells whether a signal has stopped the run.
  std::filesystem::path folder{};
};

TrainOutcome train(const Options& options, Console& console, StopRequest& stop);
void eval(const Options& options, StopRequest& stop);
/// Returns the exit status, which tells whether a signal has stopped the work.
int generate(const Options& options, Console& console, StopRequest& stop);
void plan(const Options& options, StopRequest& stop);
/// Returns what `plan` prints with --json.
std::string plan_as_json(const Options& options, Listener& listener, StopRequest& stop);
void export_model(const Options& options);

}  // namespace command
