// What the fp8 products of one tile remember from call to call. It only saves time: a pass without it, or
// with any guesses at all, gives the same bits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "megatrain/core/fp8.hpp"
#include "megatrain/core/scratch.hpp"

namespace megatrain::detail {

/// The rounded copies of a tile's weights. The first micro-batch that needs a copy makes it, and the later
/// ones find it here. The owner must call `forget` before the weights change, or the memory is used for
/// anything else. A dry run on phantom memory measures how much of it the copies take.
class RoundedWeights {
 public:
  /// Says which copy is meant. It has no address, since a streamed tile may be bound anywhere.
  struct Key {
    std::size_t param = 0;  ///< The number of the first weight in the tile.
    Index first_input = 0;
    Index inputs = 0;
    bool transposed = false;

    bool operator==(const Key&) const = default;
  };

  explicit RoundedWeights(Scratch memory) : all_memory_(memory), free_memory_(memory) {}

  /// Returns a copy. If it is not here yet, `round(memory)` must take it from that `Scratch&`, and return it.
  template <class Round>
  Fp8Matrix find_or_round(const Key& key, Round round) {
    for (const auto& [known, copy] : copies_) {
      if (known == key) return copy;
    }
    return copies_.emplace_back(key, round(free_memory_)).second;
  }

  void forget() {
    copies_.clear();
    free_memory_ = all_memory_;
  }

 private:
  Scratch all_memory_;
  Scratch free_memory_;
  std::vector<std::pair<Key, Fp8Matrix>> copies_;
};

/// The three matrices that are rounded for the products of one weight.
enum class Fp8Role : std::uint8_t { input, weight, output_grad };

/// The part of a pass that only `Linear` reads. It owns nothing, and any member may be absent.
struct Fp8Memory {
  static constexpr Index guesses_per_param = 3;

  /// The scale that each matrix had when it was last rounded: see ops/fp8_rounding.hpp.
  DeviceView<float> guesses{};
  RoundedWeights* weights = nullptr;
  bool is_off = false;  ///< The pass multiplies in its own type, even where its parameters ask for fp8.

  [[nodiscard]] float* guess(std::size_t param, Fp8Role role) const {
    if (guesses.empty()) return nullptr;
    return guesses.data + static_cast<Index>(param) * guesses_per_param + static_cast<Index>(role);
  }
};

}  // namespace megatrain::detail
