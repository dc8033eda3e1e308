#include "cli/launcher/launcher.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <system_error>
#include <utility>

#include "cli/launcher/launcher_environment.hpp"
#include "cli/launcher/rank_process.hpp"
#include "cli/process/signals.hpp"
#include "megatrain/ranks/timeout.hpp"
#include "training/support/child_process.hpp"
#include "training/support/text.hpp"
#include "training/team/team.hpp"

namespace command {
namespace {

/// A shell, and mpirun too, reports a process that a signal has ended as this status plus the signal's
/// number.
constexpr int status_of_signals = 128;

/// The two ends of a pipe. What is not closed by hand stays open until the process ends, which is soon after.
struct LauncherPipe {
  int reader = -1;
  int writer = -1;
};

LauncherPipe open_launcher_pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot start mpirun");
  return {.reader = ends[0], .writer = ends[1]};
}

struct LauncherPipes {
  LauncherPipe output = open_launcher_pipe();         ///< The ranks' standard output, which mpirun passes on.
  LauncherPipe mpirun_errors = open_launcher_pipe();  ///< mpirun's own standard error.
  LauncherPipe rank_errors = open_launcher_pipe();    ///< The ranks' standard error, which bypasses mpirun.
};

/// The last of what was written to standard error, from which a failure is explained.
struct ErrorOutput {
  std::string of_mpirun;
  std::string of_ranks;
};

void append_to_tail(std::string& tail, const std::string& more) {
  constexpr std::size_t most_bytes = 65536;
  tail += more;
  if (tail.size() > most_bytes) tail.erase(0, tail.size() - most_bytes);
}

/// Returns what `poll` has found in a pipe. At the pipe's end it closes it, and sets its descriptor to -1.
std::string read_polled(pollfd& pipe) {
  if (pipe.revents == 0) return "";
  std::array<char, 4096> buffer{};
  const ssize_t size = ::read(pipe.fd, buffer.data(), buffer.size());
  if (size > 0) return {buffer.data(), static_cast<std::size_t>(size)};
  ::close(std::exchange(pipe.fd, -1));
  return "";
}

std::atomic<bool> suspension_asked = false;

/// The terminal's Ctrl-Z does not reach the detached mpirun, so this process notes it and hands it on.
void note_suspensions() {
  struct sigaction action{};
  action.sa_handler = [](int /*number*/) { suspension_asked = true; };
  action.sa_flags = SA_RESTART;
  ::sigaction(SIGTSTP, &action, nullptr);
}

/// Stops the ranks and this process, and returns once the shell lets the job go on.
void suspend_with_ranks(pid_t mpirun) {
  ::kill(mpirun, SIGTSTP);
  std::raise(SIGSTOP);
  ::kill(mpirun, SIGCONT);
}

/// Copies the ranks' output to the user, and the user's signals to the ranks, until mpirun has ended.
ErrorOutput relay_until_end(pid_t mpirun, const LauncherPipes& pipes, const StopRequest& stop) {
  constexpr int milliseconds_between_looks = 100;  // A signal waits at most this long to be handed on.
  const auto reading = [](const LauncherPipe& pipe) {
    return pollfd{.fd = pipe.reader, .events = POLLIN, .revents = 0};
  };
  std::array polled{reading(pipes.output), reading(pipes.mpirun_errors), reading(pipes.rank_errors)};
  auto& [output, mpirun_errors, rank_errors] = polled;

  ErrorOutput errors;
  bool has_handed_on_stop = false;
  for (;;) {
    if (!has_handed_on_stop && stop.is_requested()) has_handed_on_stop = ::kill(mpirun, SIGUSR1) == 0;
    if (suspension_asked.exchange(false)) suspend_with_ranks(mpirun);

    // mpirun's two pipes close when it ends. The ranks' pipe never closes, because this process holds it open
    // itself, so from then on it is read only until it is empty.
    const bool mpirun_has_ended = output.fd < 0 && mpirun_errors.fd < 0;
    const int ready = ::poll(polled.data(), polled.size(), mpirun_has_ended ? 0 : milliseconds_between_looks);
    if (ready == 0 && mpirun_has_ended) return errors;
    if (ready <= 0) continue;

    std::cout << read_polled(output) << std::flush;
    append_to_tail(errors.of_mpirun, read_polled(mpirun_errors));
    const std::string from_ranks = read_polled(rank_errors);
    std::cerr << from_ranks;
    append_to_tail(errors.of_ranks, from_ranks);
  }
}

std::string describe_signal(int number) {
  return text("signal ", number, " (", ::strsignal(number), ")");  // NOLINT(concurrency-mt-unsafe)
}

/// Turns the way in which mpirun ended, as `waitpid` gives it, into the command's exit status. If the run has
/// failed and no rank has said why, it throws the cause instead.
int explain_status(int status, const ErrorOutput& errors, const std::string& mpirun,
                   const StopRequest& stop) {
  if (WIFEXITED(status)) {
    const int code = WEXITSTATUS(status);
    if (code == 0) return 0;
    const int signal_of_rank = code - status_of_signals;
    // The run was stopped. The ranks know only of SIGUSR1, so the user's own signal is reported if there was
    // one.
    if (asks_to_stop(signal_of_rank))
      return status_of_signals + (stop.is_requested() ? stop.cause() : signal_of_rank);
    // A rank has told the cause already.
    if (errors.of_ranks.find("megatrain: error: ") != std::string::npos)
      return code < status_of_signals ? code : 1;
    // mpirun has high statuses of its own too, so a signal counts only if mpirun names it.
    if (signal_of_rank > 0 &&
        errors.of_mpirun.find(text("signal ", signal_of_rank, " (")) != std::string::npos) {
      const char* hint = signal_of_rank == SIGKILL
                             ? ", as the system does when memory runs out; if so, lower --host-memory"
                             : "";
      throw megatrain::Error(text("a rank was ended by ", describe_signal(signal_of_rank), hint,
                                  ". Checkpoints are whole, and --resume goes on from the last"));
    }
  } else if (WTERMSIG(status) == SIGUSR1 && stop.is_requested()) {
    return status_of_signals +
           stop.cause();  // The user's signal came before mpirun was ready to hand any on.
  }

  const std::string ending =
      WIFEXITED(status) ? text("status ", WEXITSTATUS(status)) : describe_signal(WTERMSIG(status));
  const std::string message = errors.of_mpirun.substr(0, errors.of_mpirun.find_last_not_of(" \n") + 1);
  throw megatrain::Error(text("--gpus starts its ranks with ", mpirun, ", which ended with ", ending,
                              message.empty() ? " and no message" : ". It says:\n" + message));
}

std::filesystem::path find_mpirun() {
  const std::string reason = why_no_ranks();
  if (!reason.empty()) throw UsageError("--gpus needs MPI, but " + reason);
  // An MPI in the command's own Python environment is also the one that the ranks load.
  if (const auto mpirun = find_among_scripts("mpirun")) return *mpirun;
  if (const auto mpirun = find_on_path("mpirun")) return *mpirun;
  throw megatrain::IoError(
      "--gpus starts its ranks with mpirun, which is not on PATH; on Debian and Ubuntu: sudo apt-get "
      "install openmpi-bin");
}

/// Open MPI 4 and 5 both take these spellings. mpirun binds no rank to cores: each binds itself, near its
/// GPU.
std::vector<std::string> mpirun_line(const std::filesystem::path& mpirun, Index ranks,
                                     const std::vector<std::string>& arguments) {
  std::vector<std::string> line{mpirun,      "-np", text(ranks), "--host", text("localhost:", ranks),
                                "--bind-to", "none"};
  line.push_back(std::filesystem::read_symlink("/proc/self/exe"));
  line.insert(line.end(), arguments.begin(), arguments.end());
  return line;
}

}  // namespace

int launch_ranks(Index ranks, const std::vector<std::string>& arguments) {
  // 1. Refuse here what every rank would otherwise refuse by itself, such as a wrong timeout.
  const std::filesystem::path mpirun = find_mpirun();
  megatrain::rank_timeout();

  // 2. Start mpirun. Only it may keep its two pipes open for writing, so that they close when it ends.
  const LauncherPipes pipes;
  prepare_launcher_environment();
  set_variables_for_ranks(pipes.rank_errors.writer);
  const pid_t child =
      start_child(mpirun_line(mpirun, ranks, arguments),
                  {.output = pipes.output.writer, .errors = pipes.mpirun_errors.writer, .detached = true});
  SignalStop stop(StopNotice::never);  // Rank 0 tells the user.
  stop.expect_unsaved_work();
  note_suspensions();
  ::close(pipes.output.writer);
  ::close(pipes.mpirun_errors.writer);

  // 3. Wait for its end.
  const ErrorOutput errors = relay_until_end(child, pipes, stop);
  return explain_status(wait_for_child(child), errors, mpirun, stop);
}

}  // namespace command
