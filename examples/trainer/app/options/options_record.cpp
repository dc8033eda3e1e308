#include "app/options/options_record.hpp"

#include <cctype>
#include <iomanip>

#include "training/options/declarations.hpp"
#include "training/support/files.hpp"

namespace command {
namespace {

std::string toml_string(const std::string& value) {
  std::string quoted = "\"";
  for (const char letter : value) {
    if (std::iscntrl(static_cast<unsigned char>(letter)) != 0) {
      quoted += text("\\u", std::hex, std::setfill('0'), std::setw(4), static_cast<int>(letter));
    } else {
      if (letter == '"' || letter == '\\') quoted += '\\';
      quoted += letter;
    }
  }
  return quoted + '"';
}

std::string toml_value(const Option& option, std::string value) {
  const bool is_data_set = option.is_list && names_data_set(value);
  if (option.is_path && !is_data_set) value = std::filesystem::absolute(value);
  return option.is_text ? toml_string(value) : value;
}

}  // namespace

std::string to_toml(Options options, const std::filesystem::path& folder) {
  options.output.folder = folder;
  // A model that is no folder is a name in the Hugging Face cache, and stays as it is.
  for (std::string* model : {&options.model.name, &options.objective.distill.teacher}) {
    if (std::filesystem::is_directory(*model)) *model = std::filesystem::absolute(*model);
  }

  std::string lines = text(toml_heading, MEGATRAIN_COMMAND_VERSION,
                           ". Repeat it with: megatrain train --config FILE --out DIR\n");
  const OptionSet set = declare_run_options(options);
  for (const Option& option : set.all()) {
    if (!option.is_recorded) continue;
    Words values;
    for (const std::string& value : option.values()) values.push_back(toml_value(option, value));
    if (values.empty()) continue;
    lines += text(option.name, " = ", option.is_list ? '[' + join(values, ", ") + ']' : values.front(), '\n');
  }
  return lines;
}

}  // namespace command
