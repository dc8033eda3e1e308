#include "app/folder/completions_file.hpp"

#include <charconv>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string_view>
#include <system_error>

#include "app/reports/terminal.hpp"
#include "training/support/output_file.hpp"

namespace command {
namespace {

constexpr const char* completions_name = "completions.jsonl";

/// Returns the step of a line that GRPO or on-policy distillation has written, and nothing for any other
/// line.
std::optional<Index> step_of_completion(std::string_view line) {
  constexpr std::string_view start = R"({"step":)";
  if (!line.starts_with(start)) return std::nullopt;
  Index step = 0;
  const char* end = std::from_chars(line.data() + start.size(), line.data() + line.size(), step).ptr;
  line.remove_prefix(static_cast<std::size_t>(end - line.data()));
  const bool is_own = line.starts_with(R"(,"reward":)") || line.starts_with(R"(,"record":)");
  return is_own ? std::optional(step) : std::nullopt;
}

bool is_foreign_log(const std::filesystem::path& file) {
  if (!std::filesystem::exists(file)) return false;
  std::string start(64, '\0');
  std::ifstream in(file, std::ios::binary);
  in.read(start.data(), std::ssize(start));
  std::erase(start, '\0');  // A crash can leave zeros.
  return !in.is_open() || std::filesystem::is_directory(file) ||
         (!start.empty() && !step_of_completion(start));
}

}  // namespace

void CompletionsFile::rewind(Index step) const {
  const std::filesystem::path path = folder_->path() / completions_name;
  if (!std::filesystem::is_regular_file(path) || is_foreign_log(path)) return;
  std::ifstream in(path, std::ios::binary);
  std::uintmax_t kept_bytes = 0;
  // A line that ends with the file, and not with a line break, was cut short.
  for (std::string line; std::getline(in, line) && !in.eof();) {
    if (step_of_completion(line) > step) break;
    kept_bytes += line.size() + 1;
  }
  if (in.bad()) throw megatrain::IoError("cannot read " + path.string());
  if (kept_bytes == 0) {
    std::filesystem::remove(path);
  } else {
    std::filesystem::resize_file(path, kept_bytes);
  }
}

void CompletionsFile::append(const std::string& lines) {
  if (lines.empty()) return;
  const std::filesystem::path path = folder_->path() / completions_name;
  std::error_code no_file;
  const std::uintmax_t size = std::filesystem::file_size(path, no_file);
  try {
    OutputFile(path, std::ios::app).write(lines);
    has_failed_ = false;
  } catch (const megatrain::IoError& error) {
    std::filesystem::resize_file(path, no_file ? 0 : size, no_file);  // Part of a line may have found room.
    if (!has_failed_) warn(text(error.what(), "; the run goes on, and that file lacks some steps"));
    has_failed_ = true;
  }
}

void refuse_foreign_completions(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / completions_name;
  if (!is_foreign_log(path)) return;
  throw megatrain::IoError("megatrain did not write " + path.string() +
                           ", and replaces only its own files; move that away, or choose another --out");
}

}  // namespace command
