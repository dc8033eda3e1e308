// Binds options to variables. An option is declared once, and that one declaration serves the command line,
// --help, --config, the record of a run and the check on a resume.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "training/options/choices.hpp"
#include "training/support/text.hpp"

namespace command {

/// The numbers from `least` to `most`. `name` completes "is not a number ..." in an error.
struct Range {
  double least;
  double most;
  const char* name;
};

/// What a resume does if an option's value differs from the one in the checkpoint.
enum class OnResume : std::uint8_t {
  free,     ///< It goes on. Paths of models and data are free, since their contents are compared instead.
  replans,  ///< It goes on, but gives up the checkpoint's plan.
  asks,     ///< It needs --allow-changes, because the option changes the mathematics.
  refused,  ///< It is refused, because the checkpoint's state does not suit another value.
};

/// One option, bound to its variable. The value that the variable has at the declaration is the default.
struct Option {
  std::string name{};         ///< Has no dashes in front. It is also the key in --config.
  std::string placeholder{};  ///< Stands for the value in --help, as in "DIR".
  std::string help{};
  /// Checks one value as it was typed, and puts it into the variable. Throws `UsageError`.
  std::function<void(const std::string&)> store{};
  /// Returns the variable's values as they would be typed, or none if it is not set.
  std::function<Words()> values{};
  bool* flag = nullptr;  ///< The variable of an option that takes no value. Such an option has no `store`.
  bool is_text = false;  ///< Whether its value needs quotes in a TOML file.
  bool is_list = false;
  bool is_path = false;     ///< Whether a leading ~ is expanded, and the record makes the value absolute.
  bool is_recorded = true;  ///< Whether a run's options.toml has it.
  OnResume resume = OnResume::free;
  std::string heading{};  ///< Its section in --help.
  std::string alias{};  ///< Another spelling, such as "--dtype". Without dashes, it is a positional argument.

  Option& on_resume(OnResume policy);
  /// Leaves the option out of options.toml. This suits those that say what to do once, such as --overwrite.
  Option& unrecorded();
  Option& also(const std::string& spelling);
};

/// A list of options, in the order of their declarations. The variables must outlive the set. The reference
/// that a declaration returns is valid until the next declaration.
///
///     OptionSet set;
///     set.section("Training", OnResume::asks);
///     set.integer("steps", options.schedule.steps, 0, "Length of the run");
class OptionSet {
 public:
  static constexpr Index usual_limit = std::numeric_limits<int>::max();

  /// Gives the options that follow their heading in --help, and their policy unless they name their own.
  void section(const std::string& heading, OnResume policy = OnResume::free);

  Option& flag(const std::string& name, bool& value, const std::string& help);
  Option& integer(const std::string& name, Index& value, Index least, const std::string& help,
                  Index most = usual_limit);
  Option& integer(const std::string& name, std::optional<Index>& value, Index least, const std::string& help,
                  Index most = usual_limit);
  Option& real(const std::string& name, double& value, Range range, const std::string& help);
  Option& real(const std::string& name, std::optional<double>& value, Range range, const std::string& help);
  Option& reals(const std::string& name, std::vector<double>& values, Range range, const std::string& help);

  Option& word(const std::string& name, std::string& value, const std::string& placeholder,
               const std::string& help);
  Option& words(const std::string& name, Words& values, const std::string& placeholder,
                const std::string& help);
  /// Takes a number of bytes, such as 16GiB, and keeps its spelling.
  Option& size(const std::string& name, std::string& value, const std::string& help);
  Option& path(const std::string& name, std::string& value, const std::string& placeholder,
               const std::string& help);
  Option& paths(const std::string& name, Words& values, const std::string& help);

  /// Takes one of `names`, and keeps it as text.
  Option& one_of(const std::string& name, std::string& value, const Words& names, const std::string& help);

  /// Takes the name of one of `choices`, and keeps its value. `Variable` is `Value` or an optional of it.
  template <class Variable, class Value, std::size_t Count>
  Option& choice(const std::string& name, Variable& value, const Choices<Value, Count>& choices,
                 const std::string& help) {
    Words names;
    for (const Choice<Value>& each : choices) names.emplace_back(each.name);
    const auto chosen_name = [&value, choices] { return std::string(name_among(choices, value)); };
    const auto choose = [&value, choices](std::size_t index) { value = choices[index].value; };
    return add_choice(name, names, help, chosen_name, choose);
  }

  [[nodiscard]] const std::vector<Option>& all() const { return options_; }

 private:
  Option& add(Option option);
  Option& add_choice(const std::string& name, const Words& names, const std::string& help,
                     const std::function<std::string()>& chosen_name,
                     const std::function<void(std::size_t)>& choose);

  std::vector<Option> options_;
  std::string heading_ = "Options";
  OnResume policy_ = OnResume::free;
};

}  // namespace command
