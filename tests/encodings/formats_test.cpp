// Each format against its published formula, worked out in double precision from the published arrays.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "encodings/int8_rows.hpp"
#include "encodings/rows.hpp"

namespace megatrain::test {
namespace {

/// Rounds to the nearest number of `type`, with ties to even, by the definition of that type.
float nearest_of_type(FloatType type, double value) {
  const auto single = static_cast<float>(value);  // Libraries multiply in fp32 first.
  if (type == FloatType::fp32 || single == 0) return single;
  const int mantissa = type == FloatType::bf16 ? 7 : 10;
  const int least_exponent = type == FloatType::bf16 ? -126 : -14;
  const double step = std::ldexp(1.0, std::max(std::ilogb(single), least_exponent) - mantissa);
  return static_cast<float>(std::nearbyint(single / step) * step);
}

double formula_e4m3(std::byte byte) {
  const int code = std::to_integer<int>(byte);
  const int exponent = code / 8 % 16;
  const double magnitude = exponent == 0 ? std::ldexp(code % 8, -9) : std::ldexp(8 + code % 8, exponent - 10);
  return code >= 128 ? -magnitude : magnitude;
}

double formula_e2m1(int code) {
  const double magnitude =
      std::array{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0}.at(static_cast<std::size_t>(code % 8));
  return code >= 8 ? -magnitude : magnitude;
}

int low_nibble_first(const std::vector<std::byte>& bytes, Index i) {
  return std::to_integer<int>(view_of(bytes)[i / 2]) >> (i % 2 == 0 ? 0 : 4) & 15;
}

std::uint32_t high_nibble_first(const std::vector<std::byte>& bytes, Index i) {
  return std::to_integer<std::uint32_t>(view_of(bytes)[i / 2]) >> (i % 2 == 0 ? 4 : 0) & 15U;
}

/// Compares a row with `formula(col)`, bit for bit, and a stretch of it that starts within a pack.
template <class Formula>
void check_row(const AnyEncoding& encoding, const std::vector<std::byte>& row, Index cols, Formula formula) {
  INFO(encoding.name(), ", ", cols, " columns");
  std::vector<float> expected;
  for (Index col = 0; col < cols; ++col) expected.push_back(formula(col));
  CHECK(float_bits(decoded_rows(encoding, row, cols)) == float_bits(expected));
  std::vector<float> middle(static_cast<std::size_t>(cols - 5));
  encoding.decode(row.data(), cols, 3, view_of(middle));
  CHECK(float_bits(middle) == float_bits({expected.begin() + 3, expected.end() - 2}));
}

constexpr std::array all_float_types{FloatType::fp32, FloatType::bf16, FloatType::fp16};
constexpr std::array<Index, 3> row_widths{256, 299, 7};  // Whole blocks, a partial one, and less than a pack.

TEST_CASE("rounding to fp16 follows its definition, in ties, subnormal numbers and overflow") {
  std::vector<float> rounded;
  std::vector<float> expected;
  std::vector<float> widened;
  for (int exponent = -27; exponent < 15; ++exponent) {
    for (int eighths = -8200; eighths > -8240; --eighths) {
      const float value = std::ldexp(static_cast<float>(eighths) / 8192, exponent);
      rounded.push_back(detail::rounded_to_fp16(value));
      expected.push_back(nearest_of_type(FloatType::fp16, value));
      widened.push_back(detail::small_float_value<5, 10>(detail::fp16_bits(expected.back())));
    }
  }
  CHECK(float_bits(rounded) == float_bits(expected));
  CHECK(float_bits(widened) == float_bits(expected));
  CHECK(detail::rounded_to_fp16(65519) == 65504);
  CHECK(detail::rounded_to_fp16(-65520) == -std::numeric_limits<float>::infinity());
}

TEST_CASE("fp8 gives every code times its block's scale") {
  for (const FloatType product : all_float_types) {
    for (const Index block : {0, 128, 32}) {
      for (const Index cols : row_widths) {
        const Fp8Encoding fp8{.block = block, .product = product};
        std::vector<std::byte> codes;
        for (Index i = 0; i < cols; ++i) codes.push_back(static_cast<std::byte>(i % 128 == 127 ? 0 : i));
        const std::vector<float> scales = random_values(cols, 1, 1e-3F);
        std::vector<std::byte> row = zeroed_rows(fp8, cols);
        CHECK(fp8.pack(codes.data(), scales.data(), cols, row.data()));
        check_row(fp8, row, cols, [&](Index col) {
          const double scale = view_of(scales)[block == 0 ? 0 : col / block];
          return nearest_of_type(product, formula_e4m3(view_of(codes)[col]) * scale);
        });
        codes.back() = std::byte{0xFF};
        CHECK_FALSE(fp8.pack(codes.data(), scales.data(), cols, row.data()));
      }
    }
  }
}

void check_int4(const Int4Encoding& int4, Index cols) {
  const std::vector<std::byte> nibbles = random_bytes(cols, 1);
  const std::vector<std::byte> zero_points = random_bytes(cols, 2, 17);
  std::vector<float> scales = random_values(cols, 3, 1e-4F);  // In fp16, many of them are subnormal.
  for (float& scale : scales) scale = nearest_of_type(int4.scale_type, scale);
  std::vector<std::byte> row = zeroed_rows(int4, cols);
  int4.pack(nibbles.data(), scales.data(), view_of(zero_points).as<const std::uint8_t>().data, cols,
            row.data());
  check_row(int4, row, cols, [&](Index col) {
    const Index group = int4.group == 0 ? 0 : col / int4.group;
    const int zero = int4.has_zero_points ? std::to_integer<int>(view_of(zero_points)[group]) : 8;
    return nearest_of_type(int4.product,
                           (low_nibble_first(nibbles, col) - zero) * double{view_of(scales)[group]});
  });
}

TEST_CASE("int4 gives each code less its zero point, times its group's scale") {
  for (const FloatType type : all_float_types) {
    for (const Index group : {0, 32, 128, 24}) {
      for (const Index cols : row_widths) {
        check_int4({.group = group, .scale_type = type}, cols);
        check_int4({.group = group, .scale_type = type, .has_zero_points = true, .product = type}, cols);
      }
    }
  }
}

TEST_CASE("MXFP4 gives each code times a power of two") {
  for (const Index cols : row_widths) {
    const std::vector<std::byte> nibbles = random_bytes(cols, 1);
    std::vector<std::byte> scales = random_bytes(cols, 2, 253);
    scales[0] = std::byte{0};
    std::vector<std::byte> row = zeroed_rows(Mxfp4Encoding{}, cols);
    Mxfp4Encoding::pack(nibbles.data(), scales.data(), cols, row.data());
    check_row(Mxfp4Encoding{}, row, cols, [&](Index col) {
      const int exponent = std::to_integer<int>(view_of(scales)[col / 32]) - 127;
      return static_cast<float>(std::ldexp(formula_e2m1(low_nibble_first(nibbles, col)), exponent));
    });
    const std::vector<float> values = decoded_rows(Mxfp4Encoding{}, row, cols);
    CHECK(float_bits(round_trip(Mxfp4Encoding{}, values, cols)) == float_bits(values));
  }
}

TEST_CASE("NVFP4 combines its two scales first, by multiplying or by dividing") {
  for (const bool divides : {false, true}) {
    for (const Index cols : row_widths) {
      const Nvfp4Encoding nvfp4{.divides = divides};
      const std::vector<std::byte> nibbles = random_bytes(cols, 1);
      const std::vector<std::byte> scales = random_bytes(cols, 2, 127);
      const float tensor_scale = 1234.567F;
      std::vector<std::byte> row = zeroed_rows(nvfp4, cols);
      Nvfp4Encoding::pack(nibbles.data(), scales.data(), tensor_scale, cols, row.data());
      check_row(nvfp4, row, cols, [&](Index col) {
        const double own = formula_e4m3(view_of(scales)[col / 16]);
        const auto scale = static_cast<float>(divides ? own / tensor_scale : own * tensor_scale);
        return static_cast<float>(formula_e2m1(low_nibble_first(nibbles, col)) * scale);
      });
    }
  }
}

TEST_CASE("nf4's blocks run on from one row into the next, with plain and with nested scales") {
  constexpr Index rows = 5;
  const Nf4Encoding plain{.product = FloatType::bf16};
  const NestedNf4Encoding nested = small_nested_nf4();
  for (const Index cols : {256, 299, 7, 48, 200, 20}) {
    const std::vector<std::byte> nibbles = random_bytes(rows * cols, 1);
    const std::vector<float> scales = random_values(rows * cols, 2);
    const std::vector<std::byte> bytes = random_bytes(rows * cols, 3);
    const auto scale_codes = view_of(bytes).as<const std::uint8_t>();
    for (Index first = 0; first < rows * cols; first += cols) {
      const auto value = [&](Index col) {
        return double{nf4_value(high_nibble_first(nibbles, first + col))};
      };
      std::vector<std::byte> row = zeroed_rows(plain, cols);
      plain.pack(nibbles.data(), scales.data(), first, cols, row.data());
      check_row(plain, row, cols, [&](Index col) {
        return nearest_of_type(FloatType::bf16, value(col) * view_of(scales)[(first + col) / 64]);
      });

      row = zeroed_rows(nested, cols);
      nested.pack(nibbles.data(), scale_codes.data, scales.data(), 0.3F, first, cols, row.data());
      check_row(nested, row, cols, [&](Index col) {
        const Index block = (first + col) / 16;
        const volatile float product = nested.scale_values[scale_codes[block]] * view_of(scales)[block / 8];
        return static_cast<float>(value(col) * (product + 0.3F));
      });
    }
  }
}

TEST_CASE("nf4 rounds each value to the nearest code, by the largest of its block in the flattened matrix") {
  for (const Index cols : {128, 48, 21}) {
    const std::vector<float> values = random_values(70 * cols, 1, 0.02F);
    std::vector<float> expected;
    for (std::size_t i = 0; i < values.size(); ++i) {
      float largest = 0;
      for (std::size_t j = i / 64 * 64; j < std::min(values.size(), i / 64 * 64 + 64); ++j)
        largest = std::max(largest, std::abs(values[j]));
      float nearest = largest;
      for (std::uint32_t code = 0; code < 16; ++code) {
        const float candidate = nf4_value(code) * largest;
        if (std::abs(candidate - values[i]) < std::abs(nearest - values[i])) nearest = candidate;
      }
      expected.push_back(nearest);
    }
    CHECK(round_trip(Nf4Encoding{}, values, cols) == expected);
  }
}

TEST_CASE("the encoders give known codes, with ties to even") {
  CHECK(round_trip(Mxfp4Encoding{}, {6.9F, 0.25F, 0.75F, -1.25F, 1.75F, 2.5F, -3.5F, 5}, 8) ==
        std::vector<float>{6, 0, 1, -1, 2, 2, -4, 4});
  CHECK(round_trip(Mxfp4Encoding{}, {7, 0.9F}, 2) == std::vector<float>{8, 1});
  CHECK(round_trip(Int4Encoding{}, {15, -15, 1, 3, -5, 6.9F}, 6) == std::vector<float>{14, -16, 0, 4, -4, 6});
  CHECK(round_trip(Fp8Encoding{}, {-896, 34, 38, 0x1p-8F, 0x1p-9F}, 5) ==
        std::vector<float>{-896, 32, 40, 0x1p-8F, 0});
}

TEST_CASE("each encoder loses what its bits explain, keeps zeros, and refuses what is not finite") {
  struct Case {
    AnyEncoding encoding;
    double error;
  };
  for (const auto& [encoding, error] :
       {Case{Int8Rows{}, 0.009}, Case{Fp8Encoding{}, 0.028}, Case{Fp8Encoding{128}, 0.028},
        Case{Nf4Encoding{}, 0.095}, Case{Int4Encoding{}, 0.097},
        Case{Int4Encoding{64, FloatType::fp16, true}, 0.105}, Case{Mxfp4Encoding{}, 0.118}}) {
    INFO(encoding.name());
    constexpr Index cols = 328;
    std::vector<float> values = random_values(32 * cols, 1, 0.02F);
    CHECK(relative_error(round_trip(encoding, values, cols), values) < error);
    const std::vector<float> zeros(cols);
    CHECK(round_trip(encoding, zeros, cols) == zeros);
    values.back() = std::numeric_limits<float>::quiet_NaN();
    CHECK_FALSE(encoding.encode(view_of(values), cols, zeroed_rows(encoding, cols, 32).data()));
  }
}

TEST_CASE("lossless returns every bf16 value, beside its like and beside the largest") {
  const std::vector<float> all = every_bf16();
  CHECK(float_bits(round_trip(LosslessEncoding{}, all, 2048)) == float_bits(all));

  // Each row has the largest number and three others, so most of those are rare, and many are exceptions.
  std::vector<float> mixed;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (i % 3 == 0) mixed.push_back(0x1.FEp127F);
    mixed.push_back(all[i * 4099 % all.size()]);
  }
  mixed.resize(mixed.size() + 2);
  CHECK(float_bits(round_trip(LosslessEncoding{}, mixed, 4)) == float_bits(mixed));
}

TEST_CASE("lossless holds any number of zeros, and reports a row with too many exceptions") {
  constexpr Index cols = 576;
  const AnyEncoding lossless = LosslessEncoding{};
  std::vector<float> values = random_values(cols, 1, 0.02F, 0.1F);
  for (float& value : values) value = static_cast<float>(bf16(value));
  for (std::size_t i = 0; i < values.size(); i += 2) values[i] = 0;
  values[1] = 0x1p-40F;
  values[cols - 1] = -0x1p-50F;
  CHECK(float_bits(round_trip(lossless, values, cols)) == float_bits(values));
  values[301] = 0x1p-60F;
  CHECK_FALSE(lossless.encode(view_of(values), cols, zeroed_rows(lossless, cols).data()));
}

TEST_CASE("rows take the bytes that the manual gives") {
  for (const Index cols : {512, 576, 1536, 2048, 2880, 4096, 12288})
    CHECK(100 * LosslessEncoding::row_bytes(cols) <= 2 * cols * 77);
  const auto bits = [](const AnyEncoding& encoding) {
    return static_cast<double>(encoding.row_bytes(4096)) / 512;
  };
  CHECK(bits(Mxfp4Encoding{}) == 4.25);
  CHECK(bits(Int4Encoding{}) == 4.5);
  CHECK(bits(Int4Encoding{128, FloatType::fp16, true}) == 4.25);
  CHECK(bits(Nf4Encoding{}) == 4.5);
  CHECK(bits(NestedNf4Encoding{}) == 4.15625);
  CHECK(bits(Nvfp4Encoding{}) == 4.515625);
  CHECK(bits(Fp8Encoding{}) == 8.015625);
  CHECK(bits(Fp8Encoding{128}) == 8.25);
}

TEST_CASE("encodings are equal by type and settings, and impossible settings are refused") {
  CHECK(AnyEncoding(Int4Encoding{}) == AnyEncoding(Int4Encoding{}).as_published());
  CHECK(AnyEncoding(Int4Encoding{}) != AnyEncoding(Int4Encoding{.group = 64}));
  CHECK(AnyEncoding(NestedNf4Encoding{.block = 16, .nested_block = 8}) != AnyEncoding(small_nested_nf4()));
  CHECK(AnyEncoding() < AnyEncoding(Fp8Encoding{}));
  CHECK(AnyEncoding(small_nested_nf4()).format() == "nf4");
  CHECK(AnyEncoding(Int4Encoding{.group = 64}).get_if<Int4Encoding>()->group == 64);
  CHECK(AnyEncoding(Int4Encoding{}).get_if<Fp8Encoding>() == nullptr);
  CHECK_THROWS_WITH(zeroed_rows(Int4Encoding{.group = 12}, 24),
                    doctest::Contains("a multiple of 8 inputs, not for 12"));
  CHECK_THROWS_WITH(zeroed_rows(Nf4Encoding{.block = 48}, 96), doctest::Contains("a power of two"));
  CHECK_THROWS_WITH(frozen_format("int3"), doctest::Contains("there is no frozen format 'int3'"));
}

}  // namespace
}  // namespace megatrain::test
