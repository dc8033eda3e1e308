// Declares an option once: for the command line, for --config, for the record of a run and for a resume.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "training/options/options.hpp"

namespace command {

using Words = std::vector<std::string>;

/// The numbers from `least` to `most`, and how to name them in an error.
struct Range {
  double least;
  double most;
  const char* name;
};

/// What a resume makes of a value that differs from the checkpoint's.
enum class OnResume : std::uint8_t {
  free,     ///< Nothing. Models and data are free too: they are known by their content.
  replans,  ///< The checkpoint's plan is given up.
  asks,     ///< It changes the mathematics, and takes --allow-changes.
  refused,  ///< The checkpoint's state does not suit it.
};

/// One option, bound to its variable. The variable's first value is its default.
struct Option {
  std::string name;  ///< Without the dashes. It is also the key in --config.
  std::string kind;  ///< Stands for the value in --help.
  std::string help;
  std::function<void(const std::string&)> store;  ///< Checks one value, and throws `UsageError`.
  std::function<Words()> values;                  ///< As they would be typed. None if it is not set.
  bool* flag = nullptr;                           ///< The variable, if the option takes no value.
  bool is_text = false;
  bool is_list = false;
  bool is_path = false;
  bool recorded = true;
  OnResume resume = OnResume::free;
  std::string group{};
  std::string aliases{};  ///< As CLI11 takes them.

  Option& on_resume(OnResume rule);
  /// Leaves it out of options.toml, since it says what to do once.
  Option& unrecorded();
  Option& also(const std::string& names);
};

/// The variables must outlive it. What a declaration returns is valid until the next one.
class OptionSet {
 public:
  /// The heading of the options that follow, and their rule unless they name their own.
  void group(const std::string& name, OnResume rule = OnResume::free);

  Option& flag(const std::string& name, bool& value, const std::string& help);
  Option& integer(const std::string& name, std::optional<Index>& value, Index least, const std::string& help,
                  Index most = std::numeric_limits<int>::max());
  Option& real(const std::string& name, double& value, Range range, const std::string& help);
  Option& real(const std::string& name, std::optional<double>& value, Range range, const std::string& help);
  Option& reals(const std::string& name, std::vector<double>& values, Range range, const std::string& help);

  Option& word(const std::string& name, std::string& value, const std::string& kind, const std::string& help);
  Option& words(const std::string& name, Words& values, const std::string& kind, const std::string& help);
  Option& choice(const std::string& name, std::string& value, const Words& choices, const std::string& help);
  Option& size(const std::string& name, std::string& value, const std::string& help);
  /// A leading ~ is the home folder, and the record makes the path absolute.
  Option& path(const std::string& name, std::string& value, const std::string& kind, const std::string& help);
  Option& paths(const std::string& name, Words& values, const std::string& help);

  [[nodiscard]] const std::vector<Option>& all() const { return options_; }

 private:
  Option& add(Option option);

  std::vector<Option> options_;
  std::string group_ = "Options";
  OnResume rule_ = OnResume::free;
};

/// The options of `options.verb`, bound to the members of `options`.
OptionSet declare_options(Options& options);

/// Throws `UsageError` for options that are at odds with each other.
void check_together(const Options& options);

/// `path`, with the home folder for a leading ~ or ~user, as a shell has it.
std::string expand_home(const std::string& path);

/// Whether it has the form of a Hugging Face data set's name, ORG/NAME, and cannot be a path.
bool names_data_set(const std::string& given);

}  // namespace command
