// The two launchers that every op is written for. Their kernels are templates, so the header links from any
// number of translation units.
#pragma once

#include <cuda_runtime.h>

#include <bit>
#include <cub/block/block_reduce.cuh>
#include <limits>
#include <typeinfo>

#include "megatrain/core/pack.hpp"
#include "megatrain/cuda/runtime.hpp"

namespace megatrain::detail {

inline constexpr int warp_threads = 32;

struct Add {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// A warp or part of one, or a whole block, that shares a row. A reduction adds in a fixed order, gives all
/// members the same bits, and is a barrier between their memory accesses.
template <int Threads>
struct CudaTeam {
  static constexpr int block_threads = Threads == warp_threads ? 4 * warp_threads : Threads;

  int members = Threads;  // Fewer only in a warp, and then a power of two.

  [[nodiscard]] __host__ __device__ int per_block() const { return block_threads / static_cast<int>(size()); }
  __device__ Index rank() const { return threadIdx.x & static_cast<unsigned>(size() - 1); }
  __host__ __device__ Index size() const { return Threads == warp_threads ? members : Threads; }

  template <class T>
  __device__ T sum(T value) const {
    return reduce(value, Add{});
  }
  __device__ float max(float value) const { return reduce(value, Larger{}); }

 private:
  template <class T, class Combine>
  __device__ T reduce(T value, Combine combine) const {
    if constexpr (Threads == warp_threads) {
      const unsigned own = ~0U >> (warp_threads - members) << (threadIdx.x % warp_threads - rank());
      __syncwarp(own);
      for (int lanes = warp_threads / 2; lanes > 0; lanes /= 2) {
        if (lanes < members) value = combine(value, __shfl_xor_sync(own, value, lanes));
      }
      return value;
    } else {
      using Reduce = cub::BlockReduce<T, Threads>;
      __shared__ typename Reduce::TempStorage storage;
      __shared__ T result;
      // The next call overwrites `result` only after CUB's own barrier, by when all have read it.
      value = Reduce(storage).Reduce(value, combine);
      if (threadIdx.x == 0) result = value;
      __syncthreads();
      return result;
    }
  }
};

inline constexpr int element_block_threads = 256;

template <class F>
__global__ void __launch_bounds__(element_block_threads)
    for_each_kernel(Index first, Index end, const __grid_constant__ F f) {
  const Index i = first + Index{blockIdx.x} * element_block_threads + threadIdx.x;
  if (i < end) f(i);
}

template <class Team, class F>
struct TeamWork {
  Team team;
  F f;
};

template <class F>
concept OnePackEach = requires { F::one_pack_each; };

template <class F>
concept FitsAWarp = requires { F::fits_a_warp; };

/// With one pack each, it takes `widest_team` threads on a multiprocessor to keep the memory busy.
template <class Team, class F>
__global__ void __launch_bounds__(Team::block_threads, OnePackEach<F> ? widest_team / Team::block_threads : 0)
    for_each_row_kernel(Index first, Index end, const __grid_constant__ TeamWork<Team, F> work) {
  Team team = work.team;
  const int shift = __ffs(static_cast<int>(team.size())) - 1;
  const Index row = first + (Index{blockIdx.x} * Team::block_threads >> shift) + (threadIdx.x >> shift);
  if (row < end) work.f(team, row);
}

/// Covers `items` with as many grids as it takes, which spares the kernels a loop and its registers.
template <class F>
void launch(cudaStream_t stream, void (*kernel)(Index, Index, F), int threads, int items_per_block,
            Index items, const F& f) {
  const Index items_per_grid = Index{std::numeric_limits<int>::max()} * items_per_block;
  for (Index first = 0; first < items; first += items_per_grid) {
    const Index end = lesser(items, first + items_per_grid);
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>(ceil_div(end - first, items_per_block)));
    config.blockDim = dim3(static_cast<unsigned>(threads));
    config.stream = stream;
    check_cuda(cudaLaunchKernelEx(&config, kernel, first, end, f), "launching the kernel ", typeid(F).name());
  }
}

template <class F>
void launch_for_each(cudaStream_t stream, Index n, const F& f) {
  launch(stream, for_each_kernel<F>, element_block_threads, element_block_threads, n, f);
}

template <int Threads, class F>
void launch_teams(cudaStream_t stream, Index rows, const F& f, int members = Threads) {
  using Team = CudaTeam<Threads>;
  const TeamWork<Team, F> work{{members}, f};
  launch(stream, for_each_row_kernel<Team, F>, Team::block_threads, work.team.per_block(), rows, work);
}

/// Ops read a row more than once. A team is large enough that the rows in flight on a multiprocessor stay in
/// its cache, and small enough that each member has several packs between barriers.
/// A kernel that needs many registers for a pack asks instead for a member for each. One that
/// suits only one size of team names its `team_size`, and is then compiled only for that. One whose rows
/// never exceed 1024 elements says `fits_a_warp`, and is compiled only for such rows.
template <class F>
void launch_for_each_row(cudaStream_t stream, Index rows, Index cols, const F& f) {
  if constexpr (requires { F::team_size; }) {
    launch_teams<F::team_size>(stream, rows, f);
  } else if constexpr (OnePackEach<F>) {
    const auto members = static_cast<int>(
        std::bit_ceil(static_cast<unsigned>(lesser(ceil_div(cols, pack_size), widest_team))));
    if (members <= warp_threads) {
      launch_teams<warp_threads>(stream, rows, f, members);
    } else if (members <= 128) {
      launch_teams<128>(stream, rows, f);
    } else if (members == 256) {
      launch_teams<256>(stream, rows, f);
    } else if (members == 512) {
      launch_teams<512>(stream, rows, f);
    } else {
      launch_teams<widest_team>(stream, rows, f);
    }
  } else if (cols <= 1024 || FitsAWarp<F>) {
    launch_teams<warp_threads>(stream, rows, f, cols <= 128 ? 4 : warp_threads);
  } else if constexpr (!FitsAWarp<F>) {
    if (cols <= 6144) {
      launch_teams<128>(stream, rows, f);
    } else {
      launch_teams<512>(stream, rows, f);
    }
  }
}

}  // namespace megatrain::detail
