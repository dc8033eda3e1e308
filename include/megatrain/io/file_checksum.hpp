// The size and the checksums by which a file is known again.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "megatrain/core/thread_pool.hpp"
#include "megatrain/io/crc32c.hpp"
#include "megatrain/io/safetensors.hpp"

namespace megatrain {

namespace detail {

/// Up to so many bytes. A file that cannot be read has none.
inline std::string start_of_file(const std::filesystem::path& file, std::size_t bytes) {
  std::string start(bytes, '\0');
  std::ifstream in(file, std::ios::binary);
  start.resize(static_cast<std::size_t>(in.read(start.data(), count(start)).gcount()));
  return start;
}

}  // namespace detail

struct FileChecksum {
  /// `start_crc32c` covers so many bytes. For safetensors they show which program laid the file out.
  static constexpr std::size_t start_bytes = 256;

  Index bytes = 0;
  std::uint32_t crc32c = 0;
  std::uint32_t start_crc32c = 0;

  bool operator==(const FileChecksum&) const = default;

  static FileChecksum of(std::string_view content) {
    return {detail::count(content), detail::crc32c(content), detail::crc32c(content.substr(0, start_bytes))};
  }

  static FileChecksum of_file(const std::filesystem::path& path, int threads = 0) {
    constexpr Index piece = 4 * MiB;
    const detail::File file = detail::File::open(path);
    const Index size = file.size();
    std::vector<FileChecksum> pieces(static_cast<std::size_t>(detail::ceil_div(size, piece)));
    ThreadPool(size > piece ? detail::io_threads(threads) : 1)
        .parallel_for(detail::count(pieces), 1, [&](Index i, Index /*end*/) {
          std::string content(static_cast<std::size_t>(std::min(piece, size - i * piece)), '\0');
          file.read(i * piece, content.data(), detail::count(content));
          pieces[static_cast<std::size_t>(i)] = of(content);
        });
    return of_pieces(path, pieces);
  }

  /// That of a file whose `pieces`, in their order, are known already.
  static FileChecksum of_pieces(const std::filesystem::path& path, const std::vector<FileChecksum>& pieces) {
    FileChecksum whole{.start_crc32c = detail::crc32c(detail::start_of_file(path, start_bytes))};
    for (const FileChecksum& piece : pieces) {
      whole.crc32c = detail::crc32c_of_joined(whole.crc32c, piece.crc32c, piece.bytes);
      whole.bytes += piece.bytes;
    }
    return whole;
  }
};

}  // namespace megatrain
