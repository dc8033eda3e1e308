// Writes numbers, sizes and times as people read them, and reads sizes as people type them.
#pragma once

#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "megatrain/core/error.hpp"

namespace command {

using megatrain::format_bytes;
using megatrain::Index;

using Words = std::vector<std::string>;

/// The user's options are unknown, out of range, or at odds with each other or with a stored run.
struct UsageError : megatrain::InvalidArgument {
  using InvalidArgument::InvalidArgument;
};

/// Joins its arguments as a stream would print them: `text("step ", 3)` is "step 3".
template <class... Pieces>
std::string text(const Pieces&... pieces) {
  std::ostringstream joined;
  (joined << ... << pieces);
  return joined.str();
}

std::string join(const Words& words, std::string_view separator);

/// Gives "0.50" for a half and two decimals.
std::string fixed(double value, int decimals);
/// Gives the shortest text that reads back as the same number, or an empty text for no number.
std::string exact(std::optional<double> value);
/// Gives "65,536".
std::string grouped(Index value);
/// Gives "1 step" or "2,000 steps".
std::string counted(Index count, std::string_view noun);
/// Gives "7.62 B" or "885 K".
std::string abbreviated(Index value);
/// Gives "12 ms", "5.91 s", "3m 05s" or "2h 10m".
std::string duration(double seconds);
/// Gives "12.5%".
std::string percent(double amount, double whole);

/// Reads "16GiB", "1.5 GB" or "4096". K, M, G and T alone are powers of 1024. Throws `UsageError`.
Index parse_bytes(const std::string& size);

/// Writes every byte that is not part of a printable UTF-8 character as \xNN, so that text from a user's file
/// cannot steer a terminal.
std::string printable(std::string_view bytes);

}  // namespace command
