// Checks that all ranks have opened the same things. Each reads its own share of the weights, so ranks whose
// machines have different files at one path would train a mixture of them.
#pragma once

#include <filesystem>
#include <string>

namespace command {

class Job;

/// All ranks call it. Returns the refusal if a rank's model, adapter or options differ from rank 0's, and
/// else nothing. `checkpoint` is the one that the model comes from, if any.
std::string compare_jobs_of_ranks(const Job& job, const std::filesystem::path& checkpoint);

/// The same for a checkpoint that all are about to load.
std::string compare_checkpoints_of_ranks(const std::filesystem::path& checkpoint);

}  // namespace command
