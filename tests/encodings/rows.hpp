// What the tests of encodings share: rows of bytes, and matrices that are declared with an encoding.
#pragma once

#include <doctest/doctest.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/encodings/builtin.hpp"
#include "support/numbers.hpp"

namespace megatrain::test {

inline std::vector<std::byte> random_bytes(Index size, std::uint64_t seed, Index bound = 256) {
  std::vector<std::byte> bytes;
  for (Index i = 0; i < size; ++i) bytes.push_back(static_cast<std::byte>(Random(seed).below(i, bound)));
  return bytes;
}

inline std::vector<std::byte> zeroed_rows(const AnyEncoding& encoding, Index cols, Index rows = 1) {
  return std::vector<std::byte>(static_cast<std::size_t>(rows * encoding.row_bytes(cols)));
}

inline std::vector<std::byte> encoded_rows(const AnyEncoding& encoding, const std::vector<float>& values,
                                           Index cols) {
  std::vector<std::byte> rows = zeroed_rows(encoding, cols, detail::count(values) / cols);
  REQUIRE(encoding.encode(view_of(values), cols, rows.data()));
  return rows;
}

inline std::vector<float> decoded_rows(const AnyEncoding& encoding, const std::vector<std::byte>& bytes,
                                       Index cols) {
  const Index row_bytes = encoding.row_bytes(cols);
  const Index rows = detail::count(bytes) / row_bytes;
  std::vector<float> values(static_cast<std::size_t>(rows * cols));
  for (Index row = 0; row < rows; ++row)
    encoding.decode(bytes.data() + row * row_bytes, cols, 0, view_of(values).slice(row * cols, cols));
  return values;
}

inline std::vector<float> round_trip(const AnyEncoding& encoding, const std::vector<float>& values,
                                     Index cols) {
  return decoded_rows(encoding, encoded_rows(encoding, values, cols), cols);
}

/// Unlike the floats, their bits tell the two zeros apart, and a NaN equals itself.
inline std::vector<std::uint32_t> float_bits(const std::vector<float>& values) {
  std::vector<std::uint32_t> bits;
  for (const float value : values) bits.push_back(std::bit_cast<std::uint32_t>(value));
  return bits;
}

/// All 65,536 bf16 values, in the order of their bits.
inline std::vector<float> every_bf16() {
  std::vector<float> values;
  for (std::uint32_t bits = 0; bits <= 0xFFFFU; ++bits) values.push_back(std::bit_cast<float>(bits << 16U));
  return values;
}

/// A frozen weight of a `Linear`.
inline Param encoded_matrix(std::string name, Index outputs, Index inputs, const AnyEncoding& encoding,
                            bool transposed = false) {
  return {.name = std::move(name),
          .shape = {transposed ? inputs : outputs, transposed ? outputs : inputs},
          .init = Init::normal(0.02F),
          .group = {.frozen = true, .encoding = encoding},
          .projection = Projection{.transposed = transposed}};
}

/// nf4 with a table of scales that is not bitsandbytes' own, and with short ranges of nested scales.
inline NestedNf4Encoding small_nested_nf4() {
  NestedNf4Encoding nested{.block = 16, .nested_block = 8};
  for (int i = 0; i < 256; ++i) nested.scale_values[i] = 2 * Random(7).uniform(i) - 1;
  return nested;
}

}  // namespace megatrain::test
