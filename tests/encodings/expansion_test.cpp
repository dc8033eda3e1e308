// The device's expansion against the host's decoding, which formats_test.cpp checks against the formulas.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "encodings/int8_rows.hpp"
#include "encodings/rows.hpp"
#include "megatrain/memory/encoded_source.hpp"
#include "support/backend.hpp"
#include "support/device.hpp"

namespace megatrain::test {
namespace {

AnyEncoding with_test_kernels(const AnyEncoding& encoding) {
  Expanders all = builtin_expanders<TestBackend, bf16>();
  for (const Expanders& more :
       {builtin_expanders<TestBackend, float>(), expanders_for<TestBackend, bf16, Int8Rows>()})
    all.insert(all.end(), more.begin(), more.end());
  return encoding.with_expanders(std::make_shared<const Expanders>(all));
}

/// Rounded normal values where the encoding has an encoder, and random codes elsewhere.
std::vector<std::byte> some_rows(const AnyEncoding& encoding, const EncodedShape& shape, std::uint64_t seed) {
  const Index size = shape.rows * shape.cols;
  std::vector<float> values = random_values(size, seed, 0.02F);
  // These become rare exponents and exceptions in lossless, and subnormal codes in fp8.
  for (Index i = 0; i < size; i += 53) view_of(values)[i] *= i % 5 == 0 ? 1e-9F : 1e-5F;
  if (encoding.can_encode()) return encoded_rows(encoding, values, shape.cols);

  std::vector<std::byte> rows = zeroed_rows(encoding, shape.cols, shape.rows);
  const std::vector<std::byte> codes = random_bytes(size, seed);
  const std::vector<std::byte> scales = random_bytes(size, seed + 1, 127);
  for (Index i = 0; i < shape.rows; ++i) {
    std::byte* const row = rows.data() + i * shape.row_bytes;
    const Index first = i * shape.cols;
    if (const auto* nested = encoding.get_if<NestedNf4Encoding>()) {
      const std::uint8_t* scale_codes = view_of(scales).as<const std::uint8_t>().data;
      nested->pack(codes.data(), scale_codes, values.data(), 0.03F, first, shape.cols, row);
    } else {
      Nvfp4Encoding::pack(codes.data() + first, scales.data() + first, 3.7F, shape.cols, row);
    }
  }
  return rows;
}

/// Expands a group whose matrices have these rows. Memory that the expansion leaves alone is 0xFF bytes.
template <Scalar T>
std::vector<float> expand_on_device(Device& d, const Layout& layout,
                                    const std::vector<std::vector<std::byte>>& rows) {
  const std::size_t group = layout.group_of(0);
  std::vector<std::byte> stored(static_cast<std::size_t>(layout.groups()[group].stored_bytes(dtype_of<T>)));
  for (std::size_t i = 0; i < rows.size(); ++i)
    std::ranges::copy(rows[i], stored.data() + layout.encoded_offset(i));
  const Matrix<T> expanded = d.unset<T>(1, layout.groups()[group].size);
  detail::Expansion(layout, group)
      .queue(d.stream, dtype_of<T>, d.vector(stored), expanded.flat().template as<std::byte>());
  return d.download(expanded);
}

/// The layout must have one group.
template <Scalar T>
void check_expansion(Device& d, const Layout& layout) {
  const AnyEncoding& encoding = layout.params()[0].group.encoding;
  INFO(encoding.name(), " into ", sizeof(T), " bytes");
  std::vector<std::vector<std::byte>> rows;
  std::vector<float> expected = d.download(d.unset<T>(1, layout.size()));
  for (std::size_t i = 0; i < layout.params().size(); ++i) {
    const EncodedShape shape = encoded_shape(layout.params()[i]);
    rows.push_back(some_rows(encoding, shape, i));
    const std::vector<float> values = decoded_rows(encoding, rows.back(), shape.cols);
    for (Index at = 0; at < detail::count(values); ++at) {
      const Index place = shape.transposed ? at % shape.cols * shape.rows + at / shape.cols : at;
      view_of(expected)[layout.offset(i) + place] = static_cast<float>(T(view_of(values)[at]));
    }
  }
  CHECK(float_bits(expand_on_device<T>(d, layout, rows)) == float_bits(expected));
}

/// Matrices that take every path of the kernel: whole squares, cut-off ones, odd widths, a start that is not
/// aligned, several strips, and runs of several matrices, each as it is and transposed.
Layout every_kind_of_matrix(const AnyEncoding& encoding) {
  std::vector<Param> params;
  const auto add = [&](Index outputs, Index inputs, bool transposed = false, bool joined = false) {
    params.push_back(encoded_matrix(std::to_string(params.size()), outputs, inputs, encoding, transposed));
    params.back().joined = joined;
  };
  for (int expert = 0; expert < 3; ++expert) {
    add(8, 128);
    add(12, 128, false, true);
    add(16, 72, true);
  }
  add(3, 7);
  add(9, 16, false, true);
  add(9, 150);
  add(12, 40, true);
  add(72, 136, true);
  add(16, 21, true);
  return Layout(params);
}

TEST_CASE("every encoding expands to the host's values, bit for bit") {
  Device d;
  const Int4Encoding awq{
      .group = 24, .scale_type = FloatType::fp16, .has_zero_points = true, .product = FloatType::fp16};
  for (const AnyEncoding& encoding : std::vector<AnyEncoding>{
           Fp8Encoding{}, Fp8Encoding{.block = 32, .product = FloatType::bf16}, Int4Encoding{}, awq,
           Int4Encoding{.group = 0, .scale_type = FloatType::fp32}, Mxfp4Encoding{}, Nvfp4Encoding{},
           Nvfp4Encoding{.divides = true}, Nf4Encoding{.product = FloatType::fp16}, small_nested_nf4(),
           LosslessEncoding{}}) {
    const Layout layout = every_kind_of_matrix(with_test_kernels(encoding));
    check_expansion<bf16>(d, layout);
    check_expansion<float>(d, layout);
  }
  check_expansion<bf16>(d, every_kind_of_matrix(with_test_kernels(Int8Rows{})));
}

TEST_CASE("lossless expands every bf16 value unchanged") {
  Device d;
  const AnyEncoding lossless = with_test_kernels(LosslessEncoding{});
  const Layout layout({encoded_matrix("all", 32, 2048, lossless)});
  const std::vector<float> values = every_bf16();
  CHECK(float_bits(expand_on_device<bf16>(d, layout, {encoded_rows(lossless, values, 2048)})) ==
        float_bits(values));
}

TEST_CASE("a segment of experts takes two launches, however many it has") {
  for (const bool transposed : {false, true}) {
    std::vector<Param> params;
    for (int expert = 0; expert < 64; ++expert) {
      const std::string name = std::to_string(expert);
      params.push_back(encoded_matrix(name + ".gate", 24, 40, Mxfp4Encoding{}, transposed));
      if (!transposed) {
        params.push_back(encoded_matrix(name + ".up", 24, 40, Mxfp4Encoding{}));
        params.back().joined = true;
      }
      params.push_back({.name = name + ".bias", .shape = {24}, .group = {.frozen = true}});
      params.push_back(encoded_matrix(name + ".down", 40, 24, Mxfp4Encoding{}, transposed));
    }
    const Layout layout(params);
    CHECK(detail::Expansion(layout, 0).launches() == 0);
    CHECK(detail::Expansion(layout, 1).launches() == 2);
    CHECK(detail::Expansion(layout.part(1), 0).launches() == 2);
  }
}

TEST_CASE("an encoding without its kernel is refused by name") {
  const auto require_kernel = [](const AnyEncoding& encoding, DType type) {
    detail::Expansion(Layout({encoded_matrix("w", 8, 8, encoding)}), 0)
        .require_kernel<TestBackend::Stream>(type);
  };
  CHECK_NOTHROW(require_kernel(with_test_kernels(Int8Rows{}), DType::bf16));
  CHECK_THROWS_WITH(require_kernel(with_test_kernels(Int8Rows{}), DType::fp32),
                    doctest::Contains("matrices in int8, but no kernel that expands them into fp32"));
  CHECK_THROWS_WITH(require_kernel(Mxfp4Encoding{}, DType::bf16), doctest::Contains("set Tuning::expanders"));
}

}  // namespace
}  // namespace megatrain::test
