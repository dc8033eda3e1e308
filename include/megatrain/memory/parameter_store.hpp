// The model's home: every layer's master weights and optimizer state, in whichever tier it lies.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "megatrain/core/backend.hpp"
#include "megatrain/memory/layout.hpp"
#include "megatrain/memory/shared_arrays.hpp"
#include "megatrain/memory/tensor_source.hpp"

namespace megatrain {

/// Reads and writes tensors by name, in fp32, wherever they lie. It does not own the tiles, and nothing else
/// may use them during a call: a trainer finishes its pending updates before it hands out its store.
///
/// Among several ranks it has one rank's share. All ranks make the same writes, and each keeps what is its
/// own. Reading more than that takes `on_first_rank`.
class ParameterStore {
 public:
  /// `groups` has the arrays of each group of each layout, in order. `states` are a tensor optimizer's, by
  /// group and by parameter of the group's `Layout::part`.
  template <Backend B>
  ParameterStore(B& backend, std::vector<Layout> layouts, std::vector<TileStorage> groups,
                 const std::vector<std::vector<DeviceView<float>>>& states = {}, Sharding sharding = {})
      : layouts_(std::move(layouts)),
        updates_(groups.size()),
        arrays_(backend, std::move(groups), std::move(sharding)) {
    for (const Layout& layout : layouts_)
      first_groups_.push_back(first_groups_.back() + layout.groups().size());
    detail::require(first_groups_.back() == updates_.size(),
                    "a parameter store needs one tile for each layout, or for each of its groups");
    for (Index tile = 0; tile < tiles(); ++tile) index(tile, states);
  }

  [[nodiscard]] Index tiles() const { return detail::count(layouts_); }
  [[nodiscard]] const Layout& layout(Index tile) const { return layouts_.at(static_cast<std::size_t>(tile)); }
  [[nodiscard]] const TileStorage& storage(Index tile, std::size_t group = 0) const {
    return groups()[number(tile, group)];
  }
  /// The arrays that hold a tensor, which tell its tier, its types and whether it is frozen.
  [[nodiscard]] const TileStorage& storage_of(std::string_view name) const {
    return groups()[find(name).group];
  }

  /// Every tensor that is present, in the model's order. A tied weight appears once.
  [[nodiscard]] const std::vector<Param>& tensors() const { return tensors_; }

  /// How often a tile's group has been updated. Without clipping, a skipped step updates only some.
  [[nodiscard]] Index updates(Index tile, std::size_t group = 0) const {
    return updates_[number(tile, group)];
  }
  void set_updates(Index tile, Index updates, std::size_t group = 0) {
    detail::require(updates >= 0, "a tile cannot have had ", updates, " updates");
    updates_[number(tile, group)] = updates;
  }

  /// Reads master weights from element `offset` of a tensor.
  void read(std::string_view name, Index offset, HostView<float> values) const {
    arrays_.read(locate(name, weights, offset, values.size), values);
  }

  /// All of a tensor's master weights.
  [[nodiscard]] std::vector<float> read(std::string_view name) const {
    std::vector<float> values(static_cast<std::size_t>(find(name).size));
    read(name, 0, view_of(values));
    return values;
  }

  /// The master weights, for as long as the store lasts.
  [[nodiscard]] TensorSource source() const {
    return [this](const Param& tensor, Index offset, HostView<float> values) {
      read(tensor.name, offset, values);
    };
  }

  /// Sets master weights from element `offset` of a tensor, to the nearest bf16 if the tile has no fp32
  /// master. Threads may write different elements at once.
  void write(std::string_view name, Index offset, HostView<const float> values) {
    const Stretch stretch = locate(name, weights, offset, values.size);
    if (groups()[stretch.group].frozen) *fingerprint_ = unknown;
    arrays_.write(stretch, values);
  }

  /// Whether this rank keeps any of `size` elements from `offset`. One that is alone keeps all.
  [[nodiscard]] bool keeps_any(std::string_view name, Index offset, Index size) const {
    return arrays_.keeps_any(locate(name, weights, offset, size));
  }

  /// All ranks call it. Rank 0 calls `work`, in which it can read the whole model, and all throw if that
  /// does.
  void on_first_rank(const std::function<void()>& work) const { arrays_.on_first_rank(work); }
  /// Null if the store is whole.
  [[nodiscard]] Ranks* ranks() const { return arrays_.ranks(); }

  /// Sets all weights. A rank asks `from` for little more than its share.
  void fill(const TensorSource& from, int threads = 0) {
    const TensorSource needed = [&](const Param& tensor, Index offset, HostView<float> values) {
      if (keeps_any(tensor.name, offset, values.size)) from(tensor, offset, values);
    };
    detail::for_each_piece(tensors_, needed, threads,
                           [&](const Param& tensor, Index offset, HostView<float> values) {
                             write(tensor.name, offset, values);
                           });
  }

  /// Draws all weights as declared. A value depends only on the seed, the tensor's name and its index.
  void initialize(std::uint64_t seed, int threads = 0) { fill(initial_weights(seed), threads); }

  /// The `fingerprint` of the frozen tensors. They are read for it once, and again only after a change.
  [[nodiscard]] std::uint64_t frozen_fingerprint(int threads = 0) const {
    if (*fingerprint_ != unknown) return *fingerprint_;
    std::vector<Param> frozen;
    std::ranges::copy_if(tensors_, std::back_inserter(frozen), [](const Param& p) { return p.group.frozen; });
    return *fingerprint_ = fingerprint(frozen, source(), threads);
  }

  /// Reads the optimizer's array number `moment` for a tensor: for AdamW, 0 is the mean and 1 the mean
  /// square.
  void read_moment(std::string_view name, int moment, Index offset, HostView<float> values) const {
    arrays_.read(locate_moment(name, moment, offset, values.size), values);
  }

  void write_moment(std::string_view name, int moment, Index offset, HostView<const float> values) {
    arrays_.write(locate_moment(name, moment, offset, values.size), values);
  }

  /// The size of a tensor optimizer's state for a tensor, such as Adafactor's factors. 0 for other
  /// optimizers. Every rank keeps all of it.
  [[nodiscard]] Index state_size(std::string_view name) const { return find(name).state.size; }

  void read_state(std::string_view name, Index offset, HostView<float> values) const {
    arrays_.device().download(values.data, state_at(name, offset, values.size), values.bytes());
  }

  void write_state(std::string_view name, Index offset, HostView<const float> values) {
    arrays_.device().upload(state_at(name, offset, values.size), values.data, values.bytes());
  }

 private:
  using Stretch = detail::SharedArrays::Stretch;
  static constexpr int weights = detail::SharedArrays::weights;
  static constexpr std::uint64_t unknown = 0;

  struct Entry {
    std::size_t group;
    Index offset;
    Index size;
    DeviceView<float> state;
  };

  [[nodiscard]] const std::vector<TileStorage>& groups() const { return arrays_.groups(); }

  /// Among all groups.
  [[nodiscard]] std::size_t number(Index tile, std::size_t group) const {
    detail::require(group < layout(tile).groups().size(), "tile ", tile, " has no group ", group);
    return first_groups_[static_cast<std::size_t>(tile)] + group;
  }

  void index(Index tile, const std::vector<std::vector<DeviceView<float>>>& states) {
    const Layout& whole = layout(tile);
    for (std::size_t group = 0; group < whole.groups().size(); ++group) {
      detail::require(ranks() != nullptr || storage(tile, group).size() == whole.groups()[group].size,
                      "tile ", tile, " has ", storage(tile, group).size(), " elements, but its layout has ",
                      whole.groups()[group].size);
    }
    std::vector<std::size_t> seen(whole.groups().size());
    for (std::size_t i = 0; i < whole.params().size(); ++i) {
      const Param& param = whole.params()[i];
      const std::size_t own = whole.group_of(i);
      const std::size_t group = number(tile, own);
      const std::size_t in_group = seen[own]++;
      if (param.size() == 0) continue;
      const bool has_state = !states.empty() && !states.at(group).empty();
      const Entry entry{group, whole.offset(i) - whole.groups()[own].offset, param.size(),
                        has_state ? states[group].at(in_group) : DeviceView<float>{}};
      const bool is_new = entries_.emplace(param.name, entry).second;
      detail::require(is_new, "two parameters are named '", param.name, "'");
      tensors_.emplace_back(param).group.frozen = groups()[group].frozen;
    }
  }

  [[nodiscard]] Entry find(std::string_view name) const {
    const auto entry = entries_.find(name);
    detail::require(entry != entries_.end(), "the model has no tensor '", name, "'");
    return entry->second;
  }

  [[nodiscard]] Stretch locate(std::string_view name, int array, Index offset, Index size) const {
    const Entry entry = find(name);
    detail::require(offset >= 0 && size <= entry.size - offset, "tensor '", name, "' has ", entry.size,
                    " elements, so not ", size, " from element ", offset);
    return {entry.group, array, entry.offset + offset, size};
  }

  [[nodiscard]] Stretch locate_moment(std::string_view name, int moment, Index offset, Index size) const {
    detail::require(moment >= 0 && moment < storage_of(name).moment_count, "the optimizer has no array ",
                    moment);
    return locate(name, moment, offset, size);
  }

  [[nodiscard]] float* state_at(std::string_view name, Index offset, Index size) const {
    const DeviceView<float> state = find(name).state;
    detail::require(offset >= 0 && size <= state.size - offset, "the optimizer's state for '", name, "' has ",
                    state.size, " elements, so not ", size, " from element ", offset);
    return state.data + offset;
  }

  std::vector<Layout> layouts_;
  std::vector<std::size_t> first_groups_{0};  // Of each tile, and then the number of groups.
  std::vector<Index> updates_;
  std::vector<Param> tensors_;
  std::map<std::string, Entry, std::less<>> entries_;
  std::unique_ptr<std::atomic<std::uint64_t>> fingerprint_ =
      std::make_unique<std::atomic<std::uint64_t>>(unknown);
  detail::SharedArrays arrays_;
};

}  // namespace megatrain
