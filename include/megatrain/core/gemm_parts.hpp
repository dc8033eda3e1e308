// Tensor cores take rows of whole multiples of 16 bytes, and a vocabulary of 50,257 has none. Such a product
// goes as a large aligned part and a sliver.
#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "megatrain/core/gemm.hpp"

namespace megatrain::detail {

/// Some of an operand's rows, or its columns, as the product sees them.
inline Operand part_of(Operand m, bool of_rows, Index first, Index size) {
  if (m.empty()) return m;
  const bool stored_rows = of_rows != m.transpose;
  m.data = static_cast<const std::byte*>(m.data) + first * (stored_rows ? m.stride : 1) * size_of(m.type);
  (stored_rows ? m.rows : m.cols) = size;
  return m;
}

/// The two parts, to be run in order; or nothing, if the product is best left whole. A sum is divided only
/// where its result is fp32, so that it is still rounded once.
inline std::optional<std::array<Gemm, 2>> aligned_parts(const Gemm& g) {
  constexpr Index unit = 8;
  constexpr Index least = 1024;
  if (g.batch != 1 || g.a.type != DType::bf16 || (g.a.stride | g.b.stride | g.out.stride) % unit != 0)
    return {};
  const auto is_odd = [&](Index size) { return size >= least && size % unit != 0; };
  const auto cut = [&](Index size, auto narrow) {
    std::array parts{g, g};
    narrow(parts[0], 0, size - size % unit);
    narrow(parts[1], size - size % unit, size % unit);
    return parts;
  };
  if (is_odd(g.out.cols)) {
    return cut(g.out.cols, [](Gemm& part, Index first, Index size) {
      for (Operand* m : {&part.out, &part.b, &part.addend, &part.bias}) *m = part_of(*m, false, first, size);
    });
  }
  if (is_odd(g.out.rows) && g.a.transpose) {
    return cut(g.out.rows, [](Gemm& part, Index first, Index size) {
      for (Operand* m : {&part.out, &part.a, &part.addend}) *m = part_of(*m, true, first, size);
    });
  }
  if (!is_odd(g.a.width()) || g.out.type != DType::fp32 || (g.a.transpose && !g.b.transpose)) return {};
  return cut(g.a.width(), [](Gemm& part, Index first, Index size) {
    part.a = part_of(part.a, false, first, size);
    part.b = part_of(part.b, true, first, size);
    if (first > 0) part.addend = part.out, part.bias = {};
  });
}

}  // namespace megatrain::detail
