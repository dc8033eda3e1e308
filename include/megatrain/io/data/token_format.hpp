// Tells the kinds of data file apart, and checks each one's header against its size. See docs/formats.md.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <string_view>

#include "megatrain/core/error.hpp"
#include "megatrain/io/mapped_file.hpp"

namespace megatrain {

enum class DataFormat : std::uint8_t {
  megatrain,  ///< The project's own token file.
  llmc,       ///< llm.c's token file, with 16-bit or 32-bit tokens.
  nanogpt,    ///< A `.bin` file of 16-bit tokens without a header.
  text,       ///< Anything else: its bytes are the tokens, unless a tokenizer prepares it first.
};

/// The newest version of the project's token file. The library reads all from 1 on.
inline constexpr std::uint32_t token_file_version = 3;

namespace detail {

inline constexpr std::string_view token_file_magic = "\x89MTTOK\r\n";
inline constexpr Index token_file_header_bytes = 64;
inline constexpr Index stored_view_bytes = 72;
inline constexpr Index most_token_notes_bytes = 64 * MiB;
inline constexpr std::int32_t llmc_magic_16 = 20240520;
inline constexpr std::int32_t llmc_magic_32 = 20240801;
inline constexpr Index llmc_header_bytes = 1024;

/// Where a file keeps what. Offsets are in bytes, and all that they describe lies inside the file.
struct TokenLayout {
  Index token_bytes = 1;
  Index tokens = 0;
  Index samples = 0;
  Index vocabulary = 0;
  Index tokens_at = 0;
  Index mask_at = 0;
  Index bounds_at = 0;
  Index views = 0;  ///< The views of all pictures.
  Index views_at = 0;
  Index reference_bytes = 0;
  Index references_at = 0;
  Index notes_bytes = 0;  ///< The notes lie at the end of the file.
};

inline DataFormat format_of(const MappedFile& file) {
  if (file.text().starts_with(token_file_magic)) return DataFormat::megatrain;
  const std::int32_t magic = file.size() >= 4 ? file.load<std::int32_t>(0) : 0;
  if (magic == llmc_magic_16 || magic == llmc_magic_32) return DataFormat::llmc;
  const std::filesystem::path extension = file.path().extension();
  return extension == ".bin" || extension == ".BIN" ? DataFormat::nanogpt : DataFormat::text;
}

inline void require_header(const MappedFile& file, Index header_bytes) {
  require(file.size() >= header_bytes, file.name(), " is truncated: it ends inside its header, after ",
          file.size(), " of ", header_bytes, " bytes");
}

inline void require_size(const MappedFile& file, Index expected) {
  require(file.size() == expected, file.name(), file.size() < expected ? " is truncated" : " is too long",
          ": its header describes ", expected, " bytes and it has ", file.size(), "; copy or make it again");
}

inline TokenLayout megatrain_layout(const MappedFile& file) {
  require_header(file, token_file_header_bytes);
  const auto version = file.load<std::uint32_t>(8);
  require(version >= 1 && version <= token_file_version, file.name(), " is a token file of version ", version,
          ", and this megatrain reads versions 1 to ", token_file_version, "; prepare it again or upgrade");

  TokenLayout layout{.token_bytes = file.load<std::uint32_t>(12),
                     .tokens = file.load<Index>(24),
                     .samples = file.load<Index>(32),
                     .vocabulary = file.load<Index>(16),
                     .tokens_at = token_file_header_bytes,
                     .views = version >= 3 ? file.load<Index>(48) : 0,
                     .reference_bytes = version >= 3 ? file.load<Index>(56) : 0,
                     .notes_bytes = version >= 2 ? file.load<Index>(40) : 0};
  const auto check = [&](bool valid, const char* field, Index value) {
    require(valid, file.name(), " has a damaged header: it gives ", value, " as its ", field);
  };
  constexpr Index most_tokens = Index{1} << 56;  // Keeps the sums below from overflowing.
  check(layout.token_bytes == 2 || layout.token_bytes == 4, "bytes per token", layout.token_bytes);
  check(layout.vocabulary > 0 && layout.vocabulary <= Index{1} << (layout.token_bytes == 2 ? 16 : 31),
        "vocabulary size", layout.vocabulary);
  check(layout.tokens > 0 && layout.tokens <= most_tokens, "token count", layout.tokens);
  check(layout.samples >= 0 && layout.samples <= layout.tokens, "sample count", layout.samples);
  check(layout.notes_bytes >= 0 && layout.notes_bytes <= most_token_notes_bytes, "size of notes",
        layout.notes_bytes);
  check(layout.views >= 0 && layout.views <= (layout.samples > 0 ? layout.tokens : 0), "count of views",
        layout.views);
  check(layout.reference_bytes >= 0 && layout.reference_bytes <= (layout.views > 0 ? most_tokens : 0),
        "size of references", layout.reference_bytes);

  Index end = layout.tokens_at + layout.tokens * layout.token_bytes;
  if (layout.samples > 0) {
    layout.mask_at = round_up(end, 8);
    layout.bounds_at = layout.mask_at + round_up(ceil_div(layout.tokens, 8), 8);
    end = layout.bounds_at + (layout.samples + 1) * 8;
  }
  if (layout.views > 0) {
    layout.views_at = end;
    layout.references_at = end + layout.views * stored_view_bytes;
    end = layout.references_at + layout.reference_bytes;
  }
  require_size(file, end + layout.notes_bytes);
  return layout;
}

inline TokenLayout llmc_layout(const MappedFile& file) {
  require_header(file, llmc_header_bytes);
  const bool wide = file.load<std::int32_t>(0) == llmc_magic_32;
  const auto version = file.load<std::int32_t>(4);
  require(version == (wide ? 7 : 1), file.name(), " is an llm.c token file of version ", version,
          ", where its magic number calls for version ", wide ? 7 : 1);
  const TokenLayout layout{
      .token_bytes = wide ? 4 : 2, .tokens = file.load<std::uint32_t>(8), .tokens_at = llmc_header_bytes};
  require_size(file, layout.tokens_at + layout.tokens * layout.token_bytes);
  require(layout.tokens > 0, file.name(), " holds no tokens");
  return layout;
}

/// Read as 16-bit tokens, 32-bit ones would pass every other check: each becomes an id and a tiny number.
inline bool looks_like_32_bit_tokens(const MappedFile& file) {
  const Index words = std::min<Index>(file.size() / 4, 4096);
  Index large = 0;
  for (Index i = 0; i < words; ++i) {
    if (file.load<std::uint16_t>(4 * i + 2) > 3) return false;
    if (file.load<std::uint16_t>(4 * i) > 3) ++large;
  }
  return file.size() % 4 == 0 && words >= 256 && large > words / 2;
}

/// A vocabulary's commonest tokens have the lowest ids, so tokens are full of bytes that text lacks.
inline bool looks_like_text(const MappedFile& file) {
  const auto is_binary = [](unsigned char byte) { return byte < '\t' || (byte > '\r' && byte < ' '); };
  return file.size() >= 16 && std::ranges::none_of(file.text().substr(0, 4096), is_binary);
}

inline TokenLayout nanogpt_layout(const MappedFile& file) {
  require(!looks_like_text(file), file.name(),
          " seems to hold text, but a .bin file is read as nanoGPT's 16-bit tokens; give it another "
          "extension, such as .txt or .jsonl");
  require(file.size() % 2 == 0, file.name(), " has an odd number of bytes (", file.size(),
          "), so it is truncated or does not hold the 16-bit tokens of a nanoGPT .bin file");
  require(!looks_like_32_bit_tokens(file), file.name(),
          " seems to hold 32-bit tokens, but a .bin file without a header holds 16-bit ones; give it "
          "llm.c's header (magic 20240801, version 7)");
  return {.token_bytes = 2, .tokens = file.size() / 2};
}

inline TokenLayout layout_of(const MappedFile& file, DataFormat format) {
  if (format == DataFormat::megatrain) return megatrain_layout(file);
  if (format == DataFormat::llmc) return llmc_layout(file);
  if (format == DataFormat::nanogpt) return nanogpt_layout(file);
  return {.token_bytes = 1, .tokens = file.size(), .vocabulary = 256};
}

}  // namespace detail

/// The kind of file, by its first bytes and else by its extension. Throws as `MappedFile` does.
inline DataFormat data_format(const std::filesystem::path& path) {
  return detail::format_of(MappedFile(path));
}

}  // namespace megatrain
