// The model's home: every layer's master weights and optimizer state, in whichever tier it lies.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "megatrain/core/backend.hpp"
#include "megatrain/core/random.hpp"
#include "megatrain/core/simd.hpp"
#include "megatrain/core/thread_pool.hpp"
#include "megatrain/memory/layout.hpp"
#include "megatrain/memory/tile_access.hpp"

namespace megatrain {

/// Reads and writes tensors by name, in fp32, wherever they lie. It does not own the tiles, and nothing else
/// may use them during a call: a trainer finishes its pending updates before it hands out its store.
class ParameterStore {
 public:
  /// `states` are a tensor optimizer's, by tile and parameter.
  template <Backend B>
  ParameterStore(B& backend, std::vector<Layout> layouts, std::vector<TileStorage> tiles,
                 const std::vector<std::vector<DeviceView<float>>>& states = {})
      : layouts_(std::move(layouts)), tiles_(std::move(tiles)), updates_(tiles_.size()), access_(backend) {
    detail::require(layouts_.size() == tiles_.size(), "a parameter store needs one tile for each layout");
    for (std::size_t tile = 0; tile < layouts_.size(); ++tile)
      index(tile, states.empty() ? std::vector<DeviceView<float>>{} : states.at(tile));
  }

  [[nodiscard]] Index tiles() const { return detail::count(tiles_); }
  [[nodiscard]] const Layout& layout(Index tile) const { return layouts_.at(static_cast<std::size_t>(tile)); }
  [[nodiscard]] const TileStorage& storage(Index tile) const {
    return tiles_.at(static_cast<std::size_t>(tile));
  }

  /// Every tensor that is present, in the model's order. A tied weight appears once.
  [[nodiscard]] const std::vector<Param>& tensors() const { return tensors_; }

  /// That of the master weights and of the moments. They are read and written as fp32 in either case.
  [[nodiscard]] DType master_type() const { return storage(0).master_type(); }

  /// How many values the optimizer keeps for each parameter.
  [[nodiscard]] int moments() const { return storage(0).moment_count; }

  /// How often a tile has been updated. Without clipping, a skipped step updates only some tiles.
  [[nodiscard]] Index updates(Index tile) const { return updates_.at(static_cast<std::size_t>(tile)); }

  void set_updates(Index tile, Index updates) {
    detail::require(updates >= 0, "a tile cannot have had ", updates, " updates");
    updates_.at(static_cast<std::size_t>(tile)) = updates;
  }

  /// Reads master weights from element `offset` of a tensor.
  void read(std::string_view name, Index offset, HostView<float> values) const {
    const auto [tile, at] = locate(name, offset, values.size);
    access_.read(*tile, detail::weights_at(*tile, at), values);
  }

  /// All of a tensor's master weights.
  [[nodiscard]] std::vector<float> read(std::string_view name) const {
    std::vector<float> values(static_cast<std::size_t>(find(name).size));
    read(name, 0, view_of(values));
    return values;
  }

  /// Sets master weights from element `offset` of a tensor, to the nearest bf16 if the tile has no fp32
  /// master. Threads may write different elements at once.
  void write(std::string_view name, Index offset, HostView<const float> values) {
    const auto [tile, at] = locate(name, offset, values.size);
    access_.write(*tile, detail::weights_at(*tile, at), values);
  }

  /// Reads the optimizer's array number `moment` for a tensor: for AdamW, 0 is the mean and 1 the mean
  /// square.
  void read_moment(std::string_view name, int moment, Index offset, HostView<float> values) const {
    const auto [tile, at] = locate(name, offset, values.size);
    access_.read(*tile, detail::moment_at(*tile, moment, at), values);
  }

  void write_moment(std::string_view name, int moment, Index offset, HostView<const float> values) {
    const auto [tile, at] = locate(name, offset, values.size);
    access_.write(*tile, detail::moment_at(*tile, moment, at), values);
  }

  /// The size of a tensor optimizer's state for a tensor, such as Adafactor's factors. 0 for other
  /// optimizers.
  [[nodiscard]] Index state_size(std::string_view name) const { return find(name).state.size; }

  void read_state(std::string_view name, Index offset, HostView<float> values) const {
    access_.device().download(values.data, state_at(name, offset, values.size), values.bytes());
  }

  void write_state(std::string_view name, Index offset, HostView<const float> values) {
    access_.device().upload(state_at(name, offset, values.size), values.data, values.bytes());
  }

  /// Draws all weights as declared. A value depends only on the seed, the tensor's name and its index.
  void initialize(std::uint64_t seed, int threads = 0) {
    ThreadPool pool(threads);
    for (const Param& tensor : tensors_) {
      const Random random = Random(seed).fork(tensor.name);
      pool.parallel_for(tensor.size(), piece, [&](Index begin, Index end) {
        const auto values = detail::TileAccess::room<float>(detail::round_up(end - begin, block));
        draw(tensor.init, random, begin, values);
        write(tensor.name, begin, values.first(end - begin));
      });
    }
  }

 private:
  static constexpr Index piece = detail::TileAccess::piece;
  static constexpr int block = 64;  // Elements drawn by one stretch of vector code.

  struct Entry {
    std::size_t tile;
    Index offset;
    Index size;
    DeviceView<float> state;
  };

  /// Fills whole blocks, from element `first` of a tensor.
  static void draw(Init init, Random random, Index first, HostView<float> values) {
    if (init.deviation == 0) return std::fill(values.begin(), values.end(), init.mean);
    detail::with_simd(best_simd(), [=] {
      for (Index at = 0; at < values.size; at += block) {
        float normal[block];
        random.normal_pairs(first + at, normal);
        for (Index i = 0; i < block; ++i) values[at + i] = init.mean + init.deviation * normal[i];
      }
    });
  }

  void index(std::size_t tile, const std::vector<DeviceView<float>>& states) {
    const Layout& layout = layouts_[tile];
    detail::require(tiles_[tile].size() == layout.size(), "tile ", tile, " has ", tiles_[tile].size(),
                    " elements, but its layout has ", layout.size());
    for (std::size_t i = 0; i < layout.params().size(); ++i) {
      const Param& param = layout.params()[i];
      if (param.size() == 0) continue;
      const Entry entry{tile, layout.offset(i), param.size(),
                        states.empty() ? DeviceView<float>{} : states.at(i)};
      const bool is_new = entries_.emplace(param.name, entry).second;
      detail::require(is_new, "two parameters are named '", param.name, "'");
      tensors_.push_back(param);
    }
  }

  [[nodiscard]] Entry find(std::string_view name) const {
    const auto entry = entries_.find(name);
    detail::require(entry != entries_.end(), "the model has no tensor '", name, "'");
    return entry->second;
  }

  [[nodiscard]] std::pair<const TileStorage*, Index> locate(std::string_view name, Index offset,
                                                            Index size) const {
    const Entry entry = find(name);
    detail::require(offset >= 0 && size <= entry.size - offset, "tensor '", name, "' has ", entry.size,
                    " elements, so not ", size, " from element ", offset);
    return {&tiles_[entry.tile], entry.offset + offset};
  }

  [[nodiscard]] float* state_at(std::string_view name, Index offset, Index size) const {
    const DeviceView<float> state = find(name).state;
    detail::require(offset >= 0 && size <= state.size - offset, "the optimizer's state for '", name, "' has ",
                    state.size, " elements, so not ", size, " from element ", offset);
    return state.data + offset;
  }

  std::vector<Layout> layouts_;
  std::vector<TileStorage> tiles_;
  std::vector<Index> updates_;
  std::vector<Param> tensors_;
  std::map<std::string, Entry, std::less<>> entries_;
  detail::TileAccess access_;
};

}  // namespace megatrain
