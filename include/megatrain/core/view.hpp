// Views of memory that someone else owns. Unlike std::span, they work inside kernels, and their type says
// whether the memory is the host's or the device's.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>
#include <vector>

#include "megatrain/core/error.hpp"
#include "megatrain/core/types.hpp"

namespace megatrain {

/// Whose memory a view points into. `any` is for memory that a plan places at run time.
enum class Space : std::uint8_t { host, device, disk, any };

// These concepts recognise Thrust's vectors by their interface, so that no user compiles Thrust's headers
// without asking for them.
namespace detail {

template <class V>
concept OwningVector = requires(V& vector) {
  typename V::allocator_type;
  vector.data();
  vector.size();
};

/// A `std::vector` or a `thrust::host_vector`: the host can refer to its elements directly.
template <class V>
concept HostVector = OwningVector<V> && std::is_reference_v<typename V::reference>;

/// A `thrust::device_vector`. Argument-dependent lookup finds Thrust's function for a `thrust::device_ptr`.
template <class V>
concept DeviceVector = OwningVector<V> && requires(V& vector) { device_pointer_cast(vector.data()); };

template <class V>
concept ViewableVector = HostVector<V> || DeviceVector<V>;

template <class V>
inline constexpr Space space_of = HostVector<V> ? Space::host : Space::device;

/// The address of a vector's first element. Thrust wraps it in a class unless it is plain host memory.
template <class V>
auto* address_of_elements(V& vector) {
  if constexpr (std::is_pointer_v<decltype(vector.data())>) {
    return vector.data();
  } else {
    return vector.data().get();
  }
}

/// The type of a vector's elements, which is const if the vector is.
template <class V>
using ElementOf = std::remove_pointer_t<decltype(address_of_elements(std::declval<V&>()))>;

/// A view may gain `const`, and may forget its space.
template <class From, Space FromSpace, class To, Space ToSpace>
concept ViewConverts =
    std::convertible_to<From (*)[], To (*)[]> && (ToSpace == FromSpace || ToSpace == Space::any);

}  // namespace detail

/// Contiguous elements. A view is two words, and is passed by value.
///
/// A `std::vector` or a `thrust::host_vector` converts to a `HostView`, and a `thrust::device_vector` to a
/// `DeviceView`. The vector must outlive all work that is queued on it, so a temporary does not convert:
///
///     thrust::device_vector<float> values(1000);
///     stream.for_each(1000, Square{values});  // Square has a member of type DeviceView<float>.
///
/// The library's streams do not wait for Thrust's. So wait for Thrust's work before queueing any here, and
/// call `stream.synchronize()` before Thrust uses the vector again.
template <class T, Space S = Space::any>
struct View {
  T* data = nullptr;
  Index size = 0;

  View() = default;
  MEGATRAIN_HOST_DEVICE View(T* first, Index elements) : data(first), size(elements) {}

  template <class U, Space Other>
    requires detail::ViewConverts<U, Other, T, S>
  MEGATRAIN_HOST_DEVICE View(View<U, Other> other) : data(other.data), size(other.size) {}

  template <detail::ViewableVector V>
    requires detail::ViewConverts<detail::ElementOf<V>, detail::space_of<V>, T, S>
  View(V& vector) : data(detail::address_of_elements(vector)), size(detail::count(vector)) {}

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

/// A view of all of a vector, with the vector's space and constness.
template <detail::ViewableVector V>
View<detail::ElementOf<V>, detail::space_of<V>> view_of(V& vector) {
  return vector;
}

/// This overload also takes a temporary, whose view is valid until the end of the full expression.
template <class T>
HostView<const T> view_of(const std::vector<T>& vector) {
  return {vector.data(), detail::count(vector)};
}

namespace detail {

/// Lets a function that deduces the type of a view take a vector in its place.
template <class T, Space S>
View<T, S> as_view(View<T, S> view) {
  return view;
}
template <ViewableVector V>
View<ElementOf<V>, space_of<V>> as_view(V& vector) {
  return vector;
}

}  // namespace detail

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

  /// All of a `thrust::device_vector`, which must have exactly `height` times `width` elements.
  template <detail::DeviceVector V>
    requires std::convertible_to<V&, DeviceView<T>>
  Matrix(V& vector, Index height, Index width) : Matrix(detail::address_of_elements(vector), height, width) {
    detail::require(detail::count(vector) == height * width, "a vector of ", vector.size(),
                    " elements cannot be a matrix of ", height, " rows and ", width, " columns");
  }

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

template <detail::DeviceVector V>
Matrix(V&, Index, Index) -> Matrix<detail::ElementOf<V>>;

/// A read-only matrix argument. It takes no part in deducing `T`, so a writable matrix converts to it.
template <class T>
using ConstMatrix = std::type_identity_t<Matrix<const T>>;

}  // namespace megatrain
