#include "app/folder/samples_file.hpp"

#include <charconv>
#include <cstdint>
#include <fstream>
#include <optional>
#include <string_view>
#include <system_error>

#include "training/support/files.hpp"
#include "training/support/output_file.hpp"

namespace command {
namespace {

constexpr std::string_view start_of_sample = R"({"step": )";

std::optional<Index> step_of_sample(std::string_view line) {
  if (!line.starts_with(start_of_sample)) return std::nullopt;
  line.remove_prefix(start_of_sample.size());
  Index step = 0;
  const bool has_number = std::from_chars(line.data(), line.data() + line.size(), step).ec == std::errc();
  return has_number ? std::optional(step) : std::nullopt;
}

/// A kill may have left nothing but the start of a first line.
bool holds_samples(const std::filesystem::path& file) {
  if (!std::filesystem::is_regular_file(file)) return false;
  std::ifstream in(file, std::ios::binary);
  std::string line;
  std::getline(in, line);
  if (in.eof()) return line.starts_with(start_of_sample) || start_of_sample.starts_with(line);
  return step_of_sample(line) && line.find(R"("completion_ids": )") != std::string::npos;
}

}  // namespace

void refuse_foreign_samples(const std::filesystem::path& file, const std::filesystem::path& prompts) {
  if (is_same_file(file, prompts))
    throw megatrain::IoError("the run would overwrite its own prompts, " + prompts.string() +
                             "; choose another --out");
  if (!std::filesystem::exists(file) || holds_samples(file)) return;
  throw megatrain::IoError("--sample-prompts would write to " + file.string() +
                           ", which is no file of a run; move it, or choose another --out");
}

void append_samples(const std::filesystem::path& file, const std::string& lines) {
  std::error_code no_file;
  const std::uintmax_t size = std::filesystem::file_size(file, no_file);
  try {
    OutputFile(file, std::ios::app).write(lines);
  } catch (const megatrain::IoError&) {
    std::filesystem::resize_file(file, no_file ? 0 : size, no_file);  // Part of a line may have found room.
    throw;
  }
}

void remove_samples(const std::filesystem::path& file) {
  if (holds_samples(file)) std::filesystem::remove(file);
}

bool rewind_samples(const std::filesystem::path& file, Index step, Index prompts) {
  if (!holds_samples(file)) return false;
  std::uintmax_t earlier_bytes = 0;
  std::uintmax_t own_bytes = 0;
  Index own_lines = 0;
  std::ifstream in(file, std::ios::binary);
  for (std::string line; std::getline(in, line) && !in.eof();) {
    const std::optional<Index> number = step_of_sample(line);
    if (!number || *number > step) break;
    if (*number == step) {
      own_bytes += line.size() + 1;
      ++own_lines;
    } else {
      earlier_bytes += line.size() + 1;
    }
  }
  const bool has_step = own_lines > 0 && own_lines >= prompts;
  std::filesystem::resize_file(file, earlier_bytes + (has_step ? own_bytes : 0));
  return has_step;
}

}  // namespace command
