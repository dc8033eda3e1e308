#include "training/tokens/byte_files.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string_view>

#include "megatrain/io/mapped_file.hpp"
#include "training/support/text.hpp"
#include "training/tokens/token_cache.hpp"

namespace command {
namespace {

/// What the file is, as words that follow its name. Empty if it is plain text.
std::string_view other_content(const std::filesystem::path& file) {
  constexpr std::array<std::string_view, 5> record_extensions{".json", ".jsonl", ".ndjson", ".csv", ".tsv"};
  std::string extension = file.extension();
  for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const megatrain::MappedFile mapped(file);
  const std::string_view start = mapped.text().substr(0, megatrain::MiB);
  const std::string_view line = start.substr(0, start.find('\n'));
  const bool is_json = line.find('{') != std::string_view::npos && nlohmann::json::accept(line);

  if (start.substr(0, 4096).find('\0') != std::string_view::npos)
    return " is compressed or binary, or is UTF-16";
  return is_json || std::ranges::count(record_extensions, extension) > 0 ? " holds records" : "";
}

}  // namespace

bool is_plain_text(const std::filesystem::path& file) { return other_content(file).empty(); }

void require_plain_text(const std::filesystem::path& file) {
  const std::string_view content = other_content(file);
  if (content.empty()) return;
  throw megatrain::InvalidArgument(text(
      file.string(), content,
      ", and a model without a tokenizer reads only the bytes of plain text; save its text as UTF-8, use a "
      "model that has a tokenizer, or pass --format text to train on the bytes as they are"));
}

std::filesystem::path join_in_cache(const Paths& files, const std::string& entry) {
  const std::filesystem::path joined = open_token_cache() / (entry + ".txt");
  if (use_cached_file(joined)) return joined;
  const std::filesystem::path partial = joined.parent_path() / text(".megatrain-", ::getpid(), ".partial");
  std::ofstream out(partial);
  for (const std::filesystem::path& file : files) out << megatrain::MappedFile(file).text();
  out.close();
  if (!out) {
    ::unlink(partial.c_str());
    throw megatrain::IoError("cannot write " + joined.string() + "; make room, or set XDG_CACHE_HOME");
  }
  std::filesystem::rename(partial, joined);
  use_cached_file(joined);
  trim_token_cache();
  return joined;
}

}  // namespace command
