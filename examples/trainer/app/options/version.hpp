// The answer to --version.
#pragma once

#include <string>

namespace command {

/// The first line has the version. Each further line says whether this build has one optional component.
std::string describe_version();

}  // namespace command
