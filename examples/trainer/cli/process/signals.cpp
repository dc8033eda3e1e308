#include "cli/process/signals.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <ctime>
#include <string_view>

// A handler may run on any thread, and on two at once. So the handlers use only lock-free atomics and the
// system calls that are safe in a handler.
namespace command {
namespace {

/// A user or a scheduler demands the end with these. A second demand ends the process at once.
constexpr std::array demanding_signals{SIGINT, SIGTERM};
/// These come from a lost terminal, or from a scheduler that warns of a time limit. They may repeat, and a
/// SIGTERM follows them, so they never count towards ending at once.
constexpr std::array warning_signals{SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU};

/// `timeout` and other wrappers signal both a process and its group. The same signal within this time is an
/// echo of the first, and not a second demand.
constexpr std::int64_t echo_milliseconds = 50;

/// The first demand, as its time in milliseconds times `signal_numbers`, plus its signal's number. It is one
/// value, so that a handler sets both at once. It is 0 until there is a demand.
std::atomic<std::int64_t> first_demand = 0;
constexpr std::int64_t signal_numbers = 256;
static_assert(decltype(first_demand)::is_always_lock_free);

std::atomic<int> first_signal = 0;  // This may be a demand or a warning.
std::atomic<StopNotice> stop_notice = StopNotice::at_once;
std::atomic<bool> stop_was_announced = false;
std::atomic<bool> got_sigpipe = false;

void announce_stop_once() {
  if (stop_notice == StopNotice::never || stop_was_announced.exchange(true)) return;
  const int errno_of_interrupted_code = errno;
  constexpr std::string_view notice =
      "\nmegatrain: stopping once the work is saved; a second Ctrl-C or SIGTERM ends at once\n";
  [[maybe_unused]] const auto written = ::write(STDERR_FILENO, notice.data(), notice.size());
  errno = errno_of_interrupted_code;
}

void note_stop_signal(int number) {
  int no_signal = 0;
  first_signal.compare_exchange_strong(no_signal, number);
  const bool awaits_confirmation = number == SIGTERM && stop_notice == StopNotice::sigterm_when_confirmed;
  if (!awaits_confirmation) announce_stop_once();
}

std::int64_t monotonic_milliseconds() {
  timespec time{};
  ::clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
}

void note_demand(int number) {
  const std::int64_t now = monotonic_milliseconds();
  std::int64_t earlier = 0;  // If there was an earlier demand, the exchange fails and writes that one here.
  if (first_demand.compare_exchange_strong(earlier, now * signal_numbers + number)) {
    note_stop_signal(number);
    return;
  }
  const bool is_echo =
      earlier % signal_numbers == number && now - earlier / signal_numbers <= echo_milliseconds;
  if (is_echo) return;
  std::signal(number, SIG_DFL);
  std::raise(number);
  ::_exit(128 +
          number);  // A container's first process gets here, because signals have no default action on it.
}

/// The handler does not block its own signal, so that `note_demand` can raise it.
void install_handler(int number, void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART | SA_NODEFER;
  ::sigaction(number, &action, nullptr);
}

bool is_signal_ignored(int number) {
  struct sigaction action{};
  return ::sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

}  // namespace

int SignalStop::cause() const { return first_signal; }

void SignalStop::confirm(int cause) {
  note_stop_signal(cause);
  announce_stop_once();
}

void SignalStop::expect_unsaved_work() {
  defers_ = true;
  stop_notice = notice_;
  for (const int number : demanding_signals) install_handler(number, note_demand);
  for (const int number : warning_signals) {
    // A warning that the user has turned off, as `nohup` does with SIGHUP, stays off.
    if (!is_signal_ignored(number)) install_handler(number, note_stop_signal);
  }
}

void SignalStop::begin_skippable_work() {
  stop_notice = StopNotice::never;
  if (!is_signal_ignored(SIGINT)) install_handler(SIGINT, note_demand);
}

void SignalStop::end_skippable_work() {
  if (!is_signal_ignored(SIGINT)) install_handler(SIGINT, SIG_DFL);
  first_signal = 0;
  first_demand = 0;
}

bool asks_to_stop(int number) {
  return std::ranges::count(demanding_signals, number) > 0 || std::ranges::count(warning_signals, number) > 0;
}

void survive_closed_pipes() {
  install_handler(SIGPIPE, [](int /*number*/) { got_sigpipe = true; });
}

bool pipe_was_closed() { return got_sigpipe; }

}  // namespace command
