#include <cmath>
#include <complex>
#include <cstddef>
#include <numbers>
#include <vector>

#include "megatrain/core/backend.hpp"
#include "megatrain/ops/normalized_rope.hpp"
#include "megatrain/ops/rope.hpp"
#include "support/backend.hpp"
#include "support/op_check.hpp"

namespace megatrain::test {
namespace {

void check_rope(const std::vector<Token>& positions, Index heads, Index head_size, const Rope& settings) {
  CAPTURE(head_size);
  Device d;
  const Index tokens = detail::count(positions);
  const Index half = head_size / 2;
  Scratch scratch = d.scratch();
  const RopeAngles angles = rope_angles(d.stream, scratch, settings, d.vector(positions), head_size);
  const auto reference = [&](const HostInputs& in) {
    return tabulate(tokens, heads * head_size, [&](Index token, Index col) {
      const Index pair = settings.interleaved ? col % head_size / 2 : col % half;
      const Index distance = settings.interleaved ? 1 : half;
      const bool is_first = settings.interleaved ? col % 2 == 0 : col % head_size < half;
      const double exponent = -static_cast<double>(pair) / static_cast<double>(half);
      const double angle = view_of(positions)[token] * std::pow(settings.theta, exponent) / settings.factor;
      const double partner = is_first ? -in[0](token, col + distance) : in[0](token, col - distance);
      return settings.amplitude * (in[0](token, col) * std::cos(angle) + partner * std::sin(angle));
    });
  };
  check_op(
      d, {{{tokens, heads * head_size}}, tokens, heads * head_size, reference},
      [&](auto& c) {
        copy(c.stream, c.out.flat(), c.in[0].flat());
        rope(c.stream, c.out, angles);
      },
      [&](auto& c) {
        rope_backward(c.stream, c.out_grad, angles);
        c.grads[0] = c.out_grad;
      });
}

TEST_CASE("RoPE turns each head's pairs, and has its gradient") {
  check_rope(positions_for({5, 6}), 3, 2, {});
  check_rope(positions_for({11, 1, 7}), 3, 22, {.theta = 100});
  check_rope(positions_for({16}), 2, 64, {.scaling = RopeScaling::linear, .factor = 4, .amplitude = 1.3});
}

TEST_CASE("interleaved RoPE turns neighbouring elements") {
  for (const Index head_size : {2, 22, 26, 64})
    check_rope(positions_for({5, 6}), 3, head_size, {.theta = 100, .interleaved = true});
}

/// Two elements of a head that turn together, by a position on one axis times 100 to the power -`exponent`.
struct GridPair {
  Index first, second, axis;
  double exponent;
};

void check_grid_rope(const Rope& settings, Index head_size, const std::vector<GridPair>& pairs) {
  const std::vector<Token> grid{0, 0, 0, 1, 1, 2, 1, 3, 1, 40, 7, 19, 5, 5,
                                5, 0, 9, 2, 0, 2, 9, 3, 1, 4,  1, 5,  9};
  const Index tokens = detail::count(grid) / 3;
  const Index width = 2 * head_size;
  Device d;
  Scratch scratch = d.scratch();
  const RopeAngles angles = rope_angles(d.stream, scratch, settings, d.vector(positions_for({9})), head_size,
                                        {}, {d.vector(grid).data, tokens, 3});
  const std::vector<float> values = random_values(tokens * width, 1);
  std::vector<double> expected(values.begin(), values.end());
  for (Index head = 0; head < 2 * tokens; ++head) {
    for (const GridPair& pair : pairs) {
      double& a = view_of(expected)[head * head_size + pair.first];
      double& b = view_of(expected)[head * head_size + pair.second];
      const double angle = view_of(grid)[head / 2 * 3 + pair.axis] * std::pow(100.0, -pair.exponent);
      const std::complex<double> turned = std::complex(a, b) * std::polar(1.0, angle);
      a = turned.real();
      b = turned.imag();
    }
  }
  const auto x = d.matrix(tokens, width, values);
  rope(d.stream, x, angles);
  CHECK(relative_error(d.download(x), expected) < rounding_error<float>);
  rope_backward(d.stream, x, angles);  // The transpose of a turn undoes it.
  CHECK(relative_error(d.download(x), values) < rounding_error<float>);
}

TEST_CASE("RoPE's pairs take time, row and column in turn, as long as each has pairs left") {
  std::vector<GridPair> pairs;
  for (const Index axis : {0, 1, 2, 0, 1, 0, 0, 0}) {
    const Index pair = detail::count(pairs);
    pairs.push_back({pair, pair + 8, axis, static_cast<double>(pair) / 8});
  }
  check_grid_rope({.theta = 100, .grid = {RopeAxes::alternating, 2, 1}}, 16, pairs);
  check_grid_rope({.theta = 100, .share = 0.25, .grid = {RopeAxes::alternating, 2, 1}}, 64, pairs);
}

TEST_CASE("a tower's RoPE gives rows and columns the same frequencies") {
  std::vector<GridPair> qwen;
  std::vector<GridPair> gemma;
  for (Index i = 0; i < 18; ++i) {
    const double exponent = static_cast<double>(i) / 18;
    qwen.insert(qwen.end(), {{i, 36 + i, 1, exponent}, {18 + i, 54 + i, 2, exponent}});
    gemma.insert(gemma.end(), {{i, 18 + i, 2, exponent}, {36 + i, 54 + i, 1, exponent}});
  }
  check_grid_rope({.theta = 100, .grid = {RopeAxes::rows_then_columns}}, 72, qwen);
  check_grid_rope({.theta = 100, .grid = {RopeAxes::column_and_row_halves}}, 72, gemma);
}

TEST_CASE("on text alone, and for a RoPE without axes, the grid changes no bit") {
  Device d;
  const auto positions = d.vector<Token>({0, 1, 77});
  const auto sines = [&](RopeAxes axes, Matrix<const Token> grid) {
    Scratch scratch = d.scratch(64 * KiB);
    return d.download(rope_angles(d.stream, scratch, {.grid = {axes, 2, 2}}, positions, 16, {}, grid).sin);
  };
  const Matrix<const Token> text(d.vector<Token>({0, 0, 0, 1, 1, 1, 77, 77, 77}).data, 3, 3);
  const Matrix<const Token> image(d.vector<Token>({0, 0, 0, 1, 1, 2, 1, 2, 1}).data, 3, 3);
  const std::vector<float> plain = sines(RopeAxes::none, {});
  CHECK((sines(RopeAxes::alternating, {}) == plain));
  CHECK((sines(RopeAxes::alternating, text) == plain));
  CHECK((sines(RopeAxes::none, image) == plain));
}

template <class T>
void check_normalized_rope(Index heads, Index head_size) {
  CAPTURE(heads);
  CAPTURE(head_size);
  constexpr Index tokens = 5;
  const Index cols = heads * head_size;
  const Norm norm{.epsilon = 0.05F, .gain_offset = 1};
  Device d;
  Scratch scratch = d.scratch();
  const RopeAngles angles =
      rope_angles(d.stream, scratch, Rope{}, d.vector<Token>({0, 1, 2, 70, 9}), head_size);
  // The heads are a part of each row, as the keys are.
  const Matrix<T> x = d.matrix<T>(tokens, cols + 8, exact_values(tokens * (cols + 8), 1)).slice_cols(8, cols);
  const Matrix<T> gain = d.matrix<T>(1, head_size, exact_values(head_size, 2, Init::normal(0.3F)));
  const Matrix<T> together = d.unset<T>(tokens, cols);
  const Matrix<T> apart = d.unset<T>(tokens, cols);
  REQUIRE(detail::can_normalize_and_rotate(norm, together, x, gain, angles));
  detail::normalize_and_rotate(d.stream, norm, together, x, gain, angles);
  normalize(d.stream, norm, apart, x, gain);
  rope(d.stream, apart, angles);
  CHECK(relative_error(d.download(together), d.download(apart)) < rounding_error<T> / 4);

  // The gain's gradient is added to, so it starts at 1.
  const Matrix<T> y_grad = d.matrix<T>(tokens, cols, exact_values(tokens * cols, 3));
  const Matrix<T> with_frozen_gain = d.unset<T>(tokens, cols);
  const std::vector<float> ones(static_cast<std::size_t>(head_size), 1);
  const NormGrads<T> fused{d.unset<T>(tokens, cols), d.matrix<float>(1, head_size, ones)};
  const NormGrads<T> separate{d.unset<T>(tokens, cols), d.matrix<float>(1, head_size, ones)};
  for (const NormGrads<T>& grads : {fused, NormGrads<T>{with_frozen_gain, {}}})
    detail::normalize_and_rotate_backward(d.stream, scratch, norm, grads, y_grad, x, gain, angles);
  rope_backward(d.stream, y_grad, angles);
  normalize_backward(d.stream, scratch, norm, separate, y_grad, x, gain);
  CHECK(relative_error(d.download(fused.x), d.download(separate.x)) < rounding_error<T> / 4);
  CHECK(relative_error(d.download(fused.gain), d.download(separate.gain)) < rounding_error<T> / 4);
  CHECK((d.download(with_frozen_gain) == d.download(fused.x)));

  const RopeAngles of_half =
      rope_angles(d.stream, scratch, Rope{.share = 0.5}, d.vector<Token>({0}), head_size);
  CHECK_FALSE(detail::can_normalize_and_rotate(norm, together, x, gain, of_half));
  CHECK_FALSE(detail::can_normalize_and_rotate(Norm{.kind = NormKind::layer}, together, x, gain, angles));
}

TEST_CASE("the kernels of a head's norm and RoPE give what the two give one after the other") {
  for (const Index head_size : {16, 48, 128, 512}) {
    for (const Index heads : {1, 3, 11}) {  // Eleven heads need two teams for each token.
      check_normalized_rope<float>(heads, head_size);
      check_normalized_rope<bf16>(heads, head_size);
    }
  }
}

TEST_CASE("RoPE is as accurate at position 524,287 as at the start") {
  check_rope({524287, 524286, 262145}, 2, 128, {.theta = 1e6});
}

TEST_CASE("llama3 scaling slows long wavelengths, keeps short ones and blends between") {
  const Rope scaled{
      .theta = 5e5, .scaling = RopeScaling::llama3, .factor = 8, .original_length = 8192, .fast_turns = 4};
  int blended = 0;
  for (Index pair = 0; pair < 64; ++pair) {
    const double plain = std::pow(5e5, -static_cast<double>(pair) / 64);
    const double wavelength = 2 * std::numbers::pi / plain;
    double expected = wavelength < 2048 ? plain : plain / 8;
    if (wavelength >= 2048 && wavelength <= 8192) {
      expected = std::lerp(plain / 8, plain, (8192 / wavelength - 1) / 3);
      ++blended;
    }
    CHECK(scaled.frequency(pair, 128) / expected == doctest::Approx(1).epsilon(1e-12));
  }
  CHECK(blended > 0);
}

TEST_CASE("YaRN blends by the number of the pair") {
  // Within 32,768 positions, pair 23.6 turns 32 times and pair 39.7 once.
  const Rope yarn{.theta = 1e6, .scaling = RopeScaling::yarn, .factor = 4, .original_length = 32768};
  const auto kept = [&](Index pair) {
    return yarn.frequency(pair, 128) / Rope{.theta = 1e6}.frequency(pair, 128);
  };
  CHECK(kept(23) == doctest::Approx(1));
  CHECK(kept(30) == doctest::Approx(1 - 0.75 * 7 / 17));
  CHECK(kept(40) == doctest::Approx(0.25));
}

TEST_CASE("RoPE refuses odd heads, and heads that do not divide the width") {
  Device d;
  Scratch scratch = d.scratch();
  const auto positions = d.vector<Token>({0, 1});
  CHECK_THROWS_WITH_AS(rope_angles(d.stream, scratch, {}, positions, 7),
                       "rope: the head size must be even, not 7", InvalidArgument);
  CHECK_THROWS_WITH_AS(rope_angles(d.stream, scratch, {.grid = {RopeAxes::rows_then_columns}}, positions, 6),
                       "rope: rows and columns cannot share 3 pairs equally", InvalidArgument);
  CHECK_THROWS_WITH_AS(rope(d.stream, d.zeros(2, 10), rope_angles(d.stream, scratch, {}, positions, 4)),
                       "rope: heads of 4 do not divide a width of 10", InvalidArgument);
}

}  // namespace
}  // namespace megatrain::test
