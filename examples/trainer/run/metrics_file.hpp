// metrics.jsonl across a resume: every step once.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "data/data.hpp"

namespace command {

/// Keeps only whole lines up to `step`. If that step's line has no evaluation, it gets what `evaluate` gives.
/// It calls `seen(step, loss)` for each evaluation that stays, with step 0 for the starting model.
void rewind_metrics(const std::filesystem::path& path, Index step,
                    const std::function<std::optional<Scores>()>& evaluate,
                    const std::function<void(Index, double)>& seen);

}  // namespace command
