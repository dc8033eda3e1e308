// y = x W^T + addend + bias, for a large W and a few rows of x, as in a decoding step of a few sequences.
//
// Its time is that of reading W, which goes straight into registers. A thread block takes 16 rows of W, and
// its warps share out their columns. So all multiprocessors read, and no second kernel adds up partial sums.
// Tensor cores compute y^T = W x^T, and take the terms of each sum in the order in which they are loaded.
#pragma once

#include "megatrain/core/gemm.hpp"
#include "megatrain/core/pack.hpp"
#include "megatrain/cuda/fused_launch.cuh"
#include "megatrain/cuda/warp_lanes.cuh"

namespace megatrain::detail {

struct SkinnyGemm {
  static constexpr int most_rows = 8;
  /// With fewer outputs, too few blocks would read W. With fewer inputs, some warps would have no columns.
  static constexpr int fewest_outputs = 2048;
  static constexpr int fewest_inputs = 1024;

  Gemm gemm;

  /// Whether the product has such a shape, and the kernel can read its factors in aligned packs.
  static bool suits(const Gemm& g) {
    return g.batch == 1 && g.out.rows >= 1 && g.out.rows <= most_rows && g.out.cols >= fewest_outputs &&
           g.a.cols >= fewest_inputs && g.a.type == DType::bf16 && !g.a.transpose && g.b.transpose &&
           is_whole(matrix_of<bf16>(g.a)) && is_whole(matrix_of<bf16>(g.b));
  }
};

template <int Warps>
class SkinnyGemmBlock {
 public:
  static constexpr int threads = 32 * Warps;
  static constexpr int blocks_per_multiprocessor = 24 / Warps;
  static constexpr int outputs = 16;  // These are rows of W, and columns of y.

  struct Shared {
    float sums[Warps][SkinnyGemm::most_rows][outputs + 4];  // The padding spreads the rows over the banks.
  };

  static Index count(const SkinnyGemm& call) { return ceil_div(call.gemm.out.cols, outputs); }

  __device__ SkinnyGemmBlock(const SkinnyGemm& call, Shared& shared)
      : gemm_(call.gemm), shared_(shared), first_output_(Index{blockIdx.x} * outputs) {}

  __device__ void run() const {
    multiply();
    __syncthreads();
    write();
  }

 private:
  /// Leaves each warp's sums in shared memory. Four neighbouring lanes are a quad, which reads one row of x,
  /// and two rows of W that are eight apart.
  __device__ void multiply() const {
    constexpr int stretches = 4;  // A warp has so many loads of 32 columns in flight for each row.
    const Operand& x = gemm_.a;
    const Operand& weights = gemm_.b;
    const int warp = own_warp();
    const int quad = own_lane() / 4;
    const int member = own_lane() % 4;
    const auto cols = static_cast<int>(x.cols);
    const bf16* const input = static_cast<const bf16*>(x.data) + quad * x.stride;
    const bf16* const upper_row =
        static_cast<const bf16*>(weights.data) + (first_output_ + quad) * weights.stride;
    const bf16* const lower_row = upper_row + 8 * weights.stride;
    const bool has_input = quad < x.rows;
    const bool has_upper = first_output_ + quad < weights.rows;
    const bool has_lower = first_output_ + quad + 8 < weights.rows;

    float sums[4] = {};
    for (int first_col = warp * stretches * 32; first_col < cols; first_col += Warps * stretches * 32) {
      uint4 upper[stretches];
      uint4 lower[stretches];
      uint4 inputs[stretches];
#pragma unroll
      for (int i = 0; i < stretches; ++i) {
        const int col = first_col + 32 * i + pack_size * member;
        upper[i] = load_or_zeros(upper_row + col, has_upper && col < cols);
        lower[i] = load_or_zeros(lower_row + col, has_lower && col < cols);
        inputs[i] = load_or_zeros(input + col, has_input && col < cols);
      }
#pragma unroll
      for (int i = 0; i < stretches; ++i) warp_multiply_add_packs(sums, upper[i], lower[i], inputs[i]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) shared_.sums[warp][2 * member + i % 2][quad + 8 * (i / 2)] = sums[i];
  }

  /// Returns zero for an absent operand.
  __device__ static float element(const Operand& m, Index row, Index col) {
    if (m.rows == 0 || m.cols == 0) return 0;
    const Index offset = row * m.stride + col;
    return m.type == DType::fp32 ? static_cast<const float*>(m.data)[offset]
                                 : static_cast<float>(static_cast<const bf16*>(m.data)[offset]);
  }

  /// One thread adds up the warps' sums for each element of y, in a fixed order.
  __device__ void write() const {
    const int row = own_thread() / outputs;
    const int own_output = own_thread() % outputs;
    const Index col = first_output_ + own_output;
    if (row >= gemm_.out.rows || col >= gemm_.out.cols) return;
    float sum = element(gemm_.addend, row, col) + element(gemm_.bias, 0, col);
    for (const auto& of_warp : shared_.sums) sum += of_warp[row][own_output];
    void* const out = const_cast<void*>(gemm_.out.data);
    if (gemm_.out.type == DType::fp32) {
      static_cast<float*>(out)[row * gemm_.out.stride + col] = sum;
    } else {
      static_cast<bf16*>(out)[row * gemm_.out.stride + col] = bf16(sum);
    }
  }

  const Gemm& gemm_;
  Shared& shared_;
  Index first_output_;
};

template <>
struct FusedBlockFor<SkinnyGemm> {
  using Type = SkinnyGemmBlock<8>;
};

}  // namespace megatrain::detail
