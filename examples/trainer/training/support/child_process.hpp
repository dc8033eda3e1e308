// Finds, starts and awaits other programs.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace command {

/// A child's exit status if its program could not be started, as a shell and `env` have it.
inline constexpr int status_not_started = 127;

/// Empty if the variable is not set.
std::filesystem::path environment_path(const char* name);

std::optional<std::filesystem::path> find_on_path(const char* name);

struct ChildOptions {
  int output = STDOUT_FILENO;
  int errors = STDERR_FILENO;
  bool detached = false;  ///< From the terminal's signals and input.
};

/// The first argument is the program's path. The child gets SIGTERM when this process ends.
pid_t start_child(std::vector<std::string> arguments, const ChildOptions& options);
/// Returns the status of `waitpid`.
int wait_for_child(pid_t child);

}  // namespace command
