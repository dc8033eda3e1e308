// Declares an option once: for the command line, for --config and for the record of a run.
#pragma once

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <charconv>
#include <cmath>
#include <functional>
#include <iterator>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "options/config_file.hpp"
#include "reports/text.hpp"

namespace command {

/// The numbers from `least` to `most`, and how to name them in an error.
struct Range {
  double least;
  double most;
  const char* name;
};

/// Binds options to variables, which must outlive it. Each value is checked as it is read.
class OptionSet {
 public:
  explicit OptionSet(CLI::App& app) : app_(&app) {}

  /// The heading of the options that follow.
  void group(const std::string& name) { app_->option_defaults()->group(name); }

  void flag(const std::string& name, bool& value, const std::string& help) {
    app_->add_flag("--" + name, value, help);
    records_.emplace_back(name, [&value] { return value ? "true" : ""; });
  }

  void integer(const std::string& name, std::optional<Index>& value, Index least, const std::string& help,
               Index most = std::numeric_limits<int>::max()) {
    add(name, "N", help, [=, &value](const std::string& given) {
      value = read<Index>(given);
      if (value && *value >= least && *value <= most) return;
      throw UsageError(text("'", given, "' is not a whole number from ", least, " to ", grouped(most)));
    });
    records_.emplace_back(name, [&value] { return value ? std::to_string(*value) : ""; });
  }

  /// `Number` is a double, or an optional one.
  template <class Number>
  void real(const std::string& name, Number& value, Range range, const std::string& help) {
    add(name, "X", with_default(help, exact(value)), [=, &value](const std::string& given) {
      const double number = read<double>(given).value_or(NAN);
      if (!(number >= range.least && number <= range.most)) {
        throw UsageError(text("'", given, "' is not a number ", range.name));
      }
      value = number;
    });
    records_.emplace_back(name, [&value] { return exact(value); });
  }

  void choice(const std::string& name, std::string& value, const std::vector<std::string>& choices,
              const std::string& help) {
    const std::string kind = choices.size() > 3 ? "NAME" : join(choices, "|");
    const std::string full = choices.size() > 3 ? help + ": " + join(choices, ", ") : help;
    add(name, kind, with_default(full, value), [=, &value](const std::string& given) {
      if (std::ranges::count(choices, given) == 0) {
        throw UsageError(text("there is no '", given, "'; choose one of ", join(choices, ", ")));
      }
      value = given;
    });
    record_string(name, value);
  }

  void size(const std::string& name, std::string& value, const std::string& help) {
    add(name, "SIZE", help, [&value](const std::string& given) { parse_bytes(value = given); });
    record_string(name, value);
  }

  void path(const std::string& name, std::string& value, const std::string& kind, const std::string& help) {
    add(name, kind, help, [&value](const std::string& given) { value = given; });
    record_string(name, value);
  }

  void paths(const std::string& name, std::vector<std::string>& values, const std::string& help) {
    add(name, "FILE", help, [&values](const std::string& given) { values.push_back(given); })
        ->expected(1, -1)
        ->allow_extra_args()
        ->take_all();
    records_.emplace_back(name, [&values] {
      std::vector<std::string> quoted;
      std::ranges::transform(values, std::back_inserter(quoted), toml_string);
      return values.empty() ? "" : '[' + join(quoted, ", ") + ']';
    });
  }

  /// A line for each option that has a value.
  [[nodiscard]] std::string toml() const {
    std::string lines;
    for (const auto& [name, record] : records_) {
      if (const std::string value = record(); !value.empty()) lines += text(name, " = ", value, '\n');
    }
    return lines;
  }

 private:
  CLI::Option* add(const std::string& name, const std::string& kind, const std::string& help,
                   const std::function<void(const std::string&)>& store) {
    const auto store_all = [=](const CLI::results_t& results) {
      try {
        for (const std::string& given : results) {
          if (given.empty()) throw UsageError("the value is empty");
          store(given);
        }
      } catch (const UsageError& error) {
        throw UsageError("--" + name + ": " + error.what());
      }
      return true;
    };
    return app_->add_option("--" + name, CLI::callback_t(store_all), help)->type_name(kind)->take_last();
  }

  void record_string(const std::string& name, const std::string& value) {
    records_.emplace_back(name, [&value] { return value.empty() ? "" : toml_string(value); });
  }

  template <class T>
  static std::optional<T> read(const std::string& given) {
    T value{};
    const char* end = given.data() + given.size();
    const auto [stop, error] = std::from_chars(given.data() + (given.starts_with('+') ? 1 : 0), end, value);
    return error == std::errc{} && stop == end ? std::optional(value) : std::nullopt;
  }

  static std::string with_default(const std::string& help, const std::string& value) {
    return value.empty() ? help : help + " (default: " + value + ')';
  }

  static std::string join(const std::vector<std::string>& words, const std::string& separator) {
    std::string joined;
    for (const std::string& word : words) joined += (joined.empty() ? "" : separator) + word;
    return joined;
  }

  CLI::App* app_;
  std::vector<std::pair<std::string, std::function<std::string()>>> records_;
};

}  // namespace command
