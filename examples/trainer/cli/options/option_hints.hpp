// What a user may have meant by an option that does not exist.
#pragma once

#include <string>
#include <vector>

namespace command {

/// Our name for an option of TRL, transformers or PEFT, or the one among `known` that differs by a letter or
/// two. Empty if there is neither. The names have no leading dashes.
std::string hint_for_unknown_option(const std::string& unknown, const std::vector<std::string>& known);

}  // namespace command
