// Only this file compiles CLI11.
#include "app/options/command_line.hpp"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <array>
#include <functional>
#include <set>

#include "app/options/config_file.hpp"
#include "app/options/conflicts.hpp"
#include "app/options/option_hints.hpp"
#include "app/options/version.hpp"
#include "training/support/files.hpp"

namespace command {
namespace {

CLI::Option* add_to(CLI::App& app, const Option& option) {
  const std::string names = "--" + option.name + (option.alias.empty() ? "" : ',' + option.alias);
  if (option.flag != nullptr) return app.add_flag(names, *option.flag, option.help);
  const auto store = [option](const CLI::results_t& results) {
    try {
      for (const std::string& given : results) {
        if (given.empty()) throw UsageError("the value is empty");
        option.store(option.is_path ? expand_home(given) : given);
      }
    } catch (const UsageError& error) {
      throw UsageError("--" + option.name + ": " + error.what());
    }
    return true;
  };
  CLI::Option* added =
      app.add_option(names, CLI::callback_t(store), option.help)->type_name(option.placeholder);
  return option.is_list ? added->expected(1, -1)->allow_extra_args()->take_all() : added->take_last();
}

/// Returns the words that name a verb, such as "megatrain plan generate".
std::string full_name_of(const CLI::App& verb) {
  return verb.get_parent() == nullptr ? verb.get_name()
                                      : full_name_of(*verb.get_parent()) + ' ' + verb.get_name();
}

/// Returns the innermost verb that the line has named so far.
const CLI::App& named_verb(const CLI::App& app) {
  return app.get_subcommands().empty() ? app : named_verb(*app.get_subcommands().front());
}

/// Returns a semicolon and what the user may have meant by an unknown option, or else "".
std::string hint_for(CLI::App& verb, const std::string& unknown) {
  Words known;
  for (const CLI::Option* option : verb.get_options()) known.push_back(option->get_single_name());
  const std::string hint = hint_for_unknown_option(unknown, known);
  return hint.empty() ? "" : "; " + hint;
}

void refuse_unknown_arguments(CLI::App& verb) {
  const Words unknown = verb.remaining();
  if (unknown.empty()) return;
  Words causes;
  for (const std::string& word : unknown) {
    const std::string name = word.substr(0, word.find('='));
    if (word.starts_with("--") && name.size() > 2)
      causes.push_back(text("there is no option ", name, hint_for(verb, name.substr(2))));
  }
  if (causes.empty()) causes.push_back("these arguments belong to no option: " + join(unknown, " "));
  throw UsageError(text(join(causes, ".\n"), "; see ", full_name_of(verb), " --help"));
}

/// Returns the arguments in the order in which CLI11 takes them, the last one first. In an option's name, an
/// underscore stands for a dash.
Words arguments_for_parser(int argc, const char* const* argv) {
  Words arguments(argv + 1, argv + argc);
  for (std::string& argument : arguments) {
    if (argument.starts_with("--"))
      std::replace(argument.begin(), std::ranges::find(argument, '='), '_', '-');
  }
  std::ranges::reverse(arguments);
  return arguments;
}

/// Takes the options in a file. The command line wins over the same option there, and over its alternative.
void apply_config(CLI::App& app, const std::string& path) {
  std::set<std::string> typed;
  for (const CLI::Option* option : app.parse_order()) typed.insert(option->get_single_name());
  for (const auto& [one, other] : {std::pair{"steps", "epochs"}, std::pair{"model", "preset"}}) {
    if (typed.contains(one) || typed.contains(other)) typed.insert({one, other});
  }
  for (const ConfigEntry& entry : read_config(path)) {
    try {
      CLI::Option* option = app.get_option_no_throw("--" + entry.key);
      if (option == nullptr || entry.key == "config" || entry.key == "help") {
        throw UsageError(
            text(full_name_of(app), " has no option '", entry.key, "'", hint_for(app, entry.key)));
      }
      if (typed.contains(entry.key) || entry.values.empty()) continue;
      if (entry.values.size() > 1 && option->get_expected_max() <= 1) {
        throw UsageError("'" + entry.key + "' takes one value");
      }
      option->add_result(entry.values)->run_callback();
    } catch (const std::runtime_error& error) {
      throw UsageError(entry.place + ": " + error.what());
    }
  }
}

}  // namespace

std::optional<Command> parse_command(int argc, const char* const* argv) {
  CLI::App app("Trains language models that are larger than the GPU, by streaming their layers.",
               "megatrain");
  app.set_version_flag("--version", std::function<std::string()>(describe_version));
  app.require_subcommand(0, 1)->get_formatter()->column_width(40);
  app.footer("Example: megatrain train --preset tiny --data README.md");

  struct Subcommand {
    Command command;
    CLI::App* app;
  };
  std::array verbs{
      Subcommand{{Verb::train}, app.add_subcommand("train", "Train or fine-tune a model")},
      Subcommand{{Verb::eval}, app.add_subcommand("eval", "Print a model's loss on some data, as JSON")},
      Subcommand{{Verb::generate, {.only_generates = true}},
                 app.add_subcommand("generate", "Answer a prompt or a file of prompts, or chat")},
      Subcommand{{Verb::plan},
                 app.add_subcommand("plan", "Show a run's placement, memory and predicted speed")},
      Subcommand{
          {Verb::plan, {.only_generates = true}},
          app.get_subcommand("plan")->add_subcommand("generate", "Show the same for megatrain generate")},
      Subcommand{{Verb::export_model},
                 app.add_subcommand("export", "Turn a checkpoint into a Hugging Face folder")}};
  std::string config;
  for (Subcommand& each : verbs) {
    each.app->allow_extras();  // `refuse_unknown_arguments` has a more helpful message than CLI11 does.
    each.app->add_option("--config", config, "Read options from a TOML file")->type_name("FILE");
    const OptionSet set = declare_options(each.command);
    for (const Option& option : set.all()) add_to(*each.app, option)->group(option.heading);
  }

  try {
    app.parse(arguments_for_parser(argc, argv));
  } catch (const CLI::Success& answer) {
    app.exit(answer);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw UsageError(text(error.what(), "; see ", full_name_of(named_verb(app)), " --help"));
  }
  for (Subcommand& each : verbs) {
    if (each.app != &named_verb(app)) continue;
    const CLI::App& outer = *each.app->get_parent();
    if (&outer != &app && (!outer.parse_order().empty() || !outer.remaining().empty()))
      throw UsageError("write the options behind " + full_name_of(*each.app));
    refuse_unknown_arguments(*each.app);
    if (each.app->count("--config") > 0) apply_config(*each.app, expand_home(config));
    refuse_conflicts(each.command);
    return each.command;
  }
  throw UsageError("name a verb: train, eval, generate, plan or export; see megatrain --help");
}

}  // namespace command
