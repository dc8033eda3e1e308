// An objective such as DPO compares the model with its reference, which is the model before the first step.
// So the starting model scores the data once, before training begins, and no second model is ever in memory.
#pragma once

#include <filesystem>
#include <functional>

#include "training/events/stop_request.hpp"
#include "training/run/datasets.hpp"
#include "training/run/run_listener.hpp"
#include "training/run/run_spec.hpp"

namespace command {

struct ReferencePass {
  /// Returns the engine with the starting weights. It is called only if something has to be scored.
  std::function<Engine&()> starting_model;
  /// Returns where reference.json lies now.
  std::function<std::filesystem::path()> locate_file;
};

/// Gives `data` all scores that the run needs: from the file if the run resumes, and otherwise from the
/// starting model. That can take hours, so the scores so far are saved by the clock, and when a stop is
/// requested. Returns false in that last case.
bool run_reference_pass(const ReferencePass& pass, const RunSpec& spec, Datasets& data, RunListener& listener,
                        StopRequest& stop);

}  // namespace command
