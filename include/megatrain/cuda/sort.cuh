// A stable sort of tokens, on CUB's radix sort.
#pragma once

#include <cstddef>
#include <cub/device/device_radix_sort.cuh>

#include "megatrain/core/scratch.hpp"
#include "megatrain/cuda/launch.cuh"

namespace megatrain::detail {

struct CountUp {
  DeviceView<Token> numbers;

  __device__ void operator()(Index i) const { numbers[i] = static_cast<Token>(i); }
};

/// Takes a little over 12 bytes a key from `scratch`.
template <class Key>
void radix_sort(cudaStream_t stream, Scratch scratch, DeviceView<const Key> keys, DeviceView<Key> sorted,
                DeviceView<Token> order) {
  require(sorted.size == keys.size && order.size == keys.size, "sort: ", keys.size,
          " keys do not fit views of ", sorted.size, " and ", order.size);
  if (keys.empty()) return;
  const auto places = scratch.vector<Token>(keys.size);
  launch_for_each(stream, places.size, CountUp{places});
  std::size_t bytes = 0;
  const auto sort_in = [&](void* storage) {
    check_cuda(
        cub::DeviceRadixSort::SortPairs(storage, bytes, keys.data, sorted.data, places.data, order.data,
                                        static_cast<int>(keys.size), 0, 8 * int{sizeof(Key)}, stream),
        "cub::DeviceRadixSort::SortPairs");
  };
  sort_in(nullptr);  // Only sets `bytes`.
  sort_in(scratch.vector<std::byte>(static_cast<Index>(bytes)).data);
}

}  // namespace megatrain::detail
