// The arrays in which one group's weights and optimizer state are stored.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "megatrain/core/bf16.hpp"
#include "megatrain/memory/ledger.hpp"

namespace megatrain {

class DiskArena;

/// What becomes of an update's fp32 results in a bf16 tile. An fp32 tile keeps them whole in either case.
enum class Rounding : std::uint8_t {
  none,        ///< They are kept whole, as an fp32 master weight and fp32 moments.
  stochastic,  ///< They are rounded to bf16, up or down at random, so that they are right on average.
};

/// Views of the arrays of one group, or of one rank's shard of it. An arena owns the memory. Each array has
/// an element for every element of the group. An encoded group has only `weights`, which are its bytes.
struct TileStorage {
  Tier tier = Tier::host;
  DType type = DType::bf16;
  View<std::byte> weights{};        ///< Kernels read these. Without remainders they are the master too.
  View<std::int16_t> remainders{};  ///< The lower halves of the fp32 master of bf16 weights.
  View<std::byte> moments{};        ///< The optimizer's arrays, at equal distances.
  int moment_count = 0;
  const DiskArena* disk = nullptr;  ///< The arena that holds the arrays, if they lie on disk.
  bool frozen = false;              ///< The weights are all there is, and no step changes them.

  [[nodiscard]] Index size() const { return weights.size / size_of(type); }
  /// The type of the master weights and of the moments.
  [[nodiscard]] DType master_type() const { return remainders.empty() ? type : DType::fp32; }
  /// The distance in elements from one of the optimizer's arrays to the next.
  [[nodiscard]] Index moment_stride() const {
    return moment_count == 0 ? 0 : moments.size / moment_count / size_of(master_type());
  }

  /// Takes the arrays from an arena of any tier, or from a sizer for one.
  template <class Arena>
  static TileStorage allocate(Arena& arena, Index size, DType type, int moments,
                              Rounding rounding = Rounding::none) {
    const DType master = rounding == Rounding::none ? DType::fp32 : type;
    const Index moment_bytes =
        detail::round_up(size * size_of(master), Arena::tier == Tier::disk ? Arena::alignment : 1);
    TileStorage tile{
        .tier = Arena::tier,
        .type = type,
        .weights = arena.template allocate<std::byte>("weights", size * size_of(type)),
        .remainders = arena.template allocate<std::int16_t>("master remainders", master != type ? size : 0),
        .moments = arena.template allocate<std::byte>("optimizer state", moments * moment_bytes),
        .moment_count = moments};
    if constexpr (std::same_as<Arena, DiskArena>) tile.disk = &arena;
    return tile;
  }
};

}  // namespace megatrain
