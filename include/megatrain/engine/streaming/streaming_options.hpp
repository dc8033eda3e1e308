// The options of the streamed passes: where each tile lies, and how a step treats its gradients.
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

/// Where one tile lies between its uses, and who updates it. A placement changes speed, memory and rounding,
/// and never the mathematics.
struct Placement {
  /// The tier of the tile's weights, of its optimizer state, and of its gradient if that is retained.
  Tier tier = Tier::host;
  /// Who updates the tile, if it lies on the host and has an element-wise optimizer.
  UpdateSite update = UpdateSite::host;
  /// The tile's small groups, which are its adapters, lie in this tier in place of `tier`.
  Tier small_tier = Tier::device;
  /// So many of the tile's segments are resident, whatever `tier` says. Segment 0 is the first of them, and
  /// the others are spread evenly over the rest.
  int resident_segments = 0;
};

/// Says that tile 0 is a table, of which a step looks up only some rows. If the table lies on the host, only
/// those rows cross the link.
struct TableOptions {
  Index most_rows = 0;  ///< The most distinct rows that one step looks up.
  /// A later tile that uses the whole table and its trained rows too, as a tied head does.
  std::optional<Index> tied_to{};
};

struct StreamingOptions {
  static constexpr int most_segment_slots = 1024;

  /// The limit on the global gradient norm. With 0 there is none, and each tile is updated during the
  /// backward pass.
  double clip = 1;
  /// The slots of the weight ring. With 2 or more, one tile is uploaded while another is computed.
  int ring_depth = 2;
  /// The most times that a step may run its two passes. The gradients of these waves add up in fp32.
  Index waves = 1;
  std::vector<Placement> placements{};  ///< One for each tile. If it is empty, all tiles lie on the host.
  std::optional<TableOptions> table{};
  int threads = 0;               ///< The optimizer's threads. 0 means all that are available.
  bool overlap_updates = true;   ///< If this is false, a step returns only when its updates are done.
  bool trace = false;            ///< Whether to record the spans that `take_timeline` returns.
  std::uint64_t seed = 0;        ///< The seed of the initial weights, and of stochastic rounding.
  bool initialize = true;        ///< Turn this off if all weights will be loaded. They then start as zeros.
  std::filesystem::path disk{};  ///< An existing folder, for the tiles on disk.
  /// A step calls this on the caller's thread, with roughly the fraction of it that the device has done.
  std::function<void(double)> progress{};
  /// Caches all weights on the device for the length of a step. Weights then cross the link once a step and
  /// gradients once, however many waves there are. The device needs room for all weights, and for an fp32
  /// sum of each weight that is trained.
  bool holds = false;
  /// For each tile, device memory in which its gradient may be retained if the tile is resident. Empty views
  /// are allowed. The caller may still use that memory on the compute stream from the start of the tile's
  /// forward callback to the end of its backward callback, because no gradient lies there during that time.
  std::vector<DeviceView<std::byte>> gradient_memory{};
  /// The slots of the ring for the tiles' later segments, or 0 for the default. See `segment_ring_depth`.
  int segment_slots = 0;
  /// Device memory for all that matters only during a step: the rings, the sums and the gradients. It must be
  /// zeroed, unless nothing is trained. If it is empty, the passes allocate their own.
  DeviceView<std::byte> working_memory{};
  /// Whether others use that memory too, between `synchronize` and the next pass. Nothing may then be
  /// trained.
  bool shares_working_memory = false;

  /// By default, the ring of segments is twice as deep as that of the tiles, unless that has a single slot.
  [[nodiscard]] int segment_ring_depth() const {
    if (segment_slots > 0) return segment_slots;
    return ring_depth > 1 ? 2 * ring_depth : 1;
  }

  /// Whether every wave takes its gradients off the device's sums. They then add up where they are retained.
  [[nodiscard]] bool drains_each_wave() const { return waves > 1 && !holds; }

  /// Whether all gradients must wait for their updates: for the global norm, or for the last wave.
  [[nodiscard]] bool retains_gradients() const { return clip > 0 || drains_each_wave(); }

  /// The type that gradients have once they have left the device's fp32 sums.
  [[nodiscard]] DType gradient_type(DType weights) const {
    return drains_each_wave() ? DType::fp32 : weights;
  }
};

namespace detail {

inline void check_table(const std::vector<Layout>& layouts, const TableOptions& options) {
  const std::vector<Param>& params = layouts[0].params();
  const bool has_trained_rows = params.size() == 2 && params[1].rows_of;
  require((params.size() == 1 || has_trained_rows) && params[0].shape.size() == 2,
          "a table's tile must hold one matrix");
  require(!params[0].group.encoding, "a table is looked up row by row, so it cannot be held in ",
          params[0].group.encoding.name());
  const Index rows = params[0].shape[0];
  require(options.most_rows >= 1 && options.most_rows <= rows, "a table of ", rows, " rows cannot have ",
          options.most_rows, " in use");
  if (options.tied_to) {
    require(*options.tied_to >= 1 && *options.tied_to < count(layouts), "the table cannot be tied to tile ",
            *options.tied_to);
  }
}

/// Throws InvalidArgument if the options contradict each other or do not suit the tiles.
inline void check_streaming(const std::vector<Layout>& layouts, const StreamingOptions& options) {
  require(!layouts.empty(), "there are no tiles to stream");
  require(options.clip >= 0, "the clipping limit must be 0 (none) or more, not ", options.clip);
  require(options.ring_depth >= 1 && options.ring_depth <= 64, "the ring depth must be from 1 to 64, not ",
          options.ring_depth);
  require(options.segment_slots >= 0 && options.segment_slots <= StreamingOptions::most_segment_slots,
          "the ring of segments must have from 1 to ", StreamingOptions::most_segment_slots,
          " slots, or 0 for the default, not ", options.segment_slots);
  require(options.waves >= 1, "a step needs at least one wave, not ", options.waves);
  require(options.placements.empty() || options.placements.size() == layouts.size(), "there are ",
          layouts.size(), " tiles, but ", options.placements.size(), " placements");
  require(options.gradient_memory.empty() || !options.drains_each_wave(),
          "gradients that add up over waves cannot lie in the caller's memory");
  if (options.table) check_table(layouts, *options.table);
}

}  // namespace detail
}  // namespace megatrain
