// Spells a run's options as its checkpoints store them, so that a resume can compare them.
#pragma once

#include <string>

#include "training/options/option_set.hpp"
#include "training/options/options.hpp"
#include "training/support/notes.hpp"

namespace command {

/// Returns a note, such as {"--lr", "0.001"}, for each option of a run that has this `policy`. A flag is "on"
/// or "off", and an option that is not set has an empty note.
Notes note_options(Options options, OnResume policy);

/// Returns the notes of all options that decide the mathematics.
Notes note_decisive_options(const Options& options);

/// Returns the options that have this `policy` and are set, as they would stand on a command line.
std::string spell_options(Options options, OnResume policy);

}  // namespace command
