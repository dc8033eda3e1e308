#include "training/support/suggested_commands.hpp"

#include <algorithm>
#include <cctype>
#include <string_view>

#include "training/support/files.hpp"

namespace command {
namespace {

std::string& suggested_program() {
  static std::string name = "megatrain";
  return name;
}

std::string quoted_for_shell(const std::string& word) {
  const auto needs_no_quotes = [](char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
           std::string_view("+,-./:@_").find(letter) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, needs_no_quotes)) return word;
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? R"('\'')" : std::string{letter};
  return quoted + '\'';
}

}  // namespace

void set_program_name(const std::string& name) { suggested_program() = name; }

std::string suggested_command(const Words& arguments) {
  std::string line = "\n  " + quoted_for_shell(suggested_program());
  for (const std::string& argument : arguments) line += ' ' + quoted_for_shell(argument);
  return line;
}

std::string suggested_export(const std::filesystem::path& checkpoint, const std::string& type) {
  const std::filesystem::path path = std::filesystem::weakly_canonical(std::filesystem::absolute(checkpoint));
  std::filesystem::path run = path.parent_path();
  if (run.filename() == "checkpoints") run = run.parent_path();
  const std::filesystem::path out = unused_name(run / text("model-", path.filename().string()));
  Words arguments{"export", path, "--out", out};
  if (!type.empty()) arguments.insert(arguments.end(), {"--export", type});
  return suggested_command(arguments);
}

}  // namespace command
