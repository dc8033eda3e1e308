#include "cli/launcher/launcher.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <system_error>
#include <utility>

#include "cli/launcher/launcher_environment.hpp"
#include "cli/process/signals.hpp"
#include "megatrain/ranks/timeout.hpp"
#include "training/support/child_process.hpp"
#include "training/support/text.hpp"
#include "training/team/team.hpp"

namespace command {
namespace {

/// The path by which the ranks open the pipe for their standard error.
constexpr const char* rank_errors_variable = "MEGATRAIN_RANK_ERRORS";
/// Open MPI 4 puts its own folder first on PATH, where /usr/bin/python3 would hide the user's Python.
constexpr const char* users_path_variable = "MEGATRAIN_USERS_PATH";

struct LauncherPipe {
  LauncherPipe() {
    std::array<int, 2> ends{};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0)
      throw std::system_error(errno, std::generic_category(), "cannot start mpirun");
    reader = ends[0];
    writer = ends[1];
  }

  int reader = -1;
  int writer = -1;
};

/// The last part of what was written to standard error.
struct ErrorOutput {
  std::string of_mpirun;
  std::string of_ranks;
};

void append_to_tail(std::string& tail, const std::string& more) {
  constexpr std::size_t most_bytes = 65536;
  tail += more;
  if (tail.size() > most_bytes) tail.erase(0, tail.size() - most_bytes);
}

/// Returns what `poll` has found in the pipe, and closes the pipe at its end.
std::string read_polled(pollfd& pipe) {
  if (pipe.revents == 0) return "";
  std::array<char, 4096> buffer{};
  const ssize_t size = ::read(pipe.fd, buffer.data(), buffer.size());
  if (size > 0) return {buffer.data(), static_cast<std::size_t>(size)};
  ::close(std::exchange(pipe.fd, -1));
  return "";
}

std::atomic<bool> suspension_asked = false;

/// The terminal's Ctrl-Z does not reach mpirun, so this process hands it on.
void note_suspensions() {
  struct sigaction action{};
  action.sa_handler = [](int) { suspension_asked = true; };
  action.sa_flags = SA_RESTART;
  ::sigaction(SIGTSTP, &action, nullptr);
}

/// Stops the ranks and this process, and returns once the shell lets the job go on.
void suspend_with_ranks(pid_t mpirun) {
  ::kill(mpirun, SIGTSTP);
  std::raise(SIGSTOP);
  ::kill(mpirun, SIGCONT);
}

/// Copies the ranks' output until mpirun ends, and turns the first signal into one that mpirun hands on.
ErrorOutput relay(pid_t mpirun, int output, int mpirun_errors, int rank_errors) {
  std::array pipes{pollfd{output, POLLIN, 0}, pollfd{mpirun_errors, POLLIN, 0},
                   pollfd{rank_errors, POLLIN, 0}};
  ErrorOutput errors;
  bool told_to_stop = false;
  for (;;) {
    if (!told_to_stop && stop_signal() != 0) told_to_stop = ::kill(mpirun, SIGUSR1) == 0;
    if (suspension_asked.exchange(false)) suspend_with_ranks(mpirun);
    // This process holds the ranks' pipe open itself. After mpirun's end, that is only read until it is
    // empty.
    const bool has_ended = pipes[0].fd < 0 && pipes[1].fd < 0;
    const int ready = ::poll(pipes.data(), pipes.size(), has_ended ? 0 : 100);
    if (ready == 0 && has_ended) return errors;
    if (ready <= 0) continue;
    std::cout << read_polled(pipes[0]) << std::flush;
    append_to_tail(errors.of_mpirun, read_polled(pipes[1]));
    const std::string of_ranks = read_polled(pipes[2]);
    std::cerr << of_ranks;
    append_to_tail(errors.of_ranks, of_ranks);
  }
}

std::string describe_signal(int number) {
  return text("signal ", number, " (", ::strsignal(number), ")");  // NOLINT(concurrency-mt-unsafe)
}

/// Returns the command's exit status, or throws the cause of a failure that no rank has told.
int explain_status(int status, const ErrorOutput& errors, const std::string& mpirun) {
  if (WIFEXITED(status)) {
    const int code = WEXITSTATUS(status);
    if (code == 0) return 0;
    // mpirun reports a rank's signal as a shell does. A run that was stopped and saved ends likewise.
    const int number = code - 128;
    if (asks_to_stop(number)) return 128 + (stop_signal() != 0 ? stop_signal() : number);
    if (errors.of_ranks.find("megatrain: error: ") != std::string::npos) return code < 128 ? code : 1;
    if (number > 0 && errors.of_mpirun.find(text("signal ", number, " (")) != std::string::npos) {
      throw megatrain::Error(text(
          "a rank was ended by ", describe_signal(number),
          number == SIGKILL ? ", as the system does when memory runs out; if so, lower --host-memory" : "",
          ". Checkpoints are whole, and --resume goes on from the last"));
    }
  } else if (WTERMSIG(status) == SIGUSR1 && stop_signal() != 0) {
    return 128 + stop_signal();  // The user's signal came before mpirun could hand any on.
  }
  const std::string ending =
      WIFEXITED(status) ? text("status ", WEXITSTATUS(status)) : describe_signal(WTERMSIG(status));
  const std::string said = errors.of_mpirun.substr(0, errors.of_mpirun.find_last_not_of(" \n") + 1);
  throw megatrain::Error(text("--gpus starts its ranks with ", mpirun, ", which ended with ", ending,
                              said.empty() ? " and no message" : ". It says:\n" + said));
}

}  // namespace

int launch_ranks(Index ranks, const std::vector<std::string>& arguments) {
  if (const std::string reason = why_no_ranks(); !reason.empty())
    throw UsageError("--gpus needs MPI, but " + reason);
  const auto mpirun = find_on_path("mpirun");
  if (!mpirun) {
    throw megatrain::IoError(
        "--gpus starts its ranks with mpirun, which is not on PATH; on Debian and Ubuntu: sudo apt-get "
        "install openmpi-bin");
  }
  megatrain::rank_timeout();  // A wrong value is then refused once, and not by every rank.

  // Open MPI 4 and 5 both take these spellings. The ranks bind themselves, each near its GPU.
  std::vector<std::string> line{*mpirun,
                                "-np",
                                text(ranks),
                                "--host",
                                text("localhost:", ranks),
                                "--bind-to",
                                "none",
                                std::filesystem::read_symlink("/proc/self/exe")};
  line.insert(line.end(), arguments.begin(), arguments.end());

  const LauncherPipe output;
  const LauncherPipe mpirun_errors;
  const LauncherPipe rank_errors;
  prepare_launcher_environment();
  // NOLINTBEGIN(concurrency-mt-unsafe): there is no other thread yet.
  ::setenv(rank_errors_variable, text("/proc/", ::getpid(), "/fd/", rank_errors.writer).c_str(), 1);
  ::setenv(users_path_variable, environment_path("PATH").c_str(), 1);
  if (::isatty(STDOUT_FILENO) == 1) ::setenv(terminal_variable, "1", 1);
  // NOLINTEND(concurrency-mt-unsafe)

  const pid_t child =
      start_child(line, {.output = output.writer, .errors = mpirun_errors.writer, .detached = true});
  defer_signals(Notice::none);
  note_suspensions();
  ::close(output.writer);
  ::close(mpirun_errors.writer);
  const ErrorOutput errors = relay(child, output.reader, mpirun_errors.reader, rank_errors.reader);
  return explain_status(wait_for_child(child), errors, *mpirun);
}

void connect_to_launcher() {
  if (const std::string path = environment_path(users_path_variable); !path.empty())
    ::setenv("PATH", path.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
  const int pipe = ::open(environment_path(rank_errors_variable).c_str(), O_WRONLY | O_CLOEXEC);
  if (pipe < 0) return;
  ::dup2(pipe, STDERR_FILENO);
  ::close(pipe);
}

}  // namespace command
