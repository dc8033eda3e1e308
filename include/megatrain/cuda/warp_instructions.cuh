// The instructions of Ampere and later GPUs that fused kernels are made of, with one function for each.
// warp_tiles.cuh builds on them. All lanes of a warp must call those whose names start with `warp_`.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace megatrain::detail {

/// Begins to copy 16 aligned bytes from global to shared memory. Unless `present`, it reads nothing and
/// writes zeros. The L2 cache fetches the whole line, because other threads soon ask for the rest of it.
__device__ inline void begin_copy(void* to, const void* from, bool present = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                   static_cast<std::uint32_t>(__cvta_generic_to_shared(to))),
               "l"(from), "r"(present ? 16 : 0)
               : "memory");
}

/// Makes a group of the copies that this thread has begun since the last call.
__device__ inline void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all of this thread's groups of copies but the last `Pending`.
template <int Pending>
__device__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Reads 16 aligned bytes that the kernel does not write. Unless `present`, it reads nothing and returns
/// zeros. It does not branch, so the loads behind it can start before it ends.
__device__ inline uint4 load_or_zeros(const void* from, bool present) {
  uint4 words{};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "l"(from), "r"(static_cast<int>(present)));
  return words;
}

/// Asks the L2 cache to fetch the line of 128 bytes that an address lies in.
__device__ inline void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The next three are exact to about 2^-22 for moderate arguments, which is far finer than bf16. They flush
// subnormal numbers to zero, and so take half the instructions of CUDA's own fast functions.

__device__ inline float fast_exp(float x) {
  constexpr float log2_of_e = 1.44269504F;
  float result = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(log2_of_e * x));
  return result;
}

__device__ inline float fast_inverse(float x) {
  float result = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline float fast_inverse_root(float x) {
  float result = 0;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// Rounds two numbers to bf16. The first becomes the lower half of the result.
__device__ inline std::uint32_t round_pair(float first, float second) {
  std::uint32_t pair = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

/// Loads four matrices of 8 x 8 from shared memory. Lane l names row l % 8 of matrix l / 8. Of each matrix,
/// or of its transpose, it gets the elements 2 (l % 4) and 2 (l % 4) + 1 of row l / 4.
template <bool Transposes>
__device__ void warp_load_quarters(std::uint32_t (&pairs)[4], const void* row) {
  const auto address = static_cast<std::uint32_t>(__cvta_generic_to_shared(row));
  if constexpr (Transposes) {  // NOLINT(bugprone-branch-clone): the check does not compare instructions.
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
  }
}

/// Transposes a matrix of 8 x 8, of which each lane has a pair as above.
__device__ inline std::uint32_t warp_transpose_quarter(std::uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// Adds the product of `left`, of 16 x 16, and a matrix of 16 x 8 to the four `sums` that each lane has. The
/// last two arguments are the upper and the lower half of that matrix, each transposed.
__device__ inline void warp_multiply_add(float* sums, const std::uint32_t (&left)[4], std::uint32_t upper,
                                         std::uint32_t lower) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(upper), "r"(lower));
}

/// Adds the product of a matrix of 16 x 32 and the transpose of one of 8 x 32 to the same four `sums`. Lane l
/// has pack l % 4 of three rows: l / 4 and l / 4 + 8 of the first matrix, and l / 4 of the second.
__device__ inline void warp_multiply_add_packs(float* sums, uint4 upper, uint4 lower, uint4 right) {
  const std::uint32_t front[4] = {upper.x, lower.x, upper.y, lower.y};
  const std::uint32_t back[4] = {upper.z, lower.z, upper.w, lower.w};
  warp_multiply_add(sums, front, right.x, right.y);
  warp_multiply_add(sums, back, right.z, right.w);
}

}  // namespace megatrain::detail
