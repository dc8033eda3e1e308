#include "training/tokens/byte_files.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string_view>

#include "megatrain/io/mapped_file.hpp"
#include "training/support/text.hpp"
#include "training/tokens/token_cache.hpp"

namespace command {
namespace {

enum class FileContent : std::uint8_t { plain_text, records, binary };

bool has_extension_of_records(const std::filesystem::path& file) {
  constexpr std::array<std::string_view, 5> record_extensions{".json", ".jsonl", ".ndjson", ".csv", ".tsv"};
  std::string extension = file.extension();
  for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return std::ranges::count(record_extensions, extension) > 0;
}

FileContent content_of_file(const std::filesystem::path& file) {
  const megatrain::MappedFile mapped(file);
  const std::string_view start = mapped.text().substr(0, megatrain::MiB);
  // Text in UTF-8 has no NUL, while UTF-16 and compressed files have one early.
  if (start.substr(0, 4096).find('\0') != std::string_view::npos) return FileContent::binary;

  const std::string_view first_line = start.substr(0, start.find('\n'));
  const bool begins_with_json =
      first_line.find('{') != std::string_view::npos && nlohmann::json::accept(first_line);
  return begins_with_json || has_extension_of_records(file) ? FileContent::records : FileContent::plain_text;
}

}  // namespace

bool is_plain_text(const std::filesystem::path& file) {
  return content_of_file(file) == FileContent::plain_text;
}

void require_plain_text(const std::filesystem::path& file) {
  const FileContent content = content_of_file(file);
  if (content == FileContent::plain_text) return;
  throw megatrain::InvalidArgument(text(
      file.string(),
      content == FileContent::binary ? " is compressed or binary, or is UTF-16" : " holds records",
      ", and a model without a tokenizer reads only the bytes of plain text; save its text as UTF-8, use a "
      "model that has a tokenizer, or pass --format text to train on the bytes as they are"));
}

std::filesystem::path join_in_cache(const Paths& files, const std::string& entry) {
  const std::filesystem::path joined = open_token_cache() / (entry + ".txt");
  if (use_cached_file(joined)) return joined;

  // The file gets its name only when it is complete, so that no other run can find half of it.
  const std::filesystem::path partial = joined.parent_path() / text(".megatrain-", ::getpid(), ".partial");
  std::ofstream out(partial);
  for (const std::filesystem::path& file : files) out << megatrain::MappedFile(file).text();
  out.close();
  if (!out) {
    ::unlink(partial.c_str());
    throw megatrain::IoError("cannot write " + joined.string() + "; make room, or set XDG_CACHE_HOME");
  }
  std::filesystem::rename(partial, joined);
  use_cached_file(joined);  // This also makes the file private.
  trim_token_cache();
  return joined;
}

}  // namespace command
