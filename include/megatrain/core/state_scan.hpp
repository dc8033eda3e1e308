// A chain of small products through a running state, which a backend may do in one kernel. For each chunk:
//
//   noted = state        Y = solver (start + probe noted)        state = kept state + writer^T written
//
// Y is the last rows of `written`. Each factor is rounded to the operands' type, and the state stays in fp32.
// Backwards, the last chunk comes first, `solver` is transposed, and `written` has as many rows again before
// Y.
#pragma once

#include "megatrain/core/gemm.hpp"

namespace megatrain::detail {

/// The operands are batches of `chunks` times `chains` matrices, ordered by chunk, with no gaps between rows
/// of whole packs.
struct StateScan {
  Index chunks;
  Index chains;
  Matrix<float> state;  // The chains' states, one below the other.
  const float* kept;
  Operand noted;
  Operand start;
  Operand probe;
  Operand solver;
  Operand writer;
  Operand written;
};

}  // namespace megatrain::detail
