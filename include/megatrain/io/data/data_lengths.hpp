// The sizes in some data files, from which a program can choose its sequence length.
#pragma once

#include <algorithm>
#include <filesystem>
#include <limits>
#include <vector>

#include "megatrain/io/data/row_sources.hpp"

namespace megatrain {

struct DataLengths {
  /// The shortest `seq_len` that cuts no sample, and no side of a pair. It is 0 if there are only streams.
  Index longest_sample = 0;
  /// The tokens of all streams together, and of the longest document in them.
  Index stream_tokens = 0;
  Index longest_document = 0;
};

/// Reads the files' boundaries and masks, and none of their tokens.
inline DataLengths measure_lengths(const std::vector<std::filesystem::path>& paths) {
  const detail::FilesByKind files(paths);
  DataLengths lengths{.stream_tokens = files.stream.tokens()};
  files.stream.for_each_document([&](detail::TokenSpan document) {
    lengths.longest_document = std::max(lengths.longest_document, document.size());
  });
  files.samples.for_each_sample(1, [&](const TokenFile& file, Index sample, detail::TokenSpan span) {
    if (span.size() - 1 <= lengths.longest_sample) return;
    const detail::SampleCut whole(file, sample, std::numeric_limits<Index>::max());
    if (whole.targets > 0) lengths.longest_sample = whole.length;
  });
  return lengths;
}

}  // namespace megatrain
