// Temporary device memory for ops and layers.
#pragma once

#include <algorithm>
#include <cstddef>

#include "megatrain/core/error.hpp"
#include "megatrain/core/view.hpp"

namespace megatrain {

/// Hands out pieces of a device buffer, uninitialised. Pass it by value: what the callee takes is then free
/// again when it returns. Work on one stream runs in order, so reuse needs no waiting.
class Scratch {
 public:
  static constexpr Index alignment = 256;

  Scratch() = default;

  /// `peak`, if given, follows the most bytes that this object and its copies ever held.
  explicit Scratch(DeviceView<std::byte> buffer, Index* peak = nullptr) : buffer_(buffer), peak_(peak) {}

  template <class T>
  DeviceView<T> vector(Index size) {
    const Index bytes = detail::round_up(size * Index{sizeof(T)}, alignment);
    detail::require<OutOfMemory>(bytes <= buffer_.size - used_, "scratch: ", bytes,
                                 " more bytes are needed, but ", used_, " of ", buffer_.size, " are taken");
    const auto piece = buffer_.slice(used_, bytes).template as<T>().first(size);
    used_ += bytes;
    if (peak_ != nullptr) *peak_ = std::max(*peak_, used_);
    return piece;
  }

  template <class T>
  Matrix<T> matrix(Index rows, Index cols) {
    return {vector<T>(rows * cols).data, rows, cols};
  }

  /// A matrix whose rows all start on a boundary that tensor cores accept, whatever `cols` is.
  template <class T>
  Matrix<T> aligned_matrix(Index rows, Index cols) {
    return matrix<T>(rows, detail::round_up(cols, 64)).slice_cols(0, cols);
  }

  /// Whether it was made without a buffer.
  [[nodiscard]] bool empty() const { return buffer_.empty(); }
  [[nodiscard]] Index used_bytes() const { return used_; }

 private:
  DeviceView<std::byte> buffer_;
  Index used_ = 0;
  Index* peak_ = nullptr;
};

}  // namespace megatrain
