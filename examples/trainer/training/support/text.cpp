#include "training/support/text.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstddef>
#include <iomanip>

namespace command {
namespace {

/// Returns the bytes in a unit such as "GiB", or 0 if there is no such unit.
double unit_bytes(std::string unit) {
  std::erase(unit, ' ');
  for (char& c : unit) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (unit.empty() || unit == "b") return 1;
  const std::size_t prefix = std::string_view("kmgt").find(unit.front());
  if (prefix == std::string_view::npos) return 0;
  const std::string rest = unit.substr(1);
  if (rest == "b") return std::pow(1000, prefix + 1);
  return rest.empty() || rest == "i" || rest == "ib" ? std::pow(1024, prefix + 1) : 0;
}

/// Returns the length of the printable character at the start of `bytes`, or 0 if there is none.
std::size_t printable_length(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes.front());
  if (lead < 0x80) return std::isprint(lead) != 0 || lead == '\n' || lead == '\t' ? 1 : 0;

  // In UTF-8, the first byte's leading ones count the bytes, and each later byte brings six bits.
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > bytes.size()) return 0;
  unsigned code = lead & (0x7FU >> length);
  for (const char next : bytes.substr(1, length - 1)) {
    const auto byte = static_cast<unsigned char>(next);
    if (byte >> 6U != 2) return 0;
    code = code << 6U | (byte & 0x3FU);
  }
  // Below these lie the overlong forms, and for two bytes also the second block of control characters.
  const unsigned least = length == 2 ? 0xA0 : 0x800U << (5 * (length - 3));
  const bool surrogate = code >= 0xD800 && code < 0xE000;
  return code >= least && code <= 0x10FFFF && !surrogate ? length : 0;
}

}  // namespace

std::string join(const Words& words, std::string_view separator) {
  std::string joined;
  for (const std::string& word : words) joined.append(joined.empty() ? "" : separator).append(word);
  return joined;
}

std::string fixed(double value, int decimals) { return text(std::fixed, std::setprecision(decimals), value); }

std::string exact(std::optional<double> value) {
  if (!value) return "";
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), *value).ptr};
}

std::string grouped(Index value) {
  std::string digits = std::to_string(value);
  const Index first_digit = value < 0 ? 1 : 0;
  for (Index at = std::ssize(digits) - 3; at > first_digit; at -= 3)
    digits.insert(static_cast<std::size_t>(at), ",");
  return digits;
}

std::string counted(Index count, std::string_view noun) {
  return text(grouped(count), ' ', noun, count == 1 ? "" : "s");
}

std::string abbreviated(Index value) {
  auto scaled = static_cast<double>(value);
  const char* unit = nullptr;
  for (const char* next : {" K", " M", " B", " T"}) {
    if (scaled < 999.5) break;
    scaled /= 1000;
    unit = next;
  }
  return unit == nullptr ? std::to_string(value) : text(std::setprecision(3), scaled, unit);
}

std::string duration(double seconds) {
  if (seconds < 0.9995) return fixed(seconds * 1000, seconds < 0.01 ? 1 : 0) + " ms";
  if (seconds < 59.95) return fixed(seconds, seconds < 10 ? 2 : 1) + " s";
  const Index whole = std::llround(std::min(seconds, 1e15));
  const auto two_digits = [](Index value) { return text(std::setfill('0'), std::setw(2), value); };
  if (whole < 3600) return text(whole / 60, "m ", two_digits(whole % 60), 's');
  return text(whole / 3600, "h ", two_digits(whole / 60 % 60), 'm');
}

std::string percent(double amount, double whole) {
  return fixed(whole > 0 ? 100 * amount / whole : 0, 1) + '%';
}

Index parse_bytes(const std::string& size) {
  double number = 0;
  const char* end = size.data() + size.size();
  const char* unit = std::from_chars(size.data(), end, number).ptr;
  const double bytes = number * unit_bytes({unit, end});
  if (bytes >= 1 && bytes < 0x1p62) return static_cast<Index>(bytes);
  throw UsageError(
      text("'", size, "' is not a size; write a positive number and a unit, as in 16GiB or 500MB"));
}

std::string printable(std::string_view bytes) {
  std::string safe;
  while (!bytes.empty()) {
    const std::size_t length = printable_length(bytes);
    if (length > 0) {
      safe += bytes.substr(0, length);
    } else {
      const int byte = static_cast<unsigned char>(bytes.front());
      safe += text("\\x", std::hex, std::setfill('0'), std::setw(2), byte);
    }
    bytes.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return safe;
}

}  // namespace command
