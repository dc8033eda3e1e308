// The kernel that expands encoded matrices. It is written once, for every encoding and both backends.
//
// It is bound by memory: for each element it reads half a byte to a byte and a half, and writes two. A thread
// expands a square of 8 rows and 8 columns. That gives it 8 independent loads to wait for at once, spreads
// the cost of finding its place over 64 elements, and lets it transpose in registers. Each store of bf16 has
// 16 bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "megatrain/memory/param.hpp"

namespace megatrain::detail {

/// Encoded matrices of one shape that lie at equal distances in their group. Offsets and strides count bytes
/// in the stored group, and elements in the expanded one.
struct MatrixRun {
  EncodedShape shape{};
  Index matrices = 1;
  Index stored_offset = 0;
  Index stored_stride = 0;
  Index expanded_offset = 0;
  Index expanded_stride = 0;
};

/// Gives each thread its square. In an ordinary matrix, threads go along the rows of squares, so a warp reads
/// and writes consecutive memory.
///
/// A transposed matrix is read along its rows and written along its columns. There a warp takes a patch of 4
/// squares across and 8 down, so that each of its stores fills lines of 128 bytes. Four patches lie side by
/// side in a strip, and the warps go down one strip after another. On an H200, patches of 2 or 8 across were
/// 14 to 18% slower.
///
/// It counts in 32 bits, since a GPU divides those several times faster. That reaches 2^38 elements.
class SquareGrid {
 public:
  struct Square {
    Index matrix;
    Index row;
    Index col;
  };

  explicit SquareGrid(const MatrixRun& run) : transposed_(run.shape.transposed) {
    const Index across = ceil_div(run.shape.cols, pack_size);
    const Index down = ceil_div(run.shape.rows, pack_size);
    const Index per_line = transposed_ ? strip_width * round_up(down, patch_height) : across;
    const Index per_matrix = per_line * (transposed_ ? ceil_div(across, strip_width) : down);
    size_ = per_matrix * run.matrices;
    require(size_ <= std::numeric_limits<std::uint32_t>::max(), "an encoded group cannot have ", run.matrices,
            " matrices of ", run.shape.rows, "x", run.shape.cols);
    per_line_ = static_cast<std::uint32_t>(per_line);
    per_matrix_ = static_cast<std::uint32_t>(per_matrix);
  }

  [[nodiscard]] Index size() const { return size_; }

  /// The square may lie outside its matrix, where a patch or a strip reaches over the edge.
  MEGATRAIN_HOST_DEVICE Square operator[](Index thread) const {
    const auto number = static_cast<std::uint32_t>(thread);
    const std::uint32_t matrix = number / per_matrix_;
    const std::uint32_t line = number % per_matrix_ / per_line_;
    const std::uint32_t in_line = number % per_matrix_ % per_line_;
    if (!transposed_) return {matrix, Index{line} * pack_size, Index{in_line} * pack_size};

    constexpr std::uint32_t patches_across = strip_width / patch_width;
    const std::uint32_t patch = in_line / (patch_width * patch_height);
    const std::uint32_t in_patch = in_line % (patch_width * patch_height);
    const std::uint32_t down = patch / patches_across * patch_height + in_patch / patch_width;
    const std::uint32_t across =
        line * strip_width + patch % patches_across * patch_width + in_patch % patch_width;
    return {matrix, Index{down} * pack_size, Index{across} * pack_size};
  }

 private:
  // All of these count squares.
  static constexpr std::uint32_t patch_width = 4;
  static constexpr std::uint32_t patch_height = 8;
  static constexpr std::uint32_t strip_width = 16;

  bool transposed_;
  Index size_ = 0;
  std::uint32_t per_line_ = 0;  // A line is a row of squares, or in a transposed matrix a strip.
  std::uint32_t per_matrix_ = 0;
};

template <Encoding E, Scalar T>
struct ExpandMatrices {
  E encoding;
  MatrixRun run;
  SquareGrid grid;
  const std::byte* stored;  // These two point at the run's first matrix.
  T* expanded;
  Index bytes_per_1024;  // The stored bytes of 1,024 elements, rounded down.
  bool has_whole_packs;  // The matrices' rows are whole packs, and each expanded row is aligned to one.

  MEGATRAIN_HOST_DEVICE void operator()(Index thread) const {
    const EncodedShape& shape = run.shape;
    const SquareGrid::Square square = grid[thread];
    if (square.row >= shape.rows || square.col >= shape.cols) return;
    const std::byte* from = stored + square.matrix * run.stored_stride + square.row * shape.row_bytes;
    const Index corner =
        shape.transposed ? square.col * shape.rows + square.row : square.row * shape.cols + square.col;
    T* to = expanded + square.matrix * run.expanded_stride + corner;

    // An fp32 model spends next to none of its time here, so it does without the fast path's compile time.
    if constexpr (std::same_as<T, bf16>) {
      if (has_whole_packs && square.row + pack_size <= shape.rows) {
        // A GPU starts no load ahead of a branch, so the rounding is chosen out here, and not for each row.
        // Rounding a product to bf16 is what `narrowed` does anyway.
        if (product_type(encoding) == FloatType::fp16) {
          expand_whole(from, to, square.col, FloatType::fp16);
        } else {
          expand_whole(from, to, square.col, FloatType::fp32);
        }
        return;
      }
    }
    expand_singly(from, to, square);
  }

 private:
  MEGATRAIN_HOST_DEVICE void expand_whole(const std::byte* from, T* to, Index col, FloatType product) const {
    // This changes no value. It tells the compiler to drop what `decode` does for other widths.
    const Index cols = run.shape.cols & ~Index{pack_size - 1};
    prefetch_rows(from, col);
    Pack<T> rows[pack_size];
    MEGATRAIN_DETAIL_UNROLL
    for (int i = 0; i < pack_size; ++i)
      rows[i] = narrowed(rounded_to(product, encoding.decode(from + i * run.shape.row_bytes, cols, col)));

    if (!run.shape.transposed) {
      MEGATRAIN_DETAIL_UNROLL
      for (int i = 0; i < pack_size; ++i) write_pack<true>(to + i * cols, pack_size, rows[i]);
      return;
    }
    MEGATRAIN_DETAIL_UNROLL
    for (int j = 0; j < pack_size; ++j) {
      Pack<T> column;
      for (int i = 0; i < pack_size; ++i) column[i] = rows[i][j];
      write_pack<true>(to + j * run.shape.rows, pack_size, column);
    }
  }

  /// If `decode` has a branch, the 8 rows are loaded one after another. So a thread first asks the L2 cache
  /// for its share of each row's bytes. With its neighbours it covers the rows, whatever the format.
  MEGATRAIN_HOST_DEVICE void prefetch_rows([[maybe_unused]] const std::byte* from,
                                           [[maybe_unused]] Index col) const {
#ifdef __CUDA_ARCH__
    const std::byte* const share = from + (col * bytes_per_1024 >> 10);
    MEGATRAIN_DETAIL_UNROLL
    for (int i = 0; i < pack_size; ++i)
      asm volatile(
          "prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(share + i * run.shape.row_bytes)));
#endif
  }

  /// Writes element by element, which also suits a square that is cut off or not aligned.
  MEGATRAIN_HOST_DEVICE void expand_singly(const std::byte* from, T* to,
                                           const SquareGrid::Square& square) const {
    const EncodedShape& shape = run.shape;
    const Index row_step = shape.transposed ? 1 : shape.cols;
    const Index col_step = shape.transposed ? shape.rows : 1;
    const Index rows = lesser<Index>(pack_size, shape.rows - square.row);
    MEGATRAIN_DETAIL_NO_UNROLL
    for (Index i = 0; i < rows; ++i) {
      const Pack<> decoded = encoding.decode(from + i * shape.row_bytes, shape.cols, square.col);
      const Pack<T> values = narrowed(rounded_to(product_type(encoding), decoded));
      MEGATRAIN_DETAIL_UNROLL
      for (int j = 0; j < pack_size; ++j) {
        if (square.col + j < shape.cols) to[i * row_step + j * col_step] = values[j];
      }
    }
  }

  /// Rounds to `T`, with ties to even.
  MEGATRAIN_HOST_DEVICE static Pack<T> narrowed(const Pack<>& values) {
    if constexpr (std::same_as<T, float>) {
      return values;
    } else {
      Pack<std::uint32_t, pack_size / 2> pairs;
      for (int i = 0; i < pack_size; i += 2) pairs[i / 2] = narrowed_pair(values[i], values[i + 1]);
      return bit_cast<Pack<T>>(pairs);
    }
  }

  MEGATRAIN_HOST_DEVICE static std::uint32_t narrowed_pair(float low, float high) {
    if constexpr (LosslessFormat<E>) {
      // The values are bf16 already, and a conversion would change the bits of a NaN.
      return bit_cast<std::uint32_t>(low) >> 16U | (bit_cast<std::uint32_t>(high) & 0xFFFF0000U);
    } else {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
      std::uint32_t pair;
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
      return pair;
#else
      return std::uint32_t{bf16(low).bits} | std::uint32_t{bf16(high).bits} << 16U;
#endif
    }
  }
};

/// An `Expander` points at this function. `stored` and `expanded` are the starts of the group.
template <class Stream, Scalar T, Encoding E>
void launch_expansion(void* stream, const void* encoding, const MatrixRun& run, const std::byte* stored,
                      std::byte* expanded) {
  T* const first = reinterpret_cast<T*>(expanded) + run.expanded_offset;
  const Index expanded_cols = run.shape.transposed ? run.shape.rows : run.shape.cols;
  const bool has_whole_packs = run.shape.cols % pack_size == 0 && run.expanded_stride % pack_size == 0 &&
                               is_whole(Matrix<T>(first, 1, expanded_cols));
  const ExpandMatrices<E, T> kernel{.encoding = *static_cast<const E*>(encoding),
                                    .run = run,
                                    .grid = SquareGrid(run),
                                    .stored = stored + run.stored_offset,
                                    .expanded = first,
                                    .bytes_per_1024 = 1024 * run.shape.row_bytes / run.shape.cols,
                                    .has_whole_packs = has_whole_packs};
  static_cast<Stream*>(stream)->for_each(kernel.grid.size(), kernel);
}

}  // namespace megatrain::detail
