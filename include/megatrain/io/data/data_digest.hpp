// The two hashes behind a dataset's fingerprint: a quick one of some tokens, and one of all the rest.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "megatrain/core/random.hpp"
#include "megatrain/io/crc32c.hpp"
#include "megatrain/io/data/joined_files.hpp"

namespace megatrain::detail {

inline constexpr Index most_scanned_tokens = Index{1} << 25;

/// Checks at most `most_scanned_tokens` against the vocabulary, and adds them to `digest`. It takes them in
/// evenly spread blocks, with the first and the last block among them. It adds all pictures too.
inline Random scan_tokens(const JoinedFiles& files, Index vocabulary, Random digest) {
  constexpr Index block = Index{1} << 17;
  constexpr Index most_blocks = most_scanned_tokens / block;
  const Index blocks = ceil_div(files.tokens(), block);
  const Index visits = std::min(blocks, most_blocks);
  std::vector<Token> tokens;
  FilesInUse used;
  for (const TokenFile& file : files.files()) digest = file.picture_table().add_to(digest);
  const auto add = [&](Index first, Index size) {
    tokens.resize(size);
    files.read(first, view_of(tokens), vocabulary, used);
    std::uint64_t hash = 0;  // FNV's step, on whole tokens.
    for (const Token token : tokens) hash = (hash ^ static_cast<std::uint64_t>(token)) * 0x100000001B3ULL;
    digest = digest.fork(static_cast<Index>(hash));
  };
  for (Index visit = 0; visit < visits; ++visit) {
    const Index first = visit * (blocks - 1) / std::max<Index>(visits - 1, 1) * block;
    add(first, std::min(block, files.tokens() - first));
  }
  if (visits == blocks) return digest.fork(files.tokens());

  // A whole file may lie unseen between two of those blocks, and the files of a corpus often have the same
  // size. So add both ends of every file too.
  Index end = 0;
  for (const TokenFile& file : files.files()) {
    const Index size = std::min<Index>(file.tokens(), 1024);
    const Index begin = end;
    end += file.tokens();
    add(begin, size);
    add(end - size, size);
  }
  return digest.fork(files.tokens());
}

/// Adds to `digest` what `scan_tokens` can miss: the masks of samples, and most tokens of large data. It
/// reads those files whole, and leaves the digest of a small stream as it is.
inline Random add_unscanned(const JoinedFiles& files, Random digest) {
  constexpr std::size_t block_bytes = std::size_t{1} << 20;
  FilesInUse used;
  for (const TokenFile& file : files.files()) {
    if (file.samples() == 0 && files.tokens() <= most_scanned_tokens) continue;
    const std::string_view content = used.use(file).content();
    for (std::size_t at = 0; at < content.size(); at += block_bytes)
      digest = digest.fork(Index{crc32c(content.substr(at, block_bytes))});
  }
  used.finish();
  return digest;
}

}  // namespace megatrain::detail
