// Scores a model on some data, without training it.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "training/data/data.hpp"
#include "training/events/listener.hpp"
#include "training/events/stop_request.hpp"
#include "training/workload/workload.hpp"

namespace command {

struct ResolvedEvaluation {
  Workload workload;                          ///< Has the objective and the batch that suit the data.
  std::vector<std::unique_ptr<Data>> sets{};  ///< Has one entry for each name of --data.
  /// Whether the data are preference pairs, on which an adapter's rewards over its base are measured.
  bool compares_with_base = false;
};

/// Opens the data, and fits one batch to all of it. `opened` comes from `open_workload`, with the same
/// options.
ResolvedEvaluation resolve_evaluation(const Options& options, const Workload& opened, Listener& listener);

/// Refuses an evaluation that does not fit, allocates the engine, and scores each set in turn. `on_tally`
/// gets the index and the sums of each as soon as they are known.
void run_evaluation(ResolvedEvaluation& evaluation,
                    const std::function<void(std::size_t, const Tally&)>& on_tally, Listener& listener,
                    const StopRequest& stop);

}  // namespace command
