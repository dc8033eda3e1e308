#include "run/signals.hpp"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <string_view>

namespace command {
namespace {

/// `timeout` and other wrappers signal both the process and its group. That counts as one.
constexpr std::int64_t echo_milliseconds = 50;

// The first signal's time times 256, plus its number: one value, since handlers may run on two threads at
// once.
std::atomic<std::int64_t> first_signal = 0;
static_assert(decltype(first_signal)::is_always_lock_free);

void note_signal(int number) {
  const int saved_errno = errno;
  timespec time{};
  ::clock_gettime(CLOCK_MONOTONIC, &time);
  const std::int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
  if (std::int64_t first = 0; first_signal.compare_exchange_strong(first, now * 256 + number)) {
    std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C has also ended whatever read the output.
    constexpr std::string_view notice =
        "\nmegatrain: stopping once the work is saved; a second signal ends at once\n";
    [[maybe_unused]] const auto written = ::write(STDERR_FILENO, notice.data(), notice.size());
  } else if (first % 256 != number || now - first / 256 > echo_milliseconds) {
    std::signal(number, SIG_DFL);
    std::raise(number);
    ::_exit(128 + number);  // Reached by a container's first process, which has no default action.
  }
  errno = saved_errno;
}

}  // namespace

void defer_signals() {
  struct sigaction action{};
  action.sa_handler = note_signal;
  action.sa_flags = SA_RESTART | SA_NODEFER;
  for (const int number : {SIGINT, SIGTERM}) ::sigaction(number, &action, nullptr);
}

int stop_signal() { return static_cast<int>(first_signal % 256); }

}  // namespace command
