// How an exception ends the command.
#pragma once

#include <string>

namespace command {

/// Prints the exception that is being handled, behind `prefix`. Returns the exit status for it.
int report_failure(const std::string& prefix = "");

}  // namespace command
