// Carries the optimizer's counts of updates between a parameter store and a checkpoint.
//
// A store has one count for each group, which the optimizer needs for its bias correction. How tensors fall
// into groups may change from one run to the next: it follows from the size of a mixture's segments, and from
// the encodings of frozen weights. So a checkpoint gives the count of each tensor.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <tuple>
#include <vector>

#include "megatrain/io/checkpoints/checkpoint_manifest.hpp"
#include "megatrain/memory/parameter_store.hpp"

namespace megatrain::detail {

/// Calls `use(tensor, tile, group)` for each tensor that an optimizer updates.
template <class Use>
void for_each_trained_tensor(const ParameterStore& store, Use use) {
  for (Index tile = 0; tile < store.tiles(); ++tile) {
    const Layout& layout = store.layout(tile);
    for (std::size_t i = 0; i < layout.params().size(); ++i) {
      const Param& tensor = layout.params()[i];
      const std::size_t group = layout.group_of(i);
      if (tensor.size() > 0 && !store.storage(tile, group).frozen) use(tensor, tile, group);
    }
  }
}

/// The counts of a store, in the form that a manifest has.
inline UpdateCounts update_counts_of(const ParameterStore& store) {
  std::map<Index, Index> tensors_by_count;
  for_each_trained_tensor(store, [&](const Param& /*tensor*/, Index tile, std::size_t group) {
    ++tensors_by_count[store.updates(tile, group)];
  });
  if (tensors_by_count.empty()) return {};

  const auto tensors = [](const auto& entry) { return entry.second; };
  UpdateCounts counts{.usual = std::ranges::max_element(tensors_by_count, {}, tensors)->first};
  for_each_trained_tensor(store, [&](const Param& tensor, Index tile, std::size_t group) {
    const Index updates = store.updates(tile, group);
    if (updates != counts.usual) counts.exceptions[tensor.name] = updates;
  });
  return counts;
}

/// Gives each group of the store the count of its tensors, and 0 if it has none that is trained.
///
/// Tensors that were in different groups when they were saved may share one now, although a skipped update
/// has left them different counts. The group then goes on from the highest, and a warning says so.
inline void restore_update_counts(ParameterStore& store, const UpdateCounts& counts) {
  for (Index tile = 0; tile < store.tiles(); ++tile) {
    for (std::size_t group = 0; group < store.layout(tile).groups().size(); ++group)
      store.set_updates(tile, 0, group);
  }
  for_each_trained_tensor(store, [&](const Param& tensor, Index tile, std::size_t group) {
    store.set_updates(tile, std::max(store.updates(tile, group), counts.of(tensor.name)), group);
  });

  Index raised = 0;
  for_each_trained_tensor(store, [&](const Param& tensor, Index tile, std::size_t group) {
    if (counts.of(tensor.name) != store.updates(tile, group)) ++raised;
  });
  if (raised > 0) {
    warn(concat(raised, " tensors have skipped updates that others in their new segments have had, so the ",
                "optimizer's bias correction now counts those updates for them too"));
  }
}

/// The number of the expert that a tensor belongs to: 3 for "model.layers.0.mlp.experts.3.up_proj.weight".
inline std::optional<int> expert_number(std::string_view name) {
  std::optional<int> last;
  while (!name.empty()) {
    const std::string_view component = name.substr(0, name.find('.'));
    const char* const begin = std::to_address(component.begin());
    const char* const end = std::to_address(component.end());
    int number = 0;
    const auto parsed = std::from_chars(begin, end, number);
    if (parsed.ec == std::errc{} && parsed.ptr == end && number >= 0) last = number;
    name.remove_prefix(std::min(component.size() + 1, name.size()));
  }
  return last;
}

/// Finds each tensor's count in the list of a checkpoint of version 1 or 2.
///
/// That list has a count for each group of each tile, and does not say which tensors the groups had. A group
/// was then made by the four fields of `Kind`, and a tile's groups were sorted by them. Only the segments can
/// have changed since. Each held the same number of a layer's experts, which was a power of two.
class PositionalCounts {
 public:
  /// Both arguments must outlive the object.
  PositionalCounts(const ParameterStore& store, const std::vector<Index>& list)
      : store_(&store), list_(&list) {}

  /// Returns nothing if the list cannot be that of the store's model.
  [[nodiscard]] std::optional<UpdateCounts> by_tensor() const {
    // 1. Most runs resume with the segments that they had.
    if (const auto counts = with_segments_of(as_in_the_store)) return counts;

    // 2. Larger segments make fewer groups, so the length of the list tells which size the run had.
    const auto segmented = [](const Param& tensor) { return tensor.group.segment > 0; };
    const Index most_experts = std::ranges::count_if(store_->tensors(), segmented);
    for (Index experts = 1; experts < 2 * most_experts; experts *= 2) {
      if (const auto counts = with_segments_of(experts)) return counts;
    }

    // 3. The groups do not matter if no update was skipped. Frozen groups have a count of 0.
    std::set<Index> distinct(list_->begin(), list_->end());
    distinct.erase(0);
    if (distinct.size() > 1) return std::nullopt;
    return UpdateCounts{.usual = distinct.empty() ? 0 : *distinct.begin()};
  }

 private:
  static constexpr Index as_in_the_store = 0;

  using Kind = std::tuple<Index /*segment*/, bool /*frozen*/, bool /*small*/, int /*rule*/>;

  static Kind kind_of(const Param& tensor, Index experts_per_segment) {
    Index segment = tensor.group.segment;
    if (segment > 0 && experts_per_segment != as_in_the_store) {
      if (const auto expert = expert_number(tensor.name)) segment = 1 + *expert / experts_per_segment;
    }
    return {segment, tensor.group.frozen, tensor.group.small, tensor.group.rule};
  }

  /// Returns nothing unless segments of this size give as many groups as the list has counts.
  [[nodiscard]] std::optional<UpdateCounts> with_segments_of(Index experts_per_segment) const {
    UpdateCounts counts;
    std::size_t position = 0;
    for (Index tile = 0; tile < store_->tiles(); ++tile) {
      std::map<Kind, std::vector<const Param*>> groups;
      for (const Param& tensor : store_->layout(tile).params()) {
        if (tensor.size() > 0) groups[kind_of(tensor, experts_per_segment)].push_back(&tensor);
      }
      // Segment 0 always had a group, if only an empty one.
      if (groups.empty() || std::get<0>(groups.begin()->first) > 0) groups.try_emplace(Kind{});

      for (const auto& group : groups) {
        if (position == list_->size()) return std::nullopt;
        const Index updates = (*list_)[position++];
        if (updates == counts.usual) continue;
        for (const Param* tensor : group.second) counts.exceptions[tensor->name] = updates;
      }
    }
    if (position != list_->size()) return std::nullopt;
    return counts;
  }

  const ParameterStore* store_;
  const std::vector<Index>* list_;
};

}  // namespace megatrain::detail
