// How a list of tiles is streamed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "megatrain/memory/layout.hpp"
#include "megatrain/optim/update.hpp"

namespace megatrain {

struct Placement {
  Tier tier = Tier::host;                ///< Of the weights, the optimizer's state and the kept gradient.
  UpdateSite update = UpdateSite::host;  ///< For a host tile and an element-wise rule.
  Tier small_tier = Tier::device;        ///< In place of `tier`, for the tile's small groups: its adapters.
  int resident_segments = 0;             ///< Stay on the device whatever `tier` says. Segment 0 is the first.
};

/// Says that tile 0 is a table of which a step looks up only some rows. From the host, only those cross the
/// link.
struct TableOptions {
  Index most_rows = 0;             ///< Distinct rows in one step.
  std::optional<Index> tied_to{};  ///< A later tile that also uses the table, whole, and its trained rows.
};

struct StreamingOptions {
  /// The limit on the global gradient norm. With 0 there is none, and each tile is updated during backward.
  double clip = 1;
  int ring_depth = 2;
  Index waves = 1;  ///< How often a step may run its passes. Their gradients add up in fp32.
  std::vector<Placement> placements{};  ///< One for each tile. Empty means all on the host.
  std::optional<TableOptions> table{};
  int threads = 0;              ///< For the optimizer. 0 means all that are available.
  bool overlap_updates = true;  ///< If false, a step returns only when its updates are done.
  bool trace = false;
  std::uint64_t seed = 0;        ///< For the initial weights, and for stochastic rounding.
  bool initialize = true;        ///< Turn it off if all weights will be loaded. They are then zero.
  std::filesystem::path disk{};  ///< An existing folder, for the tiles on disk.
  /// Called within a step, on the caller's thread, with roughly the share of it that the device has done.
  std::function<void(double)> progress{};
  /// Weights cross the link once a step and gradients once, however many waves it has: the device has room
  /// for all weights, and for an fp32 sum of each that is trained.
  bool holds = false;
  /// For any of the tiles: memory to hold its kept gradients on the device, if not empty. It is still the
  /// caller's, to use on the compute stream, from the tile's forward callback to the end of its backward one.
  std::vector<DeviceView<std::byte>> gradient_memory{};

  /// If so, gradients add up where they are kept, in fp32.
  [[nodiscard]] bool drains_each_wave() const { return waves > 1 && !holds; }
};

namespace detail {

inline void check_streaming(const std::vector<Layout>& layouts, const StreamingOptions& options) {
  require(!layouts.empty(), "there are no tiles to stream");
  require(options.clip >= 0, "the clipping limit must be 0 (none) or more, not ", options.clip);
  require(options.ring_depth >= 1 && options.ring_depth <= 64, "the ring depth must be from 1 to 64, not ",
          options.ring_depth);
  require(options.waves >= 1, "a step needs at least one wave, not ", options.waves);
  require(options.placements.empty() || options.placements.size() == layouts.size(), "there are ",
          layouts.size(), " tiles, but ", options.placements.size(), " placements");
  require(options.gradient_memory.empty() || !options.drains_each_wave(),
          "gradients that add up over waves cannot lie in the caller's memory");
  if (!options.table) return;
  const auto& table = layouts[0].params();
  const bool has_trained_rows = table.size() == 2 && table[1].rows_of;
  require((table.size() == 1 || has_trained_rows) && table[0].shape.size() == 2,
          "a table's tile must hold one matrix");
  require(options.table->most_rows >= 1 && options.table->most_rows <= table[0].shape[0], "a table of ",
          table[0].shape[0], " rows cannot have ", options.table->most_rows, " in use");
  const Index tied_to = options.table->tied_to.value_or(1);
  require(!options.table->tied_to || (tied_to >= 1 && tied_to < count(layouts)),
          "the table cannot be tied to tile ", tied_to);
}

}  // namespace detail
}  // namespace megatrain
