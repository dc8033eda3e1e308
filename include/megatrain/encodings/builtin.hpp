// All encodings that come with the library. docs/quantized.md describes them.
#pragma once

#include <array>
#include <string_view>

#include "megatrain/encodings/fp8.hpp"
#include "megatrain/encodings/int4.hpp"
#include "megatrain/encodings/lossless.hpp"
#include "megatrain/encodings/mxfp4.hpp"
#include "megatrain/encodings/nf4.hpp"
#include "megatrain/encodings/nvfp4.hpp"
#include "megatrain/memory/expansion.hpp"
#include "megatrain/memory/tuning.hpp"

namespace megatrain {

/// Compiles the kernels of all built-in encodings, for a program that reads folders in any format.
template <Backend B, Scalar T>
Expanders builtin_expanders() {
  return expanders_for<B, T, Fp8Encoding, Int4Encoding, Mxfp4Encoding, Nvfp4Encoding, Nf4Encoding,
                       NestedNf4Encoding, LosslessEncoding>();
}

/// The formats to which plain weights can be rounded while they load.
inline constexpr std::array<std::string_view, 5> frozen_format_names{"lossless", "fp8", "int4", "nf4",
                                                                     "mxfp4"};

/// The `Tuning::encoding` for one of the `frozen_format_names`, as the command's `--frozen-format` means it.
/// Decoded values are rounded to the compute type `type`, so what a store reads back and an export
/// merges into is exactly what the layers computed with.
inline EncodingChoice frozen_format(std::string_view name, DType type = DType::bf16) {
  const FloatType product = type == DType::bf16 ? FloatType::bf16 : FloatType::fp32;
  if (name == "fp8") return block_matrices_in(Fp8Encoding{.product = product});
  if (name == "int4") return block_matrices_in(Int4Encoding{.product = product});
  if (name == "nf4") return block_matrices_in(Nf4Encoding{.product = product});
  if (name == "mxfp4") return block_matrices_in(Mxfp4Encoding{});
  detail::require(name == "lossless", "there is no frozen format '", name,
                  "'; there are lossless, fp8, int4, nf4 and mxfp4");
  // It costs no accuracy, so the head and the routers take it too.
  return [lossless = AnyEncoding(LosslessEncoding{})](const Param& matrix) {
    return matrix.projection ? lossless : AnyEncoding();
  };
}

}  // namespace megatrain
