// A backend, a stream and device memory, for tests of single kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "megatrain/core/scratch.hpp"
#include "megatrain/memory/device_arena.hpp"
#include "support/backend.hpp"
#include "support/numbers.hpp"

namespace megatrain::test {

/// All that it hands out lasts as long as it does. Uploads and downloads wait for the stream.
struct Device {
  std::unique_ptr<TestBackend> backend;
  DeviceArena<TestBackend> arena;
  TestBackend::Stream stream = backend->make_stream(StreamKind::compute);

  explicit Device(Index bytes = 16 * MiB, std::unique_ptr<TestBackend> owned = make_test_backend())
      : backend(std::move(owned)), arena(*backend, bytes) {}

  template <class T>
  DeviceView<T> vector(const std::vector<T>& values) {
    const auto view = arena.allocate<T>("test", detail::count(values));
    copy(stream, view, view_of(values));
    stream.synchronize();
    return view;
  }

  /// `values`, row after row, rounded to T.
  template <class T = float>
  Matrix<T> matrix(Index rows, Index cols, const std::vector<float>& values) {
    const Matrix<T> m(arena.allocate<T>("test", rows * cols).data, rows, cols);
    upload(m, values);
    return m;
  }

  template <class T = float>
  Matrix<T> random(Index rows, Index cols, std::uint64_t seed, float deviation = 1, float mean = 0) {
    return matrix<T>(rows, cols, random_values(rows * cols, seed, deviation, mean));
  }

  template <class T = float>
  Matrix<T> zeros(Index rows, Index cols) {
    return {arena.allocate<T>("test", rows * cols).data, rows, cols};
  }

  /// Full of NaN, so that an element that is not set shows.
  template <class T = float>
  Matrix<T> unset(Index rows, Index cols) {
    return {poisoned(rows * cols * Index{sizeof(T)}).template as<T>().data, rows, cols};
  }

  /// Full of NaN, so that reading before writing shows.
  Scratch scratch(Index bytes = MiB) { return Scratch(poisoned(bytes)); }

  /// The matrix must have no gaps between its rows.
  template <class T>
  void upload(Matrix<T> to, const std::vector<float>& values) {
    const std::vector<T> rounded(values.begin(), values.end());
    copy(stream, to.flat(), view_of(rounded));
    stream.synchronize();
  }

  template <class T>
  std::vector<std::remove_const_t<T>> download(DeviceView<T> from) {
    std::vector<std::remove_const_t<T>> values(static_cast<std::size_t>(from.size));
    copy(stream, view_of(values), from);
    stream.synchronize();
    return values;
  }

  /// Row after row, without gaps.
  template <class T>
  std::vector<float> download(Matrix<T> from) {
    if (from.empty()) return {};
    const auto stored = download(DeviceView<T>(from.data, (from.rows - 1) * from.stride + from.cols));
    std::vector<float> values;
    for (Index i = 0; i < from.rows * from.cols; ++i) {
      values.push_back(static_cast<float>(view_of(stored)[i / from.cols * from.stride + i % from.cols]));
    }
    return values;
  }

 private:
  DeviceView<std::byte> poisoned(Index bytes) {
    return vector(std::vector<std::byte>(static_cast<std::size_t>(bytes), std::byte{0xFF}));
  }
};

}  // namespace megatrain::test
