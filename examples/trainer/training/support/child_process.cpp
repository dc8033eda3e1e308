#include "training/support/child_process.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <sstream>
#include <system_error>

#include "megatrain/core/error.hpp"

namespace command {

std::filesystem::path environment_path(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): none is set once threads run.
  return value == nullptr ? "" : value;
}

std::optional<std::filesystem::path> find_on_path(const char* name) {
  std::istringstream folders(environment_path("PATH").string());
  for (std::string folder; std::getline(folders, folder, ':');) {
    const std::filesystem::path file = std::filesystem::path(folder) / name;
    if (::access(file.c_str(), X_OK) == 0 && !is_directory(file)) return absolute(file);
  }
  return std::nullopt;
}

std::optional<std::filesystem::path> find_among_scripts(const std::string& name) {
  const std::filesystem::path folder = environment_path("MEGATRAIN_SCRIPTS");
  if (folder.empty() || ::access((folder / name).c_str(), X_OK) != 0) return std::nullopt;
  return folder / name;
}

pid_t start_child(std::vector<std::string> arguments, const ChildOptions& options) {
  std::vector<char*> argv;
  argv.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);

  // This forks, because posix_spawn cannot tie the child's life to this process.
  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child < 0)
    throw megatrain::IoError("cannot run " + arguments[0] + ": " + std::generic_category().message(errno));
  if (child > 0) return child;

  // Other threads may have held locks at the fork, so the child makes nothing but system calls from here on.
  ::prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (options.detached) {
    ::setsid();
    ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  }
  if (options.input) ::dup2(*options.input, STDIN_FILENO);
  const bool parent_lives = ::getppid() == parent;  // It may have ended before the call of prctl.
  if (parent_lives && ::dup2(options.output, STDOUT_FILENO) >= 0 &&
      ::dup2(options.errors, STDERR_FILENO) >= 0)
    ::execv(argv[0], argv.data());
  ::_exit(status_not_started);
}

int wait_for_child(pid_t child) {
  int status = 0;
  while (::waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) throw std::system_error(errno, std::generic_category(), "cannot wait for a program");
  }
  return status;
}

}  // namespace command
