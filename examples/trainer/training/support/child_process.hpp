// Finds, starts and awaits other programs.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace command {

/// A child ends with this status if its program could not be started. A shell and `env` use the same one.
inline constexpr int status_not_started = 127;

/// Returns the value of an environment variable, or an empty path if the variable is not set.
std::filesystem::path environment_path(const char* name);

/// Returns the absolute path of the first program of that name in a folder of PATH.
std::optional<std::filesystem::path> find_on_path(const char* name);

/// Returns the program of that name in the Python environment into which pip has installed this command,
/// which need not be on PATH. python/megatrain/_command.py names that folder.
std::optional<std::filesystem::path> find_among_scripts(const std::string& name);

struct ChildOptions {
  std::optional<int> input{};  ///< If there is one, this descriptor becomes the child's standard input.
  int output = STDOUT_FILENO;  ///< This one becomes its standard output.
  int errors = STDERR_FILENO;  ///< This one becomes its standard error.
  bool detached = false;       ///< Whether the child gets neither the terminal's signals nor its input.
};

/// Starts the program whose path is the first of `arguments`. The child gets SIGTERM when this process ends.
pid_t start_child(std::vector<std::string> arguments, const ChildOptions& options);

/// Waits for the child's end, and returns its status as `waitpid` gives it.
int wait_for_child(pid_t child);

}  // namespace command
