#include "training/options/option_notes.hpp"

#include <filesystem>

#include "cli/options/config_file.hpp"
#include "training/support/text.hpp"

namespace command {

std::string to_toml(Options options) {
  // Any other model is a name in the Hugging Face cache.
  if (std::filesystem::is_directory(options.model)) options.model = std::filesystem::absolute(options.model);
  std::string lines = text(toml_heading, MEGATRAIN_COMMAND_VERSION,
                           ". Repeat it with: megatrain train --config FILE --out DIR\n");
  const OptionSet set = declare_options(options);
  for (const Option& option : set.all()) {
    Words values = option.values();
    if (!option.recorded || values.empty()) continue;
    for (std::string& value : values) {
      if (option.is_path && !(option.is_list && names_data_set(value)))
        value = std::filesystem::absolute(value);
      if (option.is_text) value = toml_string(value);
    }
    lines += text(option.name, " = ", option.is_list ? '[' + join(values, ", ") + ']' : values.front(), '\n');
  }
  return lines;
}

Notes note_options(Options options, OnResume rule) {
  Notes notes;
  const OptionSet set = declare_options(options);
  for (const Option& option : set.all()) {
    if (option.resume != rule) continue;
    std::string& note = notes["--" + option.name] = printable(join(option.values(), " "));
    if (option.flag != nullptr) note = *option.flag ? "on" : "off";
  }
  return notes;
}

std::string typed_options(Options options, OnResume rule) {
  Words words;
  const OptionSet set = declare_options(options);
  for (const Option& option : set.all()) {
    const Words values = option.values();
    if (option.resume != rule || values.empty()) continue;
    words.push_back("--" + option.name);
    if (option.flag == nullptr) words.push_back(join(values, " "));
  }
  return join(words, " ");
}

}  // namespace command
