// A model's parameter groups, as the engine sees them.
//
// A tile is one layer's parameters. Those of a tile that are stored and trained alike form a group, which is
// contiguous, and is placed, moved and updated as one. The groups that are on the device together form a
// segment. A dense layer with LoRA has one segment of two groups: its frozen weights and its adapters. A
// layer with experts has further segments, each with some of the experts.
//
// A frozen group may be encoded, which means that it is stored in a format such as fp8 or 4 bits. Storage,
// shards and transfers treat its bytes as so many elements of the compute type. Only `WeightExpander` looks
// inside them.
//
// This file has what no plan changes. routes.hpp has what follows from a plan.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "megatrain/core/ranks.hpp"
#include "megatrain/memory/expansion.hpp"
#include "megatrain/memory/layout.hpp"
#include "megatrain/optim/state_format.hpp"
#include "megatrain/optim/tensor_runs.hpp"
#include "megatrain/optim/update.hpp"

namespace megatrain::detail {

/// One group of parameters. Sizes count elements, unless their names say bytes.
struct Group {
  /// The state that a tensor optimizer keeps for one tensor starts at a multiple of so many floats.
  static constexpr Index state_alignment = 64;

  Index number = 0;  ///< The group's place among all groups of the model.
  Index tile = 0;
  std::size_t index_in_tile = 0;  ///< The group's place in its tile's `Layout::groups`.
  /// The place that a trained group would have if no group were encoded. Random numbers depend on this one,
  /// so that encodings change none of them.
  std::size_t unencoded_index = 0;
  int segments = 1;  ///< How many segments its tile has.
  /// The planner reads these two for thousands of groups and plans, so they are not left in `layout`.
  Index layout_size = 0;
  Index layout_stored_bytes = 0;
  ParamGroup kind{};
  StateFormat format{};  ///< What is stored for each parameter besides its weight.
  Layout layout{};       ///< The layout of this group alone.
  /// Whether the group is the token table. The table's tile may also have a group of trained rows.
  bool is_table = false;
  Shares shards{};  ///< Each rank stores and updates one shard of the group.
  /// Where the group's gradient starts in the sum that all tiles take turns in. That sum holds the trained
  /// groups of a tile's segment 0, and behind them the trained groups of one later segment.
  Index sum_offset = 0;

  std::optional<Expansion> expansion{};  ///< The kernel launches that expand the group, if it is encoded.
  /// Whether the group is what little stays plain of a frozen segment that is encoded: its norms and biases.
  bool is_plain_remainder = false;

  /// What an element-wise optimizer updates. On the device, each span takes one launch.
  std::vector<UpdateSpan> update_spans{};

  // The remaining members are empty or zero unless a tensor optimizer updates the group.
  std::vector<TensorRun> tensor_runs{};       ///< The optimizer is called once for each of these.
  std::vector<Index> tensor_state_sizes{};    ///< The floats of state that it keeps for each tensor.
  std::vector<Index> tensor_state_offsets{};  ///< Where each of those starts in the group's state.
  Index tensor_state_total = 0;               ///< The floats of the group's state.
  Index update_scratch_bytes = 0;             ///< The most scratch memory that one call needs.
  double update_flops = 0;                    ///< The FLOPs of the matrix multiplications in all those calls.

  [[nodiscard]] bool trained() const { return format.training; }
  [[nodiscard]] bool encoded() const { return expansion.has_value(); }
  [[nodiscard]] int segment() const { return kind.segment; }
  /// The elements that layers see, with the gaps between tensors.
  [[nodiscard]] Index size() const { return layout_size; }
  /// The bytes of the whole group's weights, as they are stored and as they cross the link.
  [[nodiscard]] Index stored_bytes() const { return layout_stored_bytes; }
  /// The bytes that expanding the group writes. A plain group has none.
  [[nodiscard]] Index expanded_bytes() const { return encoded() ? size() * size_of(format.type) : 0; }
  [[nodiscard]] Index expansion_launches() const { return expansion ? expansion->launches() : 0; }
  /// The room that every rank has for its shard of the stored elements. The first shard is the largest.
  [[nodiscard]] Index shard_size() const { return shards.size(0); }
  [[nodiscard]] Index shard_bytes() const { return shard_size() * size_of(format.type); }
  /// The bytes of one shard's weights and optimizer state together.
  [[nodiscard]] Index state_bytes() const { return shard_size() * format.bytes_per_parameter(); }
};

/// The tiles that have a backward pass.
struct BackwardTiles {
  Index lowest = 0;  ///< No gradient is needed below the lowest trained tile.
  /// A token table needs no gradient from a tower. So the pass leaves out the tower's tiles below this one,
  /// even if the table is trained.
  Index lowest_above_table = 1;

  [[nodiscard]] bool contains(Index tile) const {
    return tile >= lowest && (tile == 0 || tile >= lowest_above_table);
  }
  [[nodiscard]] Index count(Index tiles) const {
    return (lowest == 0 ? 1 : 0) + tiles - std::max(lowest, lowest_above_table);
  }
};

/// All groups of a model, in the order of their tiles, and within a tile in the order of their segments.
class Groups {
 public:
  /// `optimizer_formats` has one entry for each optimizer that a `ParamGroup::rule` may name. If `has_table`,
  /// the first parameter of tile 0 is a token table.
  Groups(const std::vector<Layout>& layouts, std::vector<StateFormat> optimizer_formats, int ranks = 1,
         bool has_table = true)
      : optimizer_formats_(std::move(optimizer_formats)) {
    require(!optimizer_formats_.empty(), "a trainer needs at least one optimizer");
    for (const Layout& layout : layouts) add_tile(layout, ranks, has_table && tiles() == 0);
    const auto first_trained = std::ranges::find_if(all_, &Group::trained);
    backward_tiles_.lowest = first_trained == all_.end() ? tiles() : first_trained->tile;
    Index& above_table = backward_tiles_.lowest_above_table;
    while (above_table < tiles() &&
           std::ranges::any_of(view_of(layouts)[above_table].params(), &Param::is_in_tower) &&
           std::ranges::none_of(of(above_table), &Group::trained)) {
      ++above_table;
    }
    has_tensor_optimizer_ =
        std::ranges::any_of(all_, [](const Group& group) { return group.format.per_tensor(); });
  }

  [[nodiscard]] const std::vector<Group>& all() const { return all_; }

  [[nodiscard]] std::span<const Group> of(Index tile) const {
    const std::size_t begin = view_of(tile_starts_)[tile];
    const std::size_t end = view_of(tile_starts_)[tile + 1];
    return std::span(all_).subspan(begin, end - begin);
  }

  [[nodiscard]] std::span<const Group> of(Index tile, int segment) const {
    const auto found = std::ranges::equal_range(of(tile), segment, {}, &Group::segment);
    return {found.begin(), found.end()};
  }

  [[nodiscard]] Index tiles() const { return count(tile_starts_) - 1; }
  [[nodiscard]] int segments(Index tile) const { return of(tile).front().segments; }
  /// The number of segments in the tile that has the most.
  [[nodiscard]] int most_segments() const {
    return std::ranges::max_element(all_, {}, &Group::segments)->segments;
  }
  /// The token table. For a model without one, this is the first group.
  [[nodiscard]] const Group& table() const { return all_[table_number_]; }
  [[nodiscard]] const std::vector<StateFormat>& optimizer_formats() const { return optimizer_formats_; }
  [[nodiscard]] int ranks() const { return table().shards.ranks(); }
  /// The type in which layers compute.
  [[nodiscard]] DType type() const { return optimizer_formats_.front().type; }

  /// The tile with which the backward pass ends. If nothing is trained, the result is `tiles()`.
  [[nodiscard]] Index lowest_trained_tile() const { return backward_tiles_.lowest; }
  [[nodiscard]] const BackwardTiles& backward_tiles() const { return backward_tiles_; }
  [[nodiscard]] bool training() const { return lowest_trained_tile() < tiles(); }

  /// Whether a tensor optimizer updates any group.
  [[nodiscard]] bool has_tensor_optimizer() const { return has_tensor_optimizer_; }

  /// Whether a tensor optimizer may update the token table. It would need the whole table on the device,
  /// whereas a table on the host sends only some rows.
  [[nodiscard]] bool table_must_be_resident() const {
    return optimizer_formats_.front().per_tensor() || table().format.per_tensor();
  }

 private:
  void add_tile(const Layout& layout, int ranks, bool has_table) {
    Index first_segment_end = 0;  // In the gradient sum, every later segment starts here.
    Index sum_offset = 0;
    std::size_t unencoded_index = 0;
    for (std::size_t index = 0; index < layout.groups().size(); ++index) {
      const Layout::Group& declared = layout.groups()[index];
      if (index == layout.first_group(declared.kind.segment)) sum_offset = first_segment_end;

      Group group{.number = count(all_),
                  .tile = tiles(),
                  .index_in_tile = index,
                  .unencoded_index = unencoded_index,
                  .segments = layout.segments(),
                  .kind = declared.kind,
                  .format = format_of(declared),
                  .layout = layout.part(index),
                  .is_table = has_table && index == layout.group_of(0),
                  .sum_offset = sum_offset};
      group.layout_size = group.layout.size();
      group.layout_stored_bytes = group.layout.stored_bytes(group.format.type);
      group.shards = shard(group, layout, ranks);
      if (group.trained()) prepare_updates(group);
      if (group.kind.encoding) group.expansion.emplace(group.layout, 0);
      group.is_plain_remainder = is_plain_remainder(layout, declared);

      if (group.is_table) table_number_ = all_.size();
      if (!exists_for_encoding_alone(layout, index)) ++unencoded_index;
      if (group.trained()) sum_offset += group.size();
      if (group.segment() == 0) first_segment_end = sum_offset;
      all_.push_back(std::move(group));
    }
    tile_starts_.push_back(all_.size());
  }

  [[nodiscard]] StateFormat format_of(const Layout::Group& declared) const {
    const int optimizer = declared.kind.rule;
    require(optimizer >= 0 && optimizer < count(optimizer_formats_), "a parameter asks for optimizer number ",
            optimizer, ", but there are ", optimizer_formats_.size(), ", counted from 0");
    const StateFormat& format = view_of(optimizer_formats_)[optimizer];
    const bool trained = format.training && !declared.kind.frozen && declared.size > 0;
    return trained ? format : StateFormat::frozen(type());
  }

  /// Whether a group differs in nothing but its encoding from one that comes before it.
  static bool exists_for_encoding_alone(const Layout& layout, std::size_t index) {
    ParamGroup kind = layout.groups()[index].kind;
    for (std::size_t earlier = layout.first_group(kind.segment); earlier < index; ++earlier) {
      kind.encoding = layout.groups()[earlier].kind.encoding;
      if (kind == layout.groups()[earlier].kind) return true;
    }
    return false;
  }

  /// A plain group counts as a remainder if it has at most an eighth of the bytes that its segment has
  /// encoded.
  [[nodiscard]] bool is_plain_remainder(const Layout& layout, const Layout::Group& group) const {
    if (!group.kind.frozen || group.kind.encoding) return false;
    const int segment = group.kind.segment;
    Index encoded_bytes = 0;
    for (std::size_t i = layout.first_group(segment); i < layout.first_group(segment + 1); ++i)
      encoded_bytes += layout.groups()[i].encoded_bytes;
    return 8 * group.stored_bytes(type()) <= encoded_bytes;
  }

  /// A table is cut between its rows. Other shards keep the alignment with which kernels are fastest.
  static Shares shard(const Group& group, const Layout& tile, int ranks) {
    constexpr Index kernel_alignment = 16;
    const Index stored_size = group.stored_bytes() / size_of(group.format.type);
    if (!group.is_table || ranks == 1) return Shares::even(stored_size, ranks, kernel_alignment);
    const Param& table = tile.params()[0];
    return Shares::even(table.size(), ranks, table.shape[1]);
  }

  static void prepare_updates(Group& group) {
    const StateFormat& format = group.format;
    if (!format.per_tensor()) {
      group.update_spans = joined_spans(spans_of(group.layout));
      return;
    }
    for (const Param& param : group.layout.params()) {
      const Index state_size = format.state_size(param);
      group.tensor_state_sizes.push_back(state_size);
      group.tensor_state_offsets.push_back(group.tensor_state_total);
      group.tensor_state_total += round_up(state_size, Group::state_alignment);
      if (format.flops != nullptr) group.update_flops += format.flops(param);
    }
    group.tensor_runs = TensorRunFinder(group.layout, group.tensor_state_offsets).find(format.updates_runs);
    for (const TensorRun& run : group.tensor_runs) {
      const Index each = format.scratch_bytes(view_of(group.layout.params())[run.first_number]);
      group.update_scratch_bytes = std::max(group.update_scratch_bytes, run.tensors * each);
    }
  }

  std::vector<StateFormat> optimizer_formats_;
  std::vector<Group> all_;
  std::vector<std::size_t> tile_starts_{0};  // The number of each tile's first group, and last their count.
  std::size_t table_number_ = 0;
  BackwardTiles backward_tiles_;
  bool has_tensor_optimizer_ = false;
};

/// One value for each group of a model, which is looked up by the group itself.
template <class T>
class PerGroup {
 public:
  explicit PerGroup(const Groups& groups) : values_(groups.all().size()) {}
  /// `values` are in the order of `Groups::all`.
  explicit PerGroup(std::vector<T> values) : values_(std::move(values)) {}

  /// Calls `make()` once for each group. This is for values that have no default, such as a backend's events.
  template <class Make>
  PerGroup(const Groups& groups, Make make) {
    values_.reserve(groups.all().size());
    while (values_.size() < groups.all().size()) values_.push_back(make());
  }

  T& operator[](const Group& group) { return values_[static_cast<std::size_t>(group.number)]; }
  const T& operator[](const Group& group) const { return values_[static_cast<std::size_t>(group.number)]; }

  auto begin() { return values_.begin(); }
  auto end() { return values_.end(); }

 private:
  std::vector<T> values_;
};

}  // namespace megatrain::detail
