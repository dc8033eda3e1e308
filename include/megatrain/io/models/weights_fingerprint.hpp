// A fingerprint that changes with every bit of every weight.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "megatrain/io/crc32c.hpp"
#include "megatrain/io/safetensors.hpp"
#include "megatrain/memory/tensor_source.hpp"

namespace megatrain {

/// A hash of the tensors' names and of all their values as fp32. It does not depend on their order, on the
/// files that hold them or on the number of threads, and it runs at the speed of reading. `fingerprint`, in
/// contrast, sees only the bits that bf16 keeps.
inline std::uint64_t exact_fingerprint(const std::vector<Param>& tensors, const TensorSource& source,
                                       int threads = 0) {
  constexpr Index piece = Index{1} << 18;  // Stored fingerprints depend on this size, so it never changes.
  std::vector<detail::TensorPiece> pieces;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    for (Index at = 0; at < tensors[i].size(); at += piece)
      pieces.push_back({i, at, std::min(piece, tensors[i].size() - at)});
  }
  std::atomic<std::uint64_t> total = 0;
  ThreadPool(detail::io_threads(threads)).parallel_for(detail::count(pieces), 1, [&](Index i, Index /*end*/) {
    const auto [number, offset, size] = pieces[static_cast<std::size_t>(i)];
    std::vector<float> values(static_cast<std::size_t>(size));
    source(tensors[number], offset, view_of(values));
    const std::uint32_t checksum =
        detail::crc32c({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
    total += Random(0).fork(tensors[number].name).fork(offset).bits(checksum);
  });
  return total;
}

}  // namespace megatrain
