// What the command does. Each verb throws on failure.
#pragma once

#include "options.hpp"

namespace command {

void train(const Options& options);
void eval(const Options& options);
void plan(const Options& options);

}  // namespace command
