// The form in which a run describes itself to its checkpoints, to its folder and to the other ranks.
#pragma once

#include <map>
#include <string>

namespace command {

/// Values by name, as in {"--lr", "0.001"}. Users' checkpoints store these, so a name never changes.
using Notes = std::map<std::string, std::string>;

}  // namespace command
