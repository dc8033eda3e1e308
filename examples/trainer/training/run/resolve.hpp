// Turns the options, as they were typed, into the description of a training run.
#pragma once

#include "training/run/datasets.hpp"
#include "training/run/run_listener.hpp"
#include "training/run/run_spec.hpp"

namespace command {

struct ResolvedRun {
  RunSpec spec;
  Datasets data;
};

/// Opens the data, chooses all defaults, and refuses a run that cannot work, with the quickest checks first.
/// `opened` comes from `open_workload`, with the same options.
///
/// This allocates nothing large, and writes only to the token cache. It can still take minutes, since it
/// tokenizes the data, and reads all data and all weights once for their fingerprints.
ResolvedRun resolve(const Options& options, const Workload& opened, RunListener& listener);

/// Returns one way of exporting the run's model.
Export export_of(const Workload& workload, ExportChoices choices, ExportKind kind);

/// Returns the smaller kind of export that holds all that the run has trained.
ExportKind trained_kind(const ModelSource& model);

}  // namespace command
