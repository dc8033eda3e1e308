#include "job/prepare_process.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <optional>
#include <sstream>
#include <system_error>

#include "megatrain/core/error.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

constexpr const char* program_name = "megatrain-prepare";
/// As a shell and `env` have it.
constexpr int status_not_started = 127;

std::optional<fs::path> find_on_path(const char* name) {
  std::istringstream folders(environment_path("PATH").string());
  for (std::string folder; std::getline(folders, folder, ':');) {
    const fs::path file = fs::path(folder) / name;
    if (::access(file.c_str(), X_OK) == 0 && !fs::is_directory(file)) return fs::absolute(file);
  }
  return std::nullopt;
}

fs::path find_program() {
  std::error_code error;
  fs::path beside = fs::read_symlink("/proc/self/exe", error).replace_filename(program_name);
  if (!error && ::access(beside.c_str(), X_OK) == 0) return beside;
  if (const auto found = find_on_path(program_name)) return *found;
  throw megatrain::IoError(std::string(program_name) +
                           ", which tokenizes the data, is neither beside this program nor on PATH; build or "
                           "install megatrain again");
}

/// Returns the status of `waitpid`.
int run_child(std::vector<std::string> arguments) {
  std::vector<char*> argv;
  argv.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);

  // posix_spawn cannot tie the child's life to ours. Other threads may hold locks, so it makes only system
  // calls.
  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (::getppid() == parent && ::dup2(STDERR_FILENO, STDOUT_FILENO) >= 0) ::execv(argv[0], argv.data());
    ::_exit(status_not_started);
  }
  int status = 0;
  while (child < 0 || ::waitpid(child, &status, 0) < 0) {
    if (child > 0 && errno == EINTR) continue;
    throw megatrain::IoError("cannot run " + arguments[0] + ": " + std::generic_category().message(errno));
  }
  return status;
}

}  // namespace

fs::path environment_path(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): the command never sets a variable.
  return value == nullptr ? "" : value;
}

void run_prepare(const fs::path& file, std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), find_program());
  arguments.push_back(file.native().starts_with('-') ? "./" + file.string() : file.string());
  const int status = run_child(arguments);
  if (WIFEXITED(status) && WEXITSTATUS(status) == 0) return;

  const std::string failure = "cannot tokenize " + file.string() + ": " + program_name;
  if (WIFSIGNALED(status)) {
    throw megatrain::IoError(failure + " was ended by signal " + std::to_string(WTERMSIG(status)));
  }
  if (WEXITSTATUS(status) != status_not_started)
    throw megatrain::InvalidArgument(failure + " gave the cause above");
  if (find_on_path("python3")) throw megatrain::IoError(failure + " cannot be started; install it again");
  throw megatrain::IoError(failure +
                           " needs Python 3.10 or newer, and python3 is not on PATH; on Debian and "
                           "Ubuntu: sudo apt-get install python3 python3-venv");
}

}  // namespace command
