#include "training/options/option_set.hpp"

#include <algorithm>
#include <charconv>
#include <utility>

namespace command {
namespace {

/// Returns nothing unless the whole of `given` is a number.
template <class Number>
std::optional<Number> read_number(const std::string& given) {
  const char* begin = given.data() + (given.starts_with('+') ? 1 : 0);
  const char* end = given.data() + given.size();
  Number number{};
  const auto [stop, error] = std::from_chars(begin, end, number);
  if (error != std::errc{} || stop != end) return std::nullopt;
  return number;
}

Index read_integer(const std::string& given, Index least, Index most) {
  const std::optional<Index> number = read_number<Index>(given);
  if (number && *number >= least && *number <= most) return *number;
  throw UsageError(text("'", given, "' is not a whole number from ", least, " to ", grouped(most)));
}

double read_real(const std::string& given, Range range) {
  const std::optional<double> number = read_number<double>(given);
  if (number && *number >= range.least && *number <= range.most) return *number;
  throw UsageError(text("'", given, "' is not a number ", range.name));
}

std::string spell_integer(std::optional<Index> value) { return value ? text(*value) : ""; }

/// Makes an option with one value. `spell` gives that value as it would be typed, or "" if it is not set.
Option single_option(const std::string& name, const std::string& placeholder, const std::string& help,
                     const std::function<std::string()>& spell,
                     const std::function<void(const std::string&)>& store) {
  const std::string usual = spell();
  const auto values = [spell] {
    const std::string value = spell();
    return value.empty() ? Words{} : Words{value};
  };
  return {.name = name,
          .placeholder = placeholder,
          .help = usual.empty() ? help : text(help, " (default: ", usual, ')'),
          .store = store,
          .values = values};
}

template <class Variable>
Option integer_option(const std::string& name, Variable& value, Index least, Index most,
                      const std::string& help) {
  const auto spell = [&value] { return spell_integer(value); };
  const auto store = [&value, least, most](const std::string& given) {
    value = read_integer(given, least, most);
  };
  return single_option(name, "N", help, spell, store);
}

template <class Variable>
Option real_option(const std::string& name, Variable& value, Range range, const std::string& help) {
  const auto spell = [&value] { return exact(value); };
  const auto store = [&value, range](const std::string& given) { value = read_real(given, range); };
  return single_option(name, "X", help, spell, store);
}

}  // namespace

Option& Option::on_resume(OnResume policy) {
  resume = policy;
  return *this;
}

Option& Option::unrecorded() {
  is_recorded = false;
  return *this;
}

Option& Option::also(const std::string& spelling) {
  alias = spelling;
  return *this;
}

void OptionSet::section(const std::string& heading, OnResume policy) {
  heading_ = heading;
  policy_ = policy;
}

Option& OptionSet::add(Option option) {
  option.heading = heading_;
  option.resume = policy_;
  return options_.emplace_back(std::move(option));
}

Option& OptionSet::flag(const std::string& name, bool& value, const std::string& help) {
  const auto values = [&value] { return value ? Words{"true"} : Words{}; };
  return add({.name = name, .help = help, .values = values, .flag = &value});
}

Option& OptionSet::integer(const std::string& name, Index& value, Index least, const std::string& help,
                           Index most) {
  return add(integer_option(name, value, least, most, help));
}

Option& OptionSet::integer(const std::string& name, std::optional<Index>& value, Index least,
                           const std::string& help, Index most) {
  return add(integer_option(name, value, least, most, help));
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
  const auto store = [&values, range](const std::string& given) {
    values.push_back(read_real(given, range));
  };
  const auto spell = [&values] {
    Words all;
    for (const double value : values) all.push_back(exact(value));
    return all;
  };
  return add(
      {.name = name, .placeholder = "X", .help = help, .store = store, .values = spell, .is_list = true});
}

Option& OptionSet::word(const std::string& name, std::string& value, const std::string& placeholder,
                        const std::string& help) {
  const auto spell = [&value] { return value; };
  const auto store = [&value](const std::string& given) { value = given; };
  Option& option = add(single_option(name, placeholder, help, spell, store));
  option.is_text = true;
  return option;
}

Option& OptionSet::words(const std::string& name, Words& values, const std::string& placeholder,
                         const std::string& help) {
  return add({.name = name,
              .placeholder = placeholder,
              .help = help,
              .store = [&values](const std::string& given) { values.push_back(given); },
              .values = [&values] { return values; },
              .is_text = true,
              .is_list = true});
}

Option& OptionSet::size(const std::string& name, std::string& value, const std::string& help) {
  Option& option = word(name, value, "SIZE", help);
  option.store = [&value](const std::string& given) {
    parse_bytes(given);  // This throws unless it is a size.
    value = given;
  };
  return option;
}

Option& OptionSet::path(const std::string& name, std::string& value, const std::string& placeholder,
                        const std::string& help) {
  Option& option = word(name, value, placeholder, help);
  option.is_path = true;
  return option;
}

Option& OptionSet::paths(const std::string& name, Words& values, const std::string& help) {
  Option& option = words(name, values, "FILE", help);
  option.is_path = true;
  return option;
}

Option& OptionSet::one_of(const std::string& name, std::string& value, const Words& names,
                          const std::string& help) {
  const auto chosen_name = [&value] { return value; };
  const auto choose = [&value, names](std::size_t index) { value = names[index]; };
  return add_choice(name, names, help, chosen_name, choose);
}

Option& OptionSet::add_choice(const std::string& name, const Words& names, const std::string& help,
                              const std::function<std::string()>& chosen_name,
                              const std::function<void(std::size_t)>& choose) {
  const std::string list = join(names, ", ");
  const auto store = [names, list, choose](const std::string& given) {
    const auto found = std::ranges::find(names, given);
    if (found == names.end()) throw UsageError(text("there is no '", given, "'; choose one of ", list));
    choose(static_cast<std::size_t>(found - names.begin()));
  };
  // A few names fit in the first column of --help. More of them go behind the description.
  const bool has_few = names.size() <= 3;
  const std::string placeholder = has_few ? join(names, "|") : "NAME";
  Option& option =
      add(single_option(name, placeholder, has_few ? help : help + ": " + list, chosen_name, store));
  option.is_text = true;
  return option;
}

}  // namespace command
