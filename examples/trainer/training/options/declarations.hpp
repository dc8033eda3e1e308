// Binds the members of `Options` to their names, limits and descriptions.
//
// To add an option, give it a member in options.hpp and a line in declarations.cpp. It is then parsed, shown
// in --help, recorded with a run and checked on a resume. A stored run that is older than the option counts
// as having its default.
#pragma once

#include <limits>
#include <string>

#include "training/options/option_set.hpp"
#include "training/options/options.hpp"

namespace command {

/// The engine holds these numbers in floats.
inline constexpr double largest_real = std::numeric_limits<float>::max();
inline constexpr Range above_zero{std::numeric_limits<float>::min(), largest_real, "above 0"};
inline constexpr Range zero_or_more{0, largest_real, "of 0 or more"};
inline constexpr Range zero_to_one{0, 1, "from 0 to 1"};
inline constexpr Range above_zero_up_to_one{std::numeric_limits<float>::min(), 1, "above 0 and up to 1"};
inline constexpr Index most_threads = 4096;

/// Returns all options of a training run, bound to the members of `options`.
OptionSet declare_run_options(Options& options);

// The rest are the pieces of that set, for callers that take other options than a run does.

/// Declares all that comes before the machine: from the model to the checkpoints.
void declare_training_sections(OptionSet& set, Options& options);
/// Begins the section on the model. `accepted` lists what --model may be, besides a name in the cache.
void declare_model_section(OptionSet& set, ModelOptions& model, const std::string& accepted);
/// Begins the section on the data, with the options that any pass over data takes.
void declare_data_section(OptionSet& set, Options& options);
/// Begins the section on the machine, with the backend and the precision.
void declare_machine_section(OptionSet& set, Options& options);
/// Ends the section on the machine, with the budgets and the kernels.
void declare_resources(OptionSet& set, Options& options);
void declare_planner_section(OptionSet& set, PlannerOptions& planner);

/// Declares an option that takes a model's folder, or its name in the Hugging Face cache.
void declare_model_name(OptionSet& set, const std::string& name, std::string& value, const std::string& help);
void declare_model_changes(OptionSet& set, ModelOptions& model);
void declare_allow_other_base(OptionSet& set, ModelOptions& model);

}  // namespace command
