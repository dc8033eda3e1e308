// Reads and writes reference.json, which holds the starting model's scores of a run's data. With it, a resume
// need not compute them again.
#pragma once

#include <filesystem>

#include "training/events/listener.hpp"
#include "training/run/datasets.hpp"
#include "training/run/run_spec.hpp"

namespace command {

/// Gives `data` the scores in the file that were computed with this starting model on this data. A file that
/// is missing or damaged gives none.
void read_reference(const std::filesystem::path& file, const RunSpec& spec, Datasets& data,
                    Listener& listener);

/// Does nothing for an objective without a reference. The scores can be computed again, so a failure only
/// gets a warning.
void write_reference(const std::filesystem::path& file, const Notes& identity, const Datasets& data,
                     Listener& listener);

}  // namespace command
