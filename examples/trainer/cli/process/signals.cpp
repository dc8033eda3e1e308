#include "cli/process/signals.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <string_view>

namespace command {
namespace {

constexpr std::array demands{SIGINT, SIGTERM};
/// A lost terminal and the warnings of schedulers. They repeat, and a SIGTERM follows them, so they never
/// count towards ending at once.
constexpr std::array warnings{SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU};

/// `timeout` and other wrappers signal both the process and its group. That counts as one.
constexpr std::int64_t echo_milliseconds = 50;

// The time of the first SIGINT or SIGTERM times 256, plus its number: one value, since handlers may run on
// two threads at once.
std::atomic<std::int64_t> first_demand = 0;
std::atomic<int> first_signal = 0;
std::atomic<bool> closed_pipe = false;
std::atomic<bool> tells = true;
std::atomic<bool> told = false;
std::atomic<bool> doubts_sigterm = false;
static_assert(decltype(first_demand)::is_always_lock_free);

void tell_once() {
  if (!tells || told.exchange(true)) return;
  const int saved_errno = errno;
  constexpr std::string_view notice =
      "\nmegatrain: stopping once the work is saved; a second Ctrl-C or SIGTERM ends at once\n";
  [[maybe_unused]] const auto written = ::write(STDERR_FILENO, notice.data(), notice.size());
  errno = saved_errno;
}

void note_signal(int number) {
  int none = 0;
  first_signal.compare_exchange_strong(none, number);
  if (number != SIGTERM || !doubts_sigterm) tell_once();
}

void note_demand(int number) {
  timespec time{};
  ::clock_gettime(CLOCK_MONOTONIC, &time);
  const std::int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
  if (std::int64_t first = 0; first_demand.compare_exchange_strong(first, now * 256 + number)) {
    note_signal(number);
  } else if (first % 256 != number || now - first / 256 > echo_milliseconds) {
    std::signal(number, SIG_DFL);
    std::raise(number);
    ::_exit(128 + number);  // Reached by a container's first process, which has no default action.
  }
}

void handle(int number, void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART | SA_NODEFER;
  ::sigaction(number, &action, nullptr);
}

bool is_ignored(int number) {
  struct sigaction action{};
  return ::sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

}  // namespace

void doubt_sigterm() { doubts_sigterm = true; }

void confirm_signal(int number) {
  note_signal(number);
  tell_once();
}

bool asks_to_stop(int number) {
  return std::ranges::count(demands, number) + std::ranges::count(warnings, number) > 0;
}

void defer_signals(Notice notice) {
  tells = notice == Notice::printed;
  for (const int number : demands) handle(number, note_demand);
  for (const int number : warnings) {
    if (!is_ignored(number)) handle(number, note_signal);
  }
}

int stop_signal() { return first_signal; }

void survive_closed_pipes() {
  handle(SIGPIPE, [](int) { closed_pipe = true; });
}

bool pipe_was_closed() { return closed_pipe; }

}  // namespace command
