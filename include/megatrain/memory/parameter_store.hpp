// The model's home: every layer's master weights and optimizer state, in whichever tier they lie.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "megatrain/core/backend.hpp"
#include "megatrain/core/progress.hpp"
#include "megatrain/memory/encoded_source.hpp"
#include "megatrain/memory/fp32_terms.hpp"
#include "megatrain/memory/sharded_arrays.hpp"
#include "megatrain/memory/tensor_index.hpp"

namespace megatrain {

/// Reads and writes tensors by name, as fp32, wherever they lie and however they are stored.
///
///   ParameterStore& store = trainer.parameters();
///   store.fill(folder.weights());
///   const std::vector<float> norm = store.read("model.norm.weight");
///
/// The store does not own the tiles' memory, and nothing else may use that during a call. So a trainer
/// finishes its pending updates before it hands out its store. Every call returns when its copies are done.
///
/// Among several ranks, a store has one rank's shard. All ranks make the same writes, and each stores what
/// falls into its shard. Reading more than that takes `on_first_rank`.
class ParameterStore {
 public:
  /// `groups` has the arrays of each group of each layout, in order. `states` are a tensor optimizer's, by
  /// group and by parameter of the group's `Layout::part`.
  template <Backend B>
  ParameterStore(B& backend, std::vector<Layout> layouts, std::vector<TileStorage> groups,
                 const std::vector<std::vector<DeviceView<float>>>& states = {}, Sharding sharding = {})
      : index_(std::move(layouts), groups, states, sharding.ranks != nullptr),
        updates_(groups.size()),
        arrays_(backend, std::move(groups), std::move(sharding)) {}

  [[nodiscard]] Index tiles() const { return index_.tiles(); }
  [[nodiscard]] const Layout& layout(Index tile) const { return index_.layout(tile); }
  [[nodiscard]] const TileStorage& storage(Index tile, std::size_t group = 0) const {
    return arrays_.groups()[index_.group_number(tile, group)];
  }
  /// The arrays that hold a tensor, which tell its tier, its types and whether it is frozen.
  [[nodiscard]] const TileStorage& storage_of(std::string_view name) const {
    return arrays_.groups()[index_.find(name).group];
  }

  /// Every tensor that is present, in the model's order. A tied weight appears once.
  [[nodiscard]] const std::vector<Param>& tensors() const { return index_.tensors(); }
  /// The copies of a teacher's tensors, which are not among those: see `Param::is_teachers`.
  [[nodiscard]] const std::vector<Param>& teacher_tensors() const { return index_.teacher_tensors(); }

  /// How often a tile's group has been updated. Without clipping, a skipped step updates only some.
  [[nodiscard]] Index updates(Index tile, std::size_t group = 0) const {
    return updates_[index_.group_number(tile, group)];
  }
  void set_updates(Index tile, Index updates, std::size_t group = 0) {
    detail::require(updates >= 0, "a tile cannot have had ", updates, " updates");
    updates_[index_.group_number(tile, group)] = updates;
  }

  /// Reads master weights from element `offset` of a tensor. An encoded tensor gives its decoded values.
  void read(std::string_view name, Index offset, HostView<float> values) const {
    const Stretch stretch = locate(name, weights, offset, values.size);
    const Param& tensor = index_.tensor(name);
    if (tensor.group.encoding) {
      decoder_->read(encoded_source(), tensor, offset, values);
    } else if (tensor.keeps_fp32) {
      detail::read_terms(arrays_, stretch, tensor.size(), values);
    } else {
      arrays_.read(stretch, values.as<std::byte>());
    }
  }

  /// All of a tensor's master weights.
  [[nodiscard]] std::vector<float> read(std::string_view name) const {
    std::vector<float> values(static_cast<std::size_t>(index_.tensor(name).size()));
    read(name, 0, view_of(values));
    return values;
  }

  /// Reads whole rows of an encoded tensor, as they are stored.
  void read_encoded(std::string_view name, Index first_row, HostView<std::byte> rows) const {
    arrays_.read(locate_rows(name, first_row, rows.size), rows);
  }

  /// The master weights, for as long as the store lasts.
  [[nodiscard]] TensorSource source() const {
    return [this](const Param& tensor, Index offset, HostView<float> values) {
      read(tensor.name, offset, values);
    };
  }

  /// The rows of the encoded tensors, for as long as the store lasts.
  [[nodiscard]] EncodedSource encoded_source() const {
    return [this](const Param& tensor, Index first_row, HostView<std::byte> rows) {
      if (index_.tensor(tensor.name).group.encoding != tensor.group.encoding) return false;
      read_encoded(tensor.name, first_row, rows);
      return true;
    };
  }

  /// Sets master weights from element `offset` of a tensor, to the nearest bf16 if the tile has no fp32
  /// master. Threads may write different elements at once. Only `fill` can set an encoded tensor.
  void write(std::string_view name, Index offset, HostView<const float> values) {
    const Stretch stretch = locate(name, weights, offset, values.size);
    const Param& tensor = index_.tensor(name);
    const ParamGroup& group = tensor.group;
    detail::require(!group.encoding, "tensor '", name, "' is held in ", group.encoding.name(),
                    ", so single elements cannot be written; fill the store, or leave the tensor plain");
    if (group.frozen) *fingerprint_ = unknown;
    if (tensor.keeps_fp32) {
      detail::write_terms(arrays_, stretch, tensor.size(), values);
    } else {
      arrays_.write(stretch, values.as<const std::byte>());
    }
  }

  /// Whether this rank stores any of `size` elements from `offset`. A rank that is alone stores all. For an
  /// encoded tensor, the answer is about the whole tensor.
  [[nodiscard]] bool keeps_any(std::string_view name, Index offset, Index size) const {
    Stretch elements = locate(name, weights, offset, size);
    const Param& tensor = index_.tensor(name);
    if (tensor.keeps_fp32) elements.size += (Param::fp32_terms - 1) * tensor.size();
    return arrays_.keeps_any(tensor.group.encoding ? locate_rows(name, 0, encoded_shape(tensor).bytes())
                                                   : elements);
  }

  /// All ranks call it. Rank 0 calls `work`, in which it can read the whole model, and all throw if that
  /// does.
  void on_first_rank(const std::function<void()>& work) const { arrays_.on_first_rank(work); }
  /// It is null if the store is whole.
  [[nodiscard]] Ranks* ranks() const { return arrays_.ranks(); }

  /// Sets all weights, and rounds those that have an encoding. A rank asks `values` for little more than its
  /// shard. Each thread needs about 12 MiB, whatever the tensors' sizes.
  void fill(const TensorSource& values, int threads = 0) { fill(values, EncodedSource{}, threads); }

  /// The same, but an encoded tensor that `encoded` has gets those bytes unchanged. If `is_wanted` is given,
  /// the tensors that it rejects stay as they are. `progress` counts the weights' bytes as they are stored.
  void fill(const TensorSource& values, const EncodedSource& encoded, int threads = 0,
            const std::function<bool(const Param&)>& is_wanted = {}, const ByteProgress& progress = {}) {
    std::vector<Param> chosen;
    if (is_wanted) std::ranges::copy_if(tensors(), std::back_inserter(chosen), is_wanted);
    const std::vector<Param>& wanted = is_wanted ? chosen : tensors();
    const auto is_frozen = [](const Param& tensor) { return tensor.group.frozen; };
    if (std::ranges::any_of(wanted, is_frozen)) *fingerprint_ = unknown;
    decoder_ = std::make_unique<detail::Decoder>();  // The old one may remember the old bytes.

    const TensorSource needed = [&, this](const Param& tensor, Index offset, HostView<float> piece) {
      if (keeps_any(tensor.name, offset, piece.size)) values(tensor, offset, piece);
    };
    detail::ProgressCounter counter(progress, stored_bytes(wanted));
    const auto store = [&, this](const Param& tensor, Index offset, HostView<float> piece) {
      write(tensor.name, offset, piece);
      counter.add(piece.size * size_of(storage_of(tensor.name).type));
    };
    detail::for_each_piece(plain_ones(wanted), needed, threads, store);
    detail::for_each_row_range(wanted, threads, [&, this](const detail::RowRange& range) {
      fill_rows(range, values, encoded);
      counter.add(range.bytes());
    });
    counter.finish();
  }

  /// Draws all weights as declared. A value depends only on the seed, the tensor's name and its index. A
  /// tensor whose encoding is only read as published stays as it is, since only its folder can fill it.
  void initialize(std::uint64_t seed, int threads = 0) {
    fill(initial_weights(seed), {}, threads,
         [](const Param& tensor) { return !tensor.group.encoding || tensor.group.encoding.can_encode(); });
  }

  /// The `fingerprint` of the frozen tensors. They are read for it once, and again only after a change.
  [[nodiscard]] std::uint64_t frozen_fingerprint(int threads = 0) const {
    if (*fingerprint_ != unknown) return *fingerprint_;
    std::vector<Param> frozen = plain_ones(tensors());
    std::erase_if(frozen, [](const Param& tensor) { return !tensor.group.frozen; });
    // A fingerprint is a sum over elements, so the two kinds of tensors can be read in different ways.
    *fingerprint_ = fingerprint(frozen, source(), threads) +
                    detail::encoded_fingerprint(tensors(), encoded_source(), threads);
    return *fingerprint_;
  }

  /// Reads the optimizer's array number `moment` for a tensor: for AdamW, 0 is the mean and 1 the mean
  /// square.
  void read_moment(std::string_view name, int moment, Index offset, HostView<float> values) const {
    arrays_.read(locate_moment(name, moment, offset, values.size), values.as<std::byte>());
  }

  void write_moment(std::string_view name, int moment, Index offset, HostView<const float> values) {
    arrays_.write(locate_moment(name, moment, offset, values.size), values.as<const std::byte>());
  }

  /// The size of a tensor optimizer's state for a tensor, such as Adafactor's factors. It is 0 for other
  /// optimizers. Every rank stores all of that state.
  [[nodiscard]] Index state_size(std::string_view name) const { return index_.find(name).state.size; }

  void read_state(std::string_view name, Index offset, HostView<float> values) const {
    arrays_.device().download(values.data, state_at(name, offset, values.size), values.bytes());
  }

  void write_state(std::string_view name, Index offset, HostView<const float> values) {
    arrays_.device().upload(state_at(name, offset, values.size), values.data, values.bytes());
  }

 private:
  using Stretch = detail::ShardedArrays::Stretch;
  static constexpr Index weights = detail::ShardedArrays::weights;
  static constexpr std::uint64_t unknown = 0;  // In place of a fingerprint.

  static std::vector<Param> plain_ones(const std::vector<Param>& tensors) {
    std::vector<Param> plain;
    std::ranges::copy_if(tensors, std::back_inserter(plain),
                         [](const Param& tensor) { return !tensor.group.encoding; });
    return plain;
  }

  [[nodiscard]] Index stored_bytes(const std::vector<Param>& tensors) const {
    Index bytes = 0;
    for (const Param& tensor : tensors) {
      bytes += tensor.group.encoding ? encoded_shape(tensor).bytes()
                                     : tensor.size() * size_of(storage_of(tensor.name).type);
    }
    return bytes;
  }

  void fill_rows(const detail::RowRange& range, const TensorSource& values,
                 const EncodedSource& encoded) const {
    const Param& tensor = *range.tensor;
    const Stretch stretch = locate_rows(tensor.name, range.first, range.bytes());
    if (!arrays_.keeps_any(stretch)) return;
    const detail::ThreadBuffer<std::byte> buffer(range.bytes());
    const HostView<std::byte> rows = buffer.view();
    std::ranges::fill(rows, std::byte{0});
    if (!encoded || !encoded(tensor, range.first, rows)) {
      // Like a plain bf16 group, a lossless one rounds to bf16. An fp32 model would lose bits by that.
      const bool must_be_bf16 =
          tensor.group.encoding.is_lossless() && storage_of(tensor.name).type == DType::fp32;
      detail::encode_rows(must_be_bf16 ? detail::requiring_bf16(values) : values, range, rows);
    }
    arrays_.write(stretch, rows);
  }

  [[nodiscard]] Stretch locate(std::string_view name, Index array, Index offset, Index size) const {
    const detail::TensorIndex::Entry& entry = index_.find(name);
    detail::require(offset >= 0 && size <= entry.size - offset, "tensor '", name, "' has ", entry.size,
                    " elements, so not ", size, " from element ", offset);
    return {.group = entry.group, .array = array, .at = entry.offset + offset, .size = size};
  }

  [[nodiscard]] Stretch locate_rows(std::string_view name, Index first_row, Index bytes) const {
    const Param& tensor = index_.tensor(name);
    detail::require(static_cast<bool>(tensor.group.encoding), "tensor '", name, "' has no encoding");
    const EncodedShape shape = encoded_shape(tensor);
    detail::require(
        first_row >= 0 && bytes % shape.row_bytes == 0 && bytes / shape.row_bytes <= shape.rows - first_row,
        "tensor '", name, "' has ", shape.rows, " rows of ", shape.row_bytes, " bytes, so not ", bytes,
        " bytes from row ", first_row);
    const detail::TensorIndex::Entry& entry = index_.find(name);
    return {.group = entry.group,
            .array = detail::ShardedArrays::encoded_bytes,
            .at = entry.encoded_offset + first_row * shape.row_bytes,
            .size = bytes};
  }

  [[nodiscard]] Stretch locate_moment(std::string_view name, int moment, Index offset, Index size) const {
    detail::require(moment >= 0 && moment < storage_of(name).moment_count, "the optimizer has no array ",
                    moment);
    return locate(name, moment, offset, size);
  }

  [[nodiscard]] float* state_at(std::string_view name, Index offset, Index size) const {
    const DeviceView<float> state = index_.find(name).state;
    detail::require(offset >= 0 && size <= state.size - offset, "the optimizer's state for '", name, "' has ",
                    state.size, " elements, so not ", size, " from element ", offset);
    return state.data + offset;
  }

  detail::TensorIndex index_;
  std::vector<Index> updates_;  // For each group.
  // These two are pointers so that the store can be moved.
  std::unique_ptr<std::atomic<std::uint64_t>> fingerprint_ =
      std::make_unique<std::atomic<std::uint64_t>>(unknown);
  std::unique_ptr<detail::Decoder> decoder_ = std::make_unique<detail::Decoder>();
  detail::ShardedArrays arrays_;
};

}  // namespace megatrain
