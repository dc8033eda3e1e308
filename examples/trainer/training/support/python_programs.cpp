#include "training/support/python_programs.hpp"

#include <sys/wait.h>

#include <filesystem>
#include <system_error>

#include "training/support/child_process.hpp"

namespace command {
namespace {

Words& python_launcher() {
  static Words launcher;
  return launcher;
}

}  // namespace

void set_python_launcher(const Words& launcher) { python_launcher() = launcher; }

bool has_python_launcher() { return !python_launcher().empty(); }

Words python_program(const std::string& name, const std::string& purpose) {
  if (has_python_launcher()) {
    Words words = python_launcher();
    words.push_back(name);
    return words;
  }
  // The copy beside this program comes first, because it is of the same version.
  if (const auto script = find_among_scripts(name)) return {script->string()};
  std::error_code error;
  const auto beside = std::filesystem::read_symlink("/proc/self/exe", error).replace_filename(name);
  if (!error && ::access(beside.c_str(), X_OK) == 0) return {beside.string()};
  if (const auto found = find_on_path(name.c_str())) return {found->string()};
  throw megatrain::IoError(
      text(name, ", which ", purpose,
           ", is neither beside this program nor on PATH; build or install megatrain again"));
}

void require_success(const std::string& name, int status, const std::string& task, const std::string& cause) {
  if (WIFEXITED(status) && WEXITSTATUS(status) == 0) return;
  const std::string failure = "cannot " + task + ": ";
  if (!cause.empty()) throw megatrain::InvalidArgument(failure + cause);
  if (WIFSIGNALED(status))
    throw megatrain::IoError(text(failure, name, " was ended by signal ", WTERMSIG(status)));
  if (WEXITSTATUS(status) != status_not_started)
    throw megatrain::InvalidArgument(failure + name + " gave the cause above");

  // The script did not start at all. The usual cause is that its first line finds no Python.
  if (find_on_path("python3"))
    throw megatrain::IoError(failure + name + " cannot be started; install it again");
  throw megatrain::IoError(failure + name +
                           " needs Python 3.10 or newer, and python3 is not on PATH; on Debian and "
                           "Ubuntu: sudo apt-get install python3 python3-venv");
}

}  // namespace command
