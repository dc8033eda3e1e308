// Some messages end with a command that the user can paste into a shell. These functions spell it.
#pragma once

#include <filesystem>
#include <string>

#include "training/support/text.hpp"

namespace command {

/// Sets the first word of all suggested commands, which is otherwise "megatrain". Call it before any thread
/// starts.
void set_program_name(const std::string& name);

/// Returns a line break, the program's name, and the `arguments`, quoted as a shell needs them.
std::string suggested_command(const Words& arguments);

/// Returns the command that exports `checkpoint` to a folder that does not exist yet. An empty `type` leaves
/// the weights in the type that the run computed with.
std::string suggested_export(const std::filesystem::path& checkpoint, const std::string& type = "");

}  // namespace command
