// Views of memory that someone else owns. Unlike std::span, they work inside kernels.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "megatrain/core/types.hpp"

namespace megatrain {

/// Whose memory a view points into. `any` is for memory that a plan places at run time.
enum class Space : std::uint8_t { host, device, disk, any };

/// Contiguous elements.
template <class T, Space S = Space::any>
struct View {
  T* data = nullptr;
  Index size = 0;

  View() = default;
  MEGATRAIN_HOST_DEVICE View(T* first, Index elements) : data(first), size(elements) {}

  /// A view may gain `const` and forget its space.
  template <class U, Space Other>
    requires std::convertible_to<U (*)[], T (*)[]> && (S == Other || S == Space::any)
  MEGATRAIN_HOST_DEVICE View(View<U, Other> other) : data(other.data), size(other.size) {}

  MEGATRAIN_HOST_DEVICE T& operator[](Index i) const { return data[i]; }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE bool empty() const { return size == 0; }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index bytes() const { return size * Index{sizeof(T)}; }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE View slice(Index offset, Index elements) const {
    return {data + offset, elements};
  }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE View first(Index elements) const { return {data, elements}; }

  /// The same bytes as elements of another type.
  template <class U>
  [[nodiscard]] View<U, S> as() const {
    return {reinterpret_cast<U*>(data), bytes() / Index{sizeof(U)}};
  }

  [[nodiscard]] T* begin() const
    requires(S == Space::host)
  {
    return data;
  }
  [[nodiscard]] T* end() const
    requires(S == Space::host)
  {
    return data + size;
  }
};

template <class T>
using HostView = View<T, Space::host>;
template <class T>
using DeviceView = View<T, Space::device>;
template <class T>
using DiskView = View<T, Space::disk>;

template <class T>
HostView<T> view_of(std::vector<T>& vector) {
  return {vector.data(), detail::count(vector)};
}
template <class T>
HostView<const T> view_of(const std::vector<T>& vector) {
  return {vector.data(), detail::count(vector)};
}

/// A row-major matrix in device memory. A vector is a matrix of one row; an absent tensor is an empty one.
template <class T>
struct Matrix {
  T* data = nullptr;
  Index rows = 0;
  Index cols = 0;
  Index stride = 0;  ///< Elements from one row to the next.

  Matrix() = default;
  MEGATRAIN_HOST_DEVICE Matrix(T* first, Index height, Index width, Index row_stride)
      : data(first), rows(height), cols(width), stride(row_stride) {}
  MEGATRAIN_HOST_DEVICE Matrix(T* first, Index height, Index width) : Matrix(first, height, width, width) {}

  template <class U>
    requires std::same_as<const U, T>
  MEGATRAIN_HOST_DEVICE Matrix(Matrix<U> other) : Matrix(other.data, other.rows, other.cols, other.stride) {}

  MEGATRAIN_HOST_DEVICE T& operator()(Index row, Index col) const { return data[row * stride + col]; }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE bool empty() const { return rows == 0 || cols == 0; }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Matrix slice_rows(Index first, Index height) const {
    return {data + first * stride, height, cols, stride};
  }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Matrix slice_cols(Index first, Index width) const {
    return {data + first, rows, width, stride};
  }
  /// All elements of a matrix whose rows have no gaps between them.
  [[nodiscard]] DeviceView<T> flat() const { return {data, rows * cols}; }
};

/// A read-only matrix argument. It takes no part in deducing `T`, so a writable matrix converts to it.
template <class T>
using ConstMatrix = std::type_identity_t<Matrix<const T>>;

}  // namespace megatrain
