// Numbers and messages as people read and write them.
#pragma once

#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "megatrain/core/error.hpp"
#include "training/support/stopwatch.hpp"

namespace command {

using megatrain::format_bytes;
using megatrain::Index;

/// Options that are unknown, out of range or at odds with each other.
struct UsageError : megatrain::InvalidArgument {
  using InvalidArgument::InvalidArgument;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream joined;
  (joined << ... << parts);
  return joined.str();
}

std::string join(const std::vector<std::string>& words, std::string_view separator);

/// Writes to standard output at once, also if that is a pipe.
void print(const std::string& lines);
/// Writes "megatrain: warning: ..." to standard error.
void warn(const std::string& message);

/// One line of a report: a label, and its value in a column.
std::string field(std::string_view label, const std::string& value);

std::string fixed(double value, int decimals);
/// The shortest text that reads back as the same number, or none for no number.
std::string exact(std::optional<double> value);
/// "65,536"
std::string grouped(Index value);
/// "1 step", "2,000 steps"
std::string counted(Index count, std::string_view noun);
/// "7.62 B", "885 K"
std::string abbreviated(Index value);
/// "12 ms", "5.91 s", "3m 05s", "2h 10m"
std::string duration(double seconds);
/// "12.5%"
std::string percent(double part, double whole);

/// Reads "16GiB", "1.5 GB" or "4096". K, M, G and T alone are powers of 1024. Throws `UsageError`.
Index parse_bytes(const std::string& size);

/// `bytes` with all that is not printable UTF-8 written as \xNN, so that it cannot steer a terminal.
std::string printable(std::string_view bytes);

}  // namespace command
