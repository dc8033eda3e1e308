// reference.json: what a run's objective knows of the starting model, so that a resume need not ask it again.
#pragma once

#include <filesystem>

#include "training/run/datasets.hpp"
#include "training/run/run_identity.hpp"

namespace command {

/// Takes over what was computed for this model and data. A file that is missing or damaged gives nothing.
void read_reference(const std::filesystem::path& file, const Job& job, const Notes& identity,
                    Lessons& lessons);
/// Does nothing for an objective without a reference. The scores can be computed again, so a failure only
/// gets a warning.
void write_reference(const std::filesystem::path& file, const Notes& identity, const Lessons& lessons);

}  // namespace command
