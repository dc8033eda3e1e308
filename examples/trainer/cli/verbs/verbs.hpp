// What the command does. Each verb throws on failure.
#pragma once

#include "training/options/options.hpp"

namespace command {

/// Returns the exit status, which tells whether a signal stopped the run.
int train(const Options& options);
void eval(const Options& options);
void plan(const Options& options);
void export_checkpoint(const Options& options);

}  // namespace command
