// Writes samples.jsonl, which has a run's answers to --sample-prompts. Each step's lines are there exactly
// once, also after a resume.
#pragma once

#include <filesystem>
#include <string>

#include "training/support/text.hpp"

namespace command {

/// Throws if `file` exists, and either no run has written it, or it is the file of the `prompts`.
void refuse_foreign_samples(const std::filesystem::path& file, const std::filesystem::path& prompts);

/// Adds all of `lines`, or throws `IoError` and adds none.
void append_samples(const std::filesystem::path& file, const std::string& lines);

/// Removes `file` if a run has written it.
void remove_samples(const std::filesystem::path& file);

/// Keeps only the whole lines of the steps up to `step`, for a run that resumes there. That step's own stay
/// only if there are all `prompts` of them, and the result says whether they do.
bool rewind_samples(const std::filesystem::path& file, Index step, Index prompts);

}  // namespace command
