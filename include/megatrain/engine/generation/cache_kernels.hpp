// The kernels that carry the scheduler's decisions into the cache's tables on the device.
#pragma once

#include <cstddef>
#include <cstdint>

#include "megatrain/core/cache.hpp"
#include "megatrain/core/pack.hpp"
#include "megatrain/ops/sampling.hpp"

namespace megatrain::detail {

/// What the device knows of each slot's sequence, besides what the layers store.
struct SlotTables {
  Matrix<Token> pages{};
  DeviceView<Token> final_lengths{};
  SamplingHistory history{};
};

/// Prepares the rows of a decoding step. Each row's token is the one that was last drawn for its slot, so
/// that token never has to visit the host.
struct ContinueSequences {
  DeviceView<Token> tokens;
  DeviceView<const Token> slots;
  DeviceView<const Token> positions;
  DeviceView<const Token> pages;  // Each row's page for its position, which may be a new one.
  SlotTables tables;
  Index page_tokens;

  MEGATRAIN_HOST_DEVICE void operator()(Index row) const {
    const Token slot = slots[row];
    if (slot == no_slot) return;
    tokens[row] = tables.history.last_tokens[slot];
    tables.pages(slot, positions[row] / page_tokens) = pages[row];
  }
};

/// A sequence that starts from a prefill of this pass.
struct SequenceStart {
  Token slot = 0;
  Token last_page = 0;
  /// The prefill writes to this slot and this last page. Where they are not the sequence's own, it gets
  /// copies.
  Token source_slot = 0;
  Token source_last_page = 0;
  Token first_token = 0;  ///< The prefill's place among the tokens of the pass.
  Token length = 0;
  Token first_page = 0;  ///< Its place in the list of all the prefills' pages.
  Token final_length = 0;
};

/// Fills the tables of the sequences that start.
struct StartSequences {
  static constexpr int team_size = 128;

  DeviceView<const SequenceStart> starts;
  DeviceView<const Token> tokens;
  DeviceView<const Token> prefill_pages;
  const SamplingRule* rule;
  SlotTables tables;
  Index page_tokens;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index number) const {
    const SequenceStart start = starts[number];
    const Index pages = ceil_div(start.length, page_tokens);
    for (Index i = team.rank(); i < pages; i += team.size())
      tables.pages(start.slot, i) = i + 1 < pages ? prefill_pages[start.first_page + i] : start.last_page;
    if (team.rank() == 0) tables.final_lengths[start.slot] = start.final_length;
    if (rule->repetition_penalty == 1) return;

    // Each byte of the history has one member that clears it and sets its bits, so this needs no atomics.
    const Matrix<std::uint8_t> seen = tables.history.seen;
    for (Index byte = team.rank(); byte < seen.cols; byte += team.size()) seen(start.slot, byte) = 0;
    for (Index i = 0; i < start.length; ++i) {
      const Token token = tokens[start.first_token + i];
      if (token / 8 % team.size() == team.rank()) tables.history.mark_seen(start.slot, token);
    }
  }
};

/// Gives the samples of a prompt their copies of what the prefill has written to one layer's pool of slots,
/// or to its pool of pages. It is launched for each 16 bytes of each start.
struct ForkSequences {
  using Unit = Pack<std::uint32_t, 4>;
  static constexpr Index bytes_per_element = 4;

  Matrix<std::byte> pool;
  bool has_pages;
  DeviceView<const SequenceStart> starts;

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index units() const { return pool.cols / Index{sizeof(Unit)}; }

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const {
    const SequenceStart& start = starts[i / units()];
    const Token from = has_pages ? start.source_last_page : start.source_slot;
    const Token to = has_pages ? start.last_page : start.slot;
    if (from == to) return;
    const Index offset = i % units() * Index{sizeof(Unit)};
    const Unit unit = read_pack<4, true>(reinterpret_cast<const std::uint32_t*>(&pool(from, offset)), 4);
    write_pack<true>(reinterpret_cast<std::uint32_t*>(&pool(to, offset)), 4, unit);
  }
};

}  // namespace megatrain::detail
