// Finds a model's tensors by name, among the groups of all its tiles.
#pragma once

#include <cstddef>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "megatrain/memory/layout.hpp"
#include "megatrain/memory/tile_storage.hpp"

namespace megatrain::detail {

/// The table of contents of a `ParameterStore`. It numbers the groups through all tiles, and checks that the
/// storage that it is given fits the layouts.
class TensorIndex {
 public:
  /// A tensor optimizer's state, by group and by parameter of the group's `Layout::part`.
  using States = std::vector<std::vector<DeviceView<float>>>;

  struct Entry {
    std::size_t tensor;  // Its place in `tensors()`, or in `teacher_tensors()` if it `is_teachers`.
    bool is_teachers;
    std::size_t group;     // Among the groups of all tiles.
    Index offset;          // In elements, from the start of the group.
    Index encoded_offset;  // In bytes, if the group is encoded.
    Index size;
    DeviceView<float> state;
  };

  /// If the groups are sharded, `storages` are smaller than the layouts say.
  TensorIndex(std::vector<Layout> layouts, const std::vector<TileStorage>& storages, const States& states,
              bool is_sharded)
      : layouts_(std::move(layouts)) {
    for (const Layout& layout : layouts_)
      first_groups_.push_back(first_groups_.back() + layout.groups().size());
    require(first_groups_.back() == storages.size(),
            "a parameter store needs one tile for each layout, or for each of its groups");
    const std::size_t present = tensors_in(layouts_).size();
    tensors_.reserve(present);
    entries_.reserve(present);
    for (Index tile = 0; tile < tiles(); ++tile) {
      if (!is_sharded) check_sizes(tile, storages);
      add_tensors(tile, storages, states);
    }
  }

  [[nodiscard]] Index tiles() const { return count(layouts_); }
  [[nodiscard]] const Layout& layout(Index tile) const { return layouts_.at(static_cast<std::size_t>(tile)); }
  [[nodiscard]] const std::vector<Param>& tensors() const { return tensors_; }
  [[nodiscard]] const std::vector<Param>& teacher_tensors() const { return teacher_tensors_; }

  /// The number of a tile's group among the groups of all tiles.
  [[nodiscard]] std::size_t group_number(Index tile, std::size_t group) const {
    require(group < layout(tile).groups().size(), "tile ", tile, " has no group ", group);
    return first_groups_[static_cast<std::size_t>(tile)] + group;
  }

  [[nodiscard]] const Entry& find(std::string_view name) const {
    const auto entry = entries_.find(name);
    require(entry != entries_.end(), "the model has no tensor '", name, "'");
    return entry->second;
  }

  [[nodiscard]] const Param& tensor(std::string_view name) const {
    const Entry& entry = find(name);
    return (entry.is_teachers ? teacher_tensors_ : tensors_)[entry.tensor];
  }

 private:
  void check_sizes(Index tile, const std::vector<TileStorage>& storages) const {
    const std::vector<Layout::Group>& groups = layout(tile).groups();
    for (std::size_t group = 0; group < groups.size(); ++group) {
      const TileStorage& storage = storages[group_number(tile, group)];
      const Index expected = groups[group].stored_size(storage.type);
      require(storage.size() == expected, "tile ", tile, " has ", storage.size(),
              " elements, but its layout has ", expected);
    }
  }

  void add_tensors(Index tile, const std::vector<TileStorage>& storages, const States& states) {
    const Layout& whole = layout(tile);
    std::vector<std::size_t> params_seen(whole.groups().size());  // In each group, absent ones included.
    for (std::size_t i = 0; i < whole.params().size(); ++i) {
      const Param& param = whole.params()[i];
      const std::size_t group_in_tile = whole.group_of(i);
      const std::size_t group = group_number(tile, group_in_tile);
      const std::size_t place_in_group = params_seen[group_in_tile]++;
      if (param.size() == 0) continue;
      const bool has_state = !states.empty() && !states.at(group).empty();
      std::vector<Param>& list = param.is_teachers ? teacher_tensors_ : tensors_;
      const Entry entry{.tensor = list.size(),
                        .is_teachers = param.is_teachers,
                        .group = group,
                        .offset = whole.offset(i) - whole.groups()[group_in_tile].offset,
                        .encoded_offset = whole.encoded_offset(i),
                        .size = param.size(),
                        .state = has_state ? states[group].at(place_in_group) : DeviceView<float>{}};
      const bool is_new = entries_.emplace(param.name, entry).second;
      require(is_new, "two parameters are named '", param.name, "'");
      // An optimizer that trains nothing freezes groups that their layouts do not.
      list.emplace_back(param).group.frozen = storages[group].frozen || param.group.encoding;
    }
  }

  std::vector<Layout> layouts_;
  std::vector<std::size_t> first_groups_{0};  // Each tile's first group, and last the number of groups.
  std::vector<Param> tensors_;
  std::vector<Param> teacher_tensors_;
  std::unordered_map<std::string_view, Entry> entries_;  // The layouts own the names.
};

}  // namespace megatrain::detail
