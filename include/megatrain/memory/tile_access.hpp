// Reads and writes the arrays of a tile as fp32, whatever their form and tier.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>

#include "megatrain/core/backend.hpp"
#include "megatrain/core/simd.hpp"
#include "megatrain/core/thread_buffer.hpp"
#include "megatrain/memory/device_copier.hpp"
#include "megatrain/memory/disk_arena.hpp"
#include "megatrain/memory/split_float.hpp"
#include "megatrain/memory/tile_storage.hpp"

namespace megatrain::detail {

/// Stored numbers, from some element on.
struct StoredArray {
  DType type;
  std::byte* data;
  std::int16_t* remainders = nullptr;
};

inline StoredArray weights_at(const TileStorage& tile, Index at) {
  return {tile.type, &tile.weights[at * size_of(tile.type)],
          tile.remainders.empty() ? nullptr : &tile.remainders[at]};
}

inline StoredArray moment_at(const TileStorage& tile, int moment, Index at) {
  const Index bytes = size_of(tile.master_type());
  return {tile.master_type(), &tile.moments[(moment * tile.moment_stride() + at) * bytes]};
}

/// Copies between the caller's memory and a group's arrays, in any tier. It converts between floats and what
/// is stored: fp32, bf16, or the two halves of an fp32 master.
///
/// Every call returns when it is done. Threads may make calls at once, for different elements.
class TileAccess {
 public:
  template <Backend B>
  explicit TileAccess(B& backend) : device_(std::make_unique<DeviceCopier>(backend)) {}

  void read(const TileStorage& tile, StoredArray from, HostView<float> values) const {
    if (from.type == DType::fp32) {
      read_bytes(tile, values.data, from.data, values.bytes());
      return;
    }
    for (Index done = 0; done < values.size; done += piece_size) {
      const HostView<float> piece = values.slice(done, std::min(piece_size, values.size - done));
      const ThreadBuffer<std::uint16_t> upper_buffer(piece.size);
      const ThreadBuffer<std::int16_t> lower_buffer(piece.size);
      const auto upper = upper_buffer.view();
      const auto lower = lower_buffer.view();
      read_bytes(tile, upper.data, from.data + done * 2, upper.bytes());
      if (from.remainders != nullptr) {
        read_bytes(tile, lower.data, from.remainders + done, lower.bytes());
      } else {
        std::ranges::fill(lower, 0);
      }
      with_simd(best_simd(), [=] {
        for (Index i = 0; i < piece.size; i += block)
          write_pack(&piece[i], piece.size - i, read_halves<block>(&upper[i], &lower[i], piece.size - i));
      });
    }
  }

  void write(const TileStorage& tile, StoredArray to, HostView<const float> values) const {
    if (to.type == DType::fp32) {
      write_bytes(tile, to.data, values.data, values.bytes());
      return;
    }
    for (Index done = 0; done < values.size; done += piece_size) {
      const HostView<const float> piece = values.slice(done, std::min(piece_size, values.size - done));
      const ThreadBuffer<std::uint16_t> upper_buffer(piece.size);
      const ThreadBuffer<std::int16_t> lower_buffer(piece.size);
      const auto upper = upper_buffer.view();
      const auto lower = lower_buffer.view();
      with_simd(best_simd(), [=] {
        for (Index i = 0; i < piece.size; i += block)
          write_halves(&upper[i], &lower[i], piece.size - i, read_pack<block>(&piece[i], piece.size - i));
      });
      write_bytes(tile, to.data + done * 2, upper.data, upper.bytes());
      if (to.remainders != nullptr) write_bytes(tile, to.remainders + done, lower.data, lower.bytes());
    }
  }

  /// `from` lies in the tile's tier.
  void read_bytes(const TileStorage& tile, void* to, const void* from, Index bytes) const {
    if (bytes == 0) return;
    if (tile.tier == Tier::device) {
      device_->download(to, from, bytes);
    } else if (tile.tier == Tier::disk) {
      tile.disk->read(to, from, bytes);
    } else {
      std::memcpy(to, from, static_cast<std::size_t>(bytes));
    }
  }

  /// `to` lies in the tile's tier.
  void write_bytes(const TileStorage& tile, void* to, const void* from, Index bytes) const {
    if (bytes == 0) return;
    if (tile.tier == Tier::device) {
      device_->upload(to, from, bytes);
    } else if (tile.tier == Tier::disk) {
      tile.disk->write(to, from, bytes);
    } else {
      std::memcpy(to, from, static_cast<std::size_t>(bytes));
    }
  }

  [[nodiscard]] DeviceCopier& device() const { return *device_; }

 private:
  static constexpr Index piece_size = Index{1} << 18;  // Elements that are converted at a time.
  static constexpr int block = 32;                     // Elements that one stretch of vector code converts.

  std::unique_ptr<DeviceCopier> device_;
};

}  // namespace megatrain::detail
