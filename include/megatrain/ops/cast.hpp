// Copying a matrix into another type or stride.
#pragma once

#include "megatrain/core/pack.hpp"

namespace megatrain {
namespace detail {

template <class To, class From>
struct Cast {
  Matrix<To> to;
  Matrix<From> from;

  MEGATRAIN_HOST_DEVICE void operator()(Index row, Index col) const {
    store(to, row, col, load(from, row, col));
  }
};

}  // namespace detail

template <class Stream, class To, class From>
void cast(Stream& stream, Matrix<To> to, Matrix<From> from) {
  for_each_pack(stream, to.rows, to.cols, detail::Cast<To, From>{to, from});
}

}  // namespace megatrain
