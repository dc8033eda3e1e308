#include "options/config_file.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstddef>
#include <iomanip>
#include <string_view>
#include <utility>

#include "megatrain/io/mapped_file.hpp"
#include "reports/text.hpp"

namespace command {
namespace {

// See docs/limits.md.
constexpr Index most_config_bytes = 4 * megatrain::MiB;
constexpr std::size_t most_config_entries = 1000;

class ConfigReader {
 public:
  ConfigReader(std::string path, std::string_view content) : path_(std::move(path)), rest_(content) {}

  std::vector<ConfigEntry> entries() {
    if (rest_.find('\0') != std::string_view::npos) fail("this is not UTF-8 text; save it as that");
    take("\xEF\xBB\xBF");
    std::vector<ConfigEntry> all;
    for (skip_lines(); !rest_.empty(); skip_lines()) {
      if (all.size() == most_config_entries)
        fail(text("there are more than ", most_config_entries, " options"));
      ConfigEntry next = entry();
      if (std::ranges::count(all, next.key, &ConfigEntry::key) > 0) fail("'" + next.key + "' is set twice");
      all.push_back(std::move(next));
    }
    return all;
  }

 private:
  ConfigEntry entry() {
    if (rest_.starts_with('[')) fail("options belong in no table; remove this line");
    ConfigEntry result{.key = word(), .values = {}, .place = place()};
    std::ranges::replace(result.key, '_', '-');
    skip_space();
    if (result.key.empty() || !take("=")) fail("expected a line such as batch-size = 8");
    skip_space();
    result.values = take("[") ? list() : std::vector{value()};
    skip_space();
    if (!rest_.empty() && rest_.front() != '\n')
      fail("unexpected text after the value; put strings in quotes");
    return result;
  }

  std::vector<std::string> list() {
    std::vector<std::string> values;
    for (skip_lines(); !take("]"); skip_lines()) {
      values.push_back(value());
      skip_lines();
      if (!take(",") && !rest_.starts_with(']')) fail("expected ',' or ']'");
    }
    return values;
  }

  std::string value() {
    if (take("\"")) return string_until("\"");
    if (take("'")) return string_until("'");
    std::string bare = word();
    if (bare.empty()) fail("expected a value");
    if (bare.find_first_not_of("0123456789_.eE+-") == std::string::npos) std::erase(bare, '_');
    return bare;
  }

  std::string string_until(std::string_view quote) {
    std::string result;
    while (!take(quote)) {
      if (rest_.empty() || rest_.front() == '\n') fail("the string has no closing quote");
      result += quote == "\"" && take("\\") ? escape() : std::string(take_first(1));
    }
    return result;
  }

  std::string escape() {
    if (take("u")) return code_point(4);
    if (take("U")) return code_point(8);
    const std::size_t which = std::string_view("btnfr\"\\").find_first_of(take_first(1));
    if (which == std::string_view::npos) fail("unknown escape; double the backslash, or use single quotes");
    return {std::string_view("\b\t\n\f\r\"\\")[which]};
  }

  std::string code_point(std::size_t length) {
    const std::string_view digits = take_first(length);
    unsigned code = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, 16).ptr;
    if (std::cmp_not_equal(end - digits.data(), length) || code > 0x10FFFF) fail("malformed Unicode escape");
    if (code < 0x80) return {static_cast<char>(code)};
    std::string bytes;
    unsigned lead = 0x80;
    for (; code > (~lead & 0xFFU) >> 1U; code >>= 6U, lead = lead >> 1U | 0x80U) {
      bytes.insert(0, 1, static_cast<char>(0x80U | (code & 0x3FU)));
    }
    return static_cast<char>(lead | code) + bytes;
  }

  std::string word() { return std::string(take_first(rest_.find_first_of(" \t\r\n=,[]#\"'"))); }

  void skip_space() {
    take_first(rest_.find_first_not_of(" \t\r"));
    if (rest_.starts_with('#')) take_first(rest_.find('\n'));
  }

  void skip_lines() {
    for (skip_space(); take("\n"); skip_space()) ++line_;
  }

  std::string_view take_first(std::size_t length) {
    const std::string_view taken = rest_.substr(0, length);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  bool take(std::string_view expected) {
    return rest_.starts_with(expected) && take_first(expected.size()) == expected;
  }

  [[nodiscard]] std::string place() const { return text(path_, ", line ", line_); }
  [[noreturn]] void fail(const std::string& cause) const { throw UsageError(place() + ": " + cause); }

  std::string path_;
  std::string_view rest_;
  Index line_ = 1;
};

}  // namespace

std::vector<ConfigEntry> read_config(const std::string& path) {
  const megatrain::MappedFile file(path);
  if (file.size() > most_config_bytes) {
    throw UsageError(text(path, " has ", format_bytes(file.size()), ", above the limit of ",
                          format_bytes(most_config_bytes), " for --config; data files go to --data"));
  }
  return ConfigReader(path, file.text()).entries();
}

std::string toml_string(const std::string& value) {
  std::string quoted = "\"";
  for (const char c : value) {
    if (std::iscntrl(static_cast<unsigned char>(c)) != 0) {
      quoted += text("\\u", std::hex, std::setfill('0'), std::setw(4), static_cast<int>(c));
    } else {
      if (c == '"' || c == '\\') quoted += '\\';
      quoted += c;
    }
  }
  return quoted + '"';
}

}  // namespace command
