// A `StateScan` in one kernel, for states of 128 x 128 and chunks of 64 in bf16. A block follows one chain.
// The state's columns never meet, so each warp takes 16 of them, and keeps them in its registers throughout.
//
// It holds all its matrices transposed. A tensor core's result then has the layout of its next left factor,
// and the right factors, which all warps share, come from shared memory.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <cstdint>

#include "megatrain/core/state_scan.hpp"
#include "megatrain/cuda/launch.cuh"

namespace megatrain::detail {

inline constexpr int scan_side = 128, scan_chunk = 64, scan_threads = scan_side / 16 * warp_threads;

/// A chunk's rows in shared memory, padded so that eight of them lie in different banks.
template <int Cols>
struct SharedRows {
  alignas(16) std::uint16_t at[scan_chunk][Cols + pack_size];

  /// Only begins the copy.
  __device__ void fetch(const bf16* from) {
    for (int i = static_cast<int>(threadIdx.x) * pack_size; i < scan_chunk * Cols;
         i += scan_threads * pack_size)
      __pipeline_memcpy_async(&at[i / Cols][i % Cols], from + i, 16);
    __pipeline_commit();
  }
};

/// A warp's 16 columns of a matrix of `Rows` x 128, in tiles of 8 rows. Which column a tensor core takes for
/// which is free to choose: a lane gets four neighbours once a tile has been turned round.
template <int Rows>
struct WarpColumns {
  static constexpr int tiles = Rows / 8;

  float sums[tiles][4];

  /// Calls `f(sum, index)` with each of this lane's sums and its place in the matrix.
  template <class F>
  __device__ void each(F f) {
    const int lane = own_lane();
    const int col = first_col() + lane / 8 * 4 + lane / 4 % 2;
#pragma unroll
    for (int n = 0; n < tiles * 4; ++n)
      f(sums[n / 4][n % 4], (n / 4 * 8 + lane % 4 * 2 + n % 2) * scan_side + col + (n & 2));
  }

  __device__ void load(const bf16* from) {
#pragma unroll
    for (int n = 0; n < tiles; ++n) {
      const uint2 words = *reinterpret_cast<const uint2*>(from + turned_place(n));
      const std::uint32_t low = turned(words.x);
      const std::uint32_t high = turned(words.y);
      sums[n][0] = __uint_as_float(low << 16U), sums[n][1] = __uint_as_float(low & 0xFFFF0000U);
      sums[n][2] = __uint_as_float(high << 16U), sums[n][3] = __uint_as_float(high & 0xFFFF0000U);
    }
  }

  __device__ void store(bf16* to) const {
#pragma unroll
    for (int n = 0; n < tiles; ++n)
      *reinterpret_cast<uint2*>(to + turned_place(n)) = {turned(rounded(n, 0)), turned(rounded(n, 1))};
  }

  /// Adds `m` times `x`, or with `Transposed` the transpose of `m` times `x`.
  template <bool Transposed, int Cols, int Depth>
  __device__ void add_product([[maybe_unused]] const SharedRows<Cols>& m,
                              [[maybe_unused]] const WarpColumns<Depth>& x) {
#if __CUDA_ARCH__ >= 800
    const int lane = own_lane(), deeper = lane & 8, further = lane / 16 * 8;
#pragma unroll
    for (int k = 0; k < Depth / 8; k += 2) {
      const std::uint32_t a[] = {x.rounded(k, 0), x.rounded(k, 1), x.rounded(k + 1, 0), x.rounded(k + 1, 1)};
#pragma unroll
      for (int n = 0; n < tiles; n += 2) {
        const auto row = static_cast<std::uint32_t>(
            __cvta_generic_to_shared(Transposed ? &m.at[8 * k + deeper + lane % 8][8 * n + further]
                                                : &m.at[8 * n + further + lane % 8][8 * k + deeper]));
        std::uint32_t b[4];
        if constexpr (Transposed) {
          asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                       : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                       : "r"(row)
                       : "memory");
        } else {
          asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                       : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                       : "r"(row)
                       : "memory");
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          float (&c)[4] = sums[n + i];
          asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
              "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
              : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * i]), "r"(b[2 * i + 1]));
        }
      }
    }
#endif
  }

  [[nodiscard]] __device__ std::uint32_t rounded([[maybe_unused]] int tile, [[maybe_unused]] int half) const {
    std::uint32_t pair = 0;
#if __CUDA_ARCH__ >= 800
    asm volatile("cvt.rn.bf16x2.f32 %0, %1, %2;"
                 : "=r"(pair)
                 : "f"(sums[tile][2 * half + 1]), "f"(sums[tile][2 * half]));
#endif
    return pair;
  }

 private:
  __device__ static int own_lane() { return static_cast<int>(threadIdx.x % warp_threads); }
  __device__ static int first_col() { return static_cast<int>(threadIdx.x) / warp_threads * 16; }

  __device__ static int turned_place(int tile) {
    const int lane = own_lane();
    return (8 * tile + lane / 4) * scan_side + first_col() + lane % 4 * 4;
  }

  /// The warp transposes 8 x 8 elements, of which each lane has two.
  __device__ static std::uint32_t turned(std::uint32_t pair) {
#if __CUDA_ARCH__ >= 800
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
#endif
    return pair;
  }
};

template <bool Backwards>
__global__ void __launch_bounds__(scan_threads)
    state_scan_kernel(Index first, Index /*end*/, const __grid_constant__ StateScan s) {
  __shared__ SharedRows<scan_side> probe, writer;
  __shared__ SharedRows<scan_chunk> solver;
  const auto await_rows = [] {
    __pipeline_wait_prior(0);
    __syncthreads();
  };
  constexpr int before_y = Backwards ? scan_chunk * scan_side : 0;
  const Index chain = first + blockIdx.x;
  float* const own = s.state.data + chain * scan_side * scan_side;
  WarpColumns<scan_side> state;
  state.each([&](float& sum, int i) { sum = own[i]; });
  for (Index turn = 0; turn < s.chunks; ++turn) {
    const Index block = (Backwards ? s.chunks - 1 - turn : turn) * s.chains + chain;
    const auto at = [&](const Operand& m) {
      return static_cast<bf16*>(const_cast<void*>(m.data)) + block * m.batch_stride;
    };
    probe.fetch(at(s.probe));
    solver.fetch(at(s.solver));
    writer.fetch(at(s.writer) + before_y);
    const float kept = s.kept[block];
    WarpColumns<scan_chunk> x;
    WarpColumns<scan_chunk> y{};
    x.load(at(s.start));
    state.store(at(s.noted));
    await_rows();
    x.template add_product<false>(probe, state);
    if constexpr (Backwards) {  // The probe makes room for the writer's other rows.
      __syncthreads();
      probe.fetch(at(s.writer));
    }
    y.template add_product<Backwards>(solver, x);
    if constexpr (Backwards) x.load(at(s.written));
    y.store(at(s.written) + before_y);
    state.each([&](float& sum, int) { sum *= kept; });
    state.template add_product<true>(writer, y);
    if constexpr (Backwards) {
      await_rows();
      state.template add_product<true>(probe, x);
    }
    __syncthreads();
  }
  state.each([&](float sum, int i) { own[i] = sum; });
}

/// Returns false, and does nothing, for other shapes or in a program compiled for GPUs before Ampere.
template <bool Backwards>
bool launch_state_scan(cudaStream_t stream, const StateScan& s) {
  if (s.noted.type != DType::bf16 || s.noted.rows != scan_side || s.noted.cols != scan_side ||
      s.solver.rows != scan_chunk)
    return false;
  cudaFuncAttributes compiled{};  // Asked each time, as it differs between a process's GPUs.
  check_cuda(cudaFuncGetAttributes(&compiled, state_scan_kernel<Backwards>), "cudaFuncGetAttributes");
  if (compiled.ptxVersion < 80) return false;
  launch(stream, state_scan_kernel<Backwards>, scan_threads, 1, s.chains, s);
  return true;
}

}  // namespace megatrain::detail
