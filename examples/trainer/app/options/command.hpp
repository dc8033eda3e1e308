// One invocation of the program: a verb, and its options.
#pragma once

#include <cstdint>

#include "training/model/model_request.hpp"
#include "training/options/option_set.hpp"
#include "training/options/options.hpp"

namespace command {

enum class Verb : std::uint8_t { train, eval, generate, plan, export_model };

struct Command {
  Verb verb = Verb::train;
  Options options{};  ///< Those that the verb does not take keep their defaults.
};

/// Returns what a verb opens its model for.
ModelUse model_use(Verb verb);

/// Returns the options that `command.verb` takes, bound to the members of `command.options`.
OptionSet declare_options(Command& command);

}  // namespace command
