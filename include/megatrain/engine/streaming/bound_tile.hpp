// What a callback of the streamed passes gets: views of one tile's weights and gradients on the device.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <span>

#include "megatrain/engine/streaming/groups.hpp"

namespace megatrain {

/// A tile on the device. Its views may be used only by work that the callback queues on the passes' stream.
template <Scalar T>
struct BoundTile {
  Index index = 0;  ///< The tile's number.
  /// The tile's weights. A token table has them only in the forward pass.
  Tile<const T> weights{};
  /// In the backward pass, the gradients to add to. They start as zeros. A frozen parameter's is empty.
  Tile<float> grads{};

  // The remaining members are set only for the tile that the token table is tied to.
  Matrix<const T> table{};              ///< The whole table.
  Matrix<float> table_grad{};           ///< Its gradient, in the backward pass and unless it is frozen.
  TrainedRows<const T> tied_rows{};     ///< The rows that are trained in a frozen table, if there are any.
  TrainedRows<float> tied_rows_grad{};  ///< Their gradient, in the backward pass.
};

namespace detail {

/// The addresses of one segment's weights, or of its gradients. A default one stands for none.
struct SegmentMemory {
  const Layout* layout = nullptr;                      ///< The layout of the whole tile.
  std::span<const Group> groups{};                     ///< All groups of the segment.
  std::array<void*, Layout::most_groups> addresses{};  ///< One for each of those groups.

  template <class T>
  [[nodiscard]] Tile<T> as() const {
    if (layout == nullptr) return {};
    Tile<T> tile(*layout, nullptr, groups.front().segment());
    for (std::size_t i = 0; i < groups.size(); ++i)
      tile.bind(groups[i].index_in_tile, static_cast<T*>(addresses[i]));
    return tile;
  }
};

struct BoundSegment {
  SegmentMemory weights{};
  SegmentMemory grads{};
};

/// A `BoundTile` without its scalar type. A visit moves only bytes, and so is compiled once for all types.
struct UntypedTile {
  Index index = 0;
  BoundSegment first_segment{};
  BoundSegment tied_table{};  ///< The table's tile, if this tile is tied to it.
  /// Binds a later segment, and releases those before it. It is empty if the tile has only one segment.
  std::function<BoundSegment(int segment)> bind_segment{};
};

/// Gives an `UntypedTile` its scalar type. It owns the functions through which the views reach later
/// segments, so it must outlive the callback that uses them.
template <Scalar T>
class TypedTile {
 public:
  explicit TypedTile(const UntypedTile& untyped)
      : tile_{.index = untyped.index,
              .weights = untyped.first_segment.weights.as<const T>(),
              .grads = untyped.first_segment.grads.as<float>()} {
    if (const auto table = untyped.tied_table.weights.as<const T>(); !table.empty()) {
      tile_.table = table[0];
      tile_.tied_rows = table.trained_rows();
    }
    if (const auto table = untyped.tied_table.grads.as<float>(); !table.empty()) {
      tile_.table_grad = table[0];
      tile_.tied_rows_grad = table.trained_rows();
    }
    if (untyped.bind_segment) {
      later_weights_ = [&untyped](int segment) {
        return untyped.bind_segment(segment).weights.template as<const T>();
      };
      later_grads_ = [&untyped](int segment) {
        return untyped.bind_segment(segment).grads.template as<float>();
      };
      tile_.weights.bind(later_weights_);
      tile_.grads.bind(later_grads_);
    }
  }

  TypedTile(const TypedTile&) = delete;
  TypedTile& operator=(const TypedTile&) = delete;
  ~TypedTile() = default;

  [[nodiscard]] const BoundTile<T>& views() const { return tile_; }

 private:
  BoundTile<T> tile_;
  std::function<Tile<const T>(int segment)> later_weights_;
  std::function<Tile<float>(int segment)> later_grads_;
};

}  // namespace detail
}  // namespace megatrain
