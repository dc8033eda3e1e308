// A model's parameter groups, and the route that each takes through a step. The buffers, the passes, the
// updates and the planner all read this one description, so none of them knows of freezing or adapters.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "megatrain/core/ranks.hpp"
#include "megatrain/engine/streaming/streaming_options.hpp"
#include "megatrain/optim/optimizer.hpp"

namespace megatrain::detail {

/// Whether item `i`, from 0, is among `picked` items that are spread evenly over `all`.
inline bool is_picked(Index i, Index picked, Index all) {
  return ceil_div((i + 1) * picked, all) > ceil_div(i * picked, all);
}

/// What no plan changes about a group.
struct Group {
  static constexpr Index state_alignment = 64;

  Index number;  ///< Among all of the model's.
  Index tile;
  std::size_t index_in_tile;  ///< Its number within the tile.
  ParamGroup kind;
  StateFormat format;
  Layout layout;  ///< Of this group alone.
  /// Where it lies in the gradient sum, which holds the trained groups of segment 0, and of one other.
  Index sum_offset;
  int segments;           ///< Of its tile.
  Shares shards;          ///< Each rank keeps and updates one.
  bool is_table = false;  ///< It holds the token table, whose tile may also have a group of trained rows.
  std::vector<Index> tensor_states{};  ///< The floats that a tensor optimizer keeps for each parameter,
  Index all_tensor_states = 0;         ///< and for all, each of them aligned.
  Index update_scratch = 0;            ///< The bytes that it needs to update any of them,
  double update_flops = 0;             ///< and its products' for all.

  [[nodiscard]] Index size() const { return layout.size(); }
  [[nodiscard]] bool trained() const { return format.training; }
  /// The room that every rank has for its share.
  [[nodiscard]] Index shard_size() const { return shards.size(0); }
  [[nodiscard]] Index state_bytes() const { return shard_size() * format.bytes_per_parameter(); }
};

class Groups {
 public:
  /// `rules` has the format of each optimizer.
  Groups(const std::vector<Layout>& layouts, std::vector<StateFormat> rules, int ranks = 1,
         bool has_table = true)
      : rules_(std::move(rules)) {
    require(!rules_.empty(), "a trainer needs at least one optimizer");
    for (const Layout& layout : layouts) {
      Index summed = 0, lasting = 0;
      for (std::size_t part = 0; part < layout.groups().size(); ++part) {
        const auto& [kind, offset, size, encoded_bytes] = layout.groups()[part];
        require(kind.rule >= 0 && kind.rule < count(rules_), "a parameter asks for optimizer number ",
                kind.rule, ", but there are ", rules_.size(), ", counted from 0");
        const StateFormat& rule = rules_[static_cast<std::size_t>(kind.rule)];
        const bool trained = rule.training && !kind.frozen && size > 0;
        if (part == layout.first_group(kind.segment)) summed = lasting;
        const bool is_table = has_table && tiles() == 0 && part == layout.group_of(0);
        if (is_table) table_ = all_.size();
        all_.push_back({count(all_), tiles(), part, kind, trained ? rule : StateFormat::frozen(type()),
                        layout.part(part), summed, layout.segments(), divide(layout, size, ranks, is_table),
                        is_table});
        if (trained) summed += size;
        if (kind.segment == 0) lasting = summed;
        if (all_.back().format.per_tensor()) size_tensor_states(all_.back());
      }
      firsts_.push_back(all_.size());
    }
  }

  [[nodiscard]] const std::vector<Group>& all() const { return all_; }
  [[nodiscard]] std::span<const Group> of(Index tile) const {
    const auto at = static_cast<std::size_t>(tile);
    return std::span(all_).subspan(firsts_[at], firsts_[at + 1] - firsts_[at]);
  }
  [[nodiscard]] std::span<const Group> of(Index tile, int segment) const {
    const auto found = std::ranges::equal_range(of(tile), segment, {},
                                                [](const Group& group) { return group.kind.segment; });
    return {found.begin(), found.end()};
  }
  [[nodiscard]] int segments(Index tile) const { return of(tile).front().segments; }
  /// The token table, if the model has one.
  [[nodiscard]] const Group& table() const { return all_[table_]; }
  [[nodiscard]] Index tiles() const { return count(firsts_) - 1; }
  [[nodiscard]] const std::vector<StateFormat>& optimizer_formats() const { return rules_; }
  [[nodiscard]] int ranks() const { return table().shards.ranks(); }
  [[nodiscard]] DType type() const { return rules_.front().type; }

  /// The backward pass ends with this tile. It is `tiles()` if nothing is trained.
  [[nodiscard]] Index lowest_trained_tile() const {
    const auto found = std::ranges::find_if(all_, &Group::trained);
    return found == all_.end() ? tiles() : found->tile;
  }
  [[nodiscard]] bool training() const { return lowest_trained_tile() < tiles(); }

  /// Whether any group is updated by a tensor optimizer.
  [[nodiscard]] bool has_tensor_optimizer() const {
    return std::ranges::any_of(all_, [](const Group& group) { return group.format.per_tensor(); });
  }
  /// Whether a tensor optimizer may update the token table, which must then stay on the device.
  [[nodiscard]] bool table_must_be_resident() const {
    return rules_.front().per_tensor() || table().format.per_tensor();
  }

 private:
  /// A table is divided between its rows. Other shares keep the alignment that kernels are fastest with.
  static Shares divide(const Layout& layout, Index size, int ranks, bool is_table) {
    if (!is_table || ranks == 1) return Shares::even(size, ranks, 16);
    return Shares::even(layout.params()[0].size(), ranks, layout.params()[0].shape[1]);
  }

  static void size_tensor_states(Group& group) {
    for (const Param& param : group.layout.params()) {
      group.tensor_states.push_back(group.format.state_size(param));
      group.all_tensor_states += round_up(group.tensor_states.back(), Group::state_alignment);
      group.update_scratch = std::max(group.update_scratch, group.format.scratch_bytes(param));
      if (group.format.flops != nullptr) group.update_flops += group.format.flops(param);
    }
  }

  std::vector<StateFormat> rules_;
  std::vector<Group> all_;
  std::vector<std::size_t> firsts_{0};  // Of each tile, and then the number of groups.
  std::size_t table_ = 0;
};

/// The way of a gradient from the fp32 sum to its update.
enum class GradientPath : std::uint8_t {
  none,       ///< The group is frozen.
  from_sum,   ///< It never leaves: a tensor optimizer reads it there.
  transient,  ///< Through slots that all groups share, to an update that starts at once.
  retained,   ///< To memory of its own, in the group's tier, until the step's norm or its last wave is known.
};

struct Route {
  Tier tier;
  UpdateSite update;
  bool binds_copy;  ///< Layers work on a copy, since its weights lie off the device, or with several ranks.
  bool by_rows;     ///< It is a table on the host, of which only the selected rows cross the link,
  bool compact_gradient;  ///< and whose gradient has those rows alone.
  GradientPath gradient;

  Route(const Group& group, const StreamingOptions& options) {
    const Placement where =
        options.placements.empty() ? Placement{} : options.placements[static_cast<std::size_t>(group.tile)];
    const int segment = group.kind.segment;
    const bool stays =
        where.resident_segments > 0 &&
        (segment == 0 || is_picked(segment - 1, where.resident_segments - 1, group.segments - 1));
    tier = group.kind.small ? where.small_tier : stays ? Tier::device : where.tier;
    binds_copy = streamed() || group.shards.ranks() > 1;
    by_rows = group.is_table && options.table && tier == Tier::host;
    compact_gradient = by_rows && !options.table->tied_to;
    update = by_rows ? UpdateSite::host : where.update;
    const bool waits = options.clip > 0 || options.drains_each_wave() || by_rows;
    gradient = !group.trained()            ? GradientPath::none
               : waits                     ? GradientPath::retained
               : group.format.per_tensor() ? GradientPath::from_sum
                                           : GradientPath::transient;
  }

  [[nodiscard]] bool streamed() const { return tier != Tier::device; }
};

}  // namespace megatrain::detail
