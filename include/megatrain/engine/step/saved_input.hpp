// What a micro-batch saves in a layer starts with that layer's input. The step and the profiler both take
// that memory through these functions.
#pragma once

#include <type_traits>

#include "megatrain/core/backend.hpp"
#include "megatrain/layers/pass.hpp"

namespace megatrain::detail {

/// Takes the input off the front of `saved`. It has the shape of `like`.
template <class T>
Matrix<std::remove_const_t<T>> take_saved_input(Saved& saved, Matrix<T> like) {
  return saved.memory.matrix<std::remove_const_t<T>>(like.rows, like.cols);
}

/// Queues a copy of the input to the front of `saved`, unless the pass saves nothing.
template <class Stream, Scalar T>
void save_input(Stream& stream, Saved& saved, Matrix<T> input) {
  if (!saved.memory.empty()) copy(stream, take_saved_input(saved, input).flat(), input.flat());
}

}  // namespace megatrain::detail
