#include "training/support/suggested_commands.hpp"

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <string_view>

#include "training/support/text.hpp"

namespace command {
namespace {

std::string shell_word(const std::string& word) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("+,-./:@_").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? R"('\'')" : std::string{c};
  return quoted + '\'';
}

}  // namespace

std::string command_line(const std::vector<std::string>& arguments) {
  std::string line = "\n  " + shell_word(program_invocation_name);
  for (const std::string& argument : arguments) line += ' ' + shell_word(argument);
  return line;
}

std::string export_line(const std::filesystem::path& checkpoint, const std::string& type) {
  const std::filesystem::path path = std::filesystem::weakly_canonical(std::filesystem::absolute(checkpoint));
  std::filesystem::path run = path.parent_path();
  if (run.filename() == "checkpoints") run = run.parent_path();
  std::vector<std::string> arguments{"export", path, "--out",
                                     unused_name(run / text("model-", path.filename().string()))};
  if (!type.empty()) arguments.insert(arguments.end(), {"--export", type});
  return command_line(arguments);
}

std::filesystem::path unused_name(const std::filesystem::path& stem) {
  std::filesystem::path name = stem;
  for (Index number = 2; std::filesystem::exists(std::filesystem::symlink_status(name)); ++number)
    name = text(stem.string(), '-', number);
  return name;
}

}  // namespace command
