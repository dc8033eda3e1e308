#include "training/options/option_set.hpp"

#include <pwd.h>
#include <filesystem>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstddef>
#include <cstdlib>
#include <utility>

#include "training/support/text.hpp"

namespace command {
namespace {

template <class T>
std::optional<T> read_number(const std::string& given) {
  T value{};
  const char* end = given.data() + given.size();
  const auto [stop, error] = std::from_chars(given.data() + (given.starts_with('+') ? 1 : 0), end, value);
  return error == std::errc{} && stop == end ? std::optional(value) : std::nullopt;
}

Words unless_empty(const std::string& value) { return value.empty() ? Words{} : Words{value}; }

std::string with_default(const std::string& help, const std::string& value) {
  return value.empty() ? help : help + " (default: " + value + ')';
}

template <class Number>
Option real_option(const std::string& name, Number& value, Range range, const std::string& help) {
  const auto store = [range, &value](const std::string& given) {
    const double number = read_number<double>(given).value_or(NAN);
    if (!(number >= range.least && number <= range.most))
      throw UsageError(text("'", given, "' is not a number ", range.name));
    value = number;
  };
  return {name, "X", with_default(help, exact(value)), store,
          [&value] { return unless_empty(exact(value)); }};
}

}  // namespace

Option& Option::on_resume(OnResume rule) {
  resume = rule;
  return *this;
}

Option& Option::unrecorded() {
  recorded = false;
  return *this;
}

Option& Option::also(const std::string& names) {
  aliases = ',' + names;
  return *this;
}

void OptionSet::group(const std::string& name, OnResume rule) {
  group_ = name;
  rule_ = rule;
}

Option& OptionSet::add(Option option) {
  option.group = group_;
  option.resume = rule_;
  return options_.emplace_back(std::move(option));
}

Option& OptionSet::flag(const std::string& name, bool& value, const std::string& help) {
  return add({name, "", help, nullptr, [&value] { return unless_empty(value ? "true" : ""); }, &value});
}

Option& OptionSet::integer(const std::string& name, std::optional<Index>& value, Index least,
                           const std::string& help, Index most) {
  const auto store = [least, most, &value](const std::string& given) {
    value = read_number<Index>(given);
    if (value && *value >= least && *value <= most) return;
    throw UsageError(text("'", given, "' is not a whole number from ", least, " to ", grouped(most)));
  };
  const auto typed = [&value] { return value ? text(*value) : ""; };
  return add({name, "N", with_default(help, typed()), store, [typed] { return unless_empty(typed()); }});
}

Option& OptionSet::real(const std::string& name, double& value, Range range, const std::string& help) {
  return add(real_option(name, value, range, help));
}

Option& OptionSet::real(const std::string& name, std::optional<double>& value, Range range,
                        const std::string& help) {
  return add(real_option(name, value, range, help));
}

Option& OptionSet::reals(const std::string& name, std::vector<double>& values, Range range,
                         const std::string& help) {
  const auto store = [range, &values](const std::string& given) {
    real_option("", values.emplace_back(), range, "").store(given);
  };
  const auto typed = [&values] {
    Words all;
    for (const double value : values) all.push_back(exact(value));
    return all;
  };
  return add({.name = name, .kind = "X", .help = help, .store = store, .values = typed, .is_list = true});
}

Option& OptionSet::word(const std::string& name, std::string& value, const std::string& kind,
                        const std::string& help) {
  return add({.name = name,
              .kind = kind,
              .help = with_default(help, value),
              .store = [&value](const std::string& given) { value = given; },
              .values = [&value] { return unless_empty(value); },
              .is_text = true});
}

Option& OptionSet::words(const std::string& name, Words& values, const std::string& kind,
                         const std::string& help) {
  return add({.name = name,
              .kind = kind,
              .help = help,
              .store = [&values](const std::string& given) { values.push_back(given); },
              .values = [&values] { return values; },
              .is_text = true,
              .is_list = true});
}

Option& OptionSet::choice(const std::string& name, std::string& value, const Words& choices,
                          const std::string& help) {
  const std::string list = join(choices, ", ");
  Option& option = choices.size() > 3 ? word(name, value, "NAME", help + ": " + list)
                                      : word(name, value, join(choices, "|"), help);
  option.store = [choices, list, &value](const std::string& given) {
    if (std::ranges::count(choices, given) == 0)
      throw UsageError(text("there is no '", given, "'; choose one of ", list));
    value = given;
  };
  return option;
}

Option& OptionSet::size(const std::string& name, std::string& value, const std::string& help) {
  Option& option = word(name, value, "SIZE", help);
  option.store = [&value](const std::string& given) { parse_bytes(value = given); };
  return option;
}

Option& OptionSet::path(const std::string& name, std::string& value, const std::string& kind,
                        const std::string& help) {
  Option& option = word(name, value, kind, help);
  option.is_path = true;
  return option;
}

Option& OptionSet::paths(const std::string& name, Words& values, const std::string& help) {
  Option& option = words(name, values, "FILE", help);
  option.is_path = true;
  return option;
}

std::string expand_home(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const std::size_t slash = std::min(path.find('/'), path.size());
  if (slash > 1) {
    const passwd* user = ::getpwnam(path.substr(1, slash - 1).c_str());
    return user == nullptr ? path : user->pw_dir + path.substr(slash);
  }
  const char* home = std::getenv("HOME");
  if (home == nullptr || *home == '\0') throw UsageError("HOME is not set, so write out the ~ of " + path);
  return home + path.substr(slash);
}

bool names_data_set(const std::string& given) {
  const std::size_t slash = given.find('/');
  std::error_code unknown;
  return slash > 0 && std::ranges::count(given, '/') == 1 &&
         !std::filesystem::exists(given.substr(0, slash), unknown);
}

}  // namespace command
