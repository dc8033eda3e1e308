// The memory of a decoder, besides the weights: the cache, scratch, hidden states, images, and the inputs and
// results of its passes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "megatrain/core/pass_cache.hpp"
#include "megatrain/engine/generation/pass_inputs.hpp"

namespace megatrain::detail {

/// What the buffers depend on in a model.
struct DecoderModel {
  Index vocabulary = 0;
  Index width = 0;
  DType type = DType::bf16;
  /// The columns that its layers declare. A prompt brings none, so all are optional and empty.
  std::vector<DeviceColumn> columns{};
  std::vector<bool> has_stages{};  ///< For each tile.
  TowerTiles tower{};

  [[nodiscard]] Index tiles() const { return count(has_stages); }
};

/// Views of all that memory, none of which needs to be cleared. The planner builds them on arenas that only
/// count, and the decoder on real ones. The arenas own the memory.
struct DecoderBuffers {
  /// The host stages one pass while the one before it is under way, so it has two sets of its buffers.
  static constexpr std::size_t host_sets = 2;

  std::vector<CachePools> cache;  // For each tile.
  Index cache_bytes = 0;
  SlotTables tables;
  DeviceView<std::byte> scratch;
  std::array<DeviceView<std::byte>, 2> hidden_states;  // A layer reads one and writes the other.
  std::array<Mirrored<std::byte>, host_sets> inputs;   // All sets have the same memory on the device.
  std::array<Mirrored<DrawnToken>, host_sets> drawn;   // So have these.
  ImageBuffers images;                                 // They are empty unless the decoder takes images.

  /// `layers` has what each tile stores in the cache.
  template <class Arenas>
  DecoderBuffers(Arenas& arenas, const DecoderModel& model, const DecoderSizes& sizes,
                 const std::vector<CacheSizes>& layers, Index scratch_bytes)
      : images(arenas, {.tower = sizes.images.tokens > 0 ? model.tower : TowerTiles{},
                        .room = sizes.images,
                        .text_width = model.width,
                        .type = model.type}) {
    auto& device = arenas.device;
    const Index start = device.used_bytes();
    for (const CacheSizes& layer : layers) {
      const Index page_bytes = sizes.page_tokens * layer.token_bytes;
      cache.push_back({.pages = matrix<std::byte>(device, "cache", sizes.pages, page_bytes),
                       .slots = matrix<std::byte>(device, "cache", sizes.sequences, layer.sequence_bytes)});
    }
    cache_bytes = device.used_bytes() - start;

    tables.pages = matrix<Token>(device, "sequences", sizes.sequences, sizes.pages_for(sizes.longest));
    tables.final_lengths = device.template allocate<Token>("sequences", sizes.sequences);
    tables.history.last_tokens = device.template allocate<Token>("sequences", sizes.sequences);
    tables.history.seen =
        matrix<std::uint8_t>(device, "sequences", sizes.sequences, ceil_div(model.vocabulary, 8));

    scratch = device.template allocate<std::byte>("scratch", scratch_bytes);
    const Index hidden_bytes = sizes.pass_tokens() * model.width * size_of(model.type);
    for (DeviceView<std::byte>& states : hidden_states)
      states = device.template allocate<std::byte>("hidden states", hidden_bytes);

    allocate_sets(arenas, inputs, PassLists::most_bytes(sizes));
    allocate_sets(arenas, drawn, sizes.sequences);
  }

 private:
  template <class U, class Arena>
  static Matrix<U> matrix(Arena& arena, const char* name, Index rows, Index cols) {
    return {arena.template allocate<U>(name, rows * cols).data, rows, cols};
  }

  template <class Arenas, class U>
  static void allocate_sets(Arenas& arenas, std::array<Mirrored<U>, host_sets>& sets, Index size) {
    const DeviceView<U> on_device = arenas.device.template allocate<U>("batch", size);
    for (Mirrored<U>& set : sets) set = {on_device, arenas.host.template allocate<U>("batch", size)};
  }
};

}  // namespace megatrain::detail
