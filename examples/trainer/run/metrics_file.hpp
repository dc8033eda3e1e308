// metrics.jsonl across a resume: every step once.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "options/options.hpp"

namespace command {

/// Keeps only whole lines up to `step`. If that step's line has no evaluation, it gets what `evaluate` gives.
void rewind_metrics(const std::filesystem::path& path, Index step,
                    const std::function<std::optional<double>()>& evaluate);

}  // namespace command
