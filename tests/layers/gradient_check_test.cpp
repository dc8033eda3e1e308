#include <cstdint>
#include <sstream>
#include <string>

#include "megatrain/layers/gradient_check.hpp"
#include "megatrain/ops/linear.hpp"
#include "support/backend.hpp"

namespace megatrain::test {
namespace {

enum class Fault : std::uint8_t {
  none,
  transposed_input_grad,
  overwritten_grad,
  unset_input_grad,
  stale_saved
};

/// y = x W^T W^T + b, with a mistake of choice.
struct TwoProducts {
  Fault fault;

  [[nodiscard]] static std::vector<Param> params() {
    return {{"weight", {5, 5}}, {"bias", {5}}, {"unused", {3}}};
  }

  template <class Stream, class T>
  void forward(ForwardPass<Stream, T>& pass) const {
    const auto middle = pass.keep(1, 5).value;
    linear(pass.stream, middle, pass.input, pass.weights[0]);
    linear(pass.stream, pass.output, middle, pass.weights[0], pass.weights[1]);
    if (fault == Fault::stale_saved) zero(pass.stream, middle.flat());
  }

  template <class Stream, class T>
  void backward(BackwardPass<Stream, T>& pass) const {
    const Operand weight = pass.weights[0];
    const auto middle = pass.keep(1, 5);
    const auto middle_grad = pass.temporary(5);
    if (middle.missing) linear(pass.stream, middle.value, pass.input, weight);
    if (fault == Fault::overwritten_grad) zero(pass.stream, pass.grads[1].flat());
    linear_weight_grad(pass.stream, pass.scratch, pass.grads[0], pass.grads[1], pass.output_grad,
                       middle.value);
    linear_input_grad(pass.stream, middle_grad, pass.output_grad, weight);
    linear_weight_grad(pass.stream, pass.scratch, pass.grads[0], {}, middle_grad, pass.input);
    if (fault == Fault::unset_input_grad) return;
    linear_input_grad(pass.stream, pass.input_grad, middle_grad,
                      fault == Fault::transposed_input_grad ? transposed(weight) : weight);
  }
};

/// The names that the printed report marks as wrong.
std::string blamed(Fault fault) {
  const GradientReport report = check_gradients(*make_test_backend(), TwoProducts{fault}, {.width = 5});
  std::stringstream text;
  text << report;
  std::string names;
  for (std::string line; std::getline(text, line);) {
    if (line.ends_with("(wrong)")) names += line.substr(0, line.find(':'));
  }
  CHECK(report.entries.size() == 4);
  CHECK(report.passed() == names.empty());
  return names;
}

TEST_CASE("the gradient checker names the gradient that is wrong, and no other") {
  CHECK(blamed(Fault::none).empty());
  CHECK(blamed(Fault::transposed_input_grad) == "input");
  CHECK(blamed(Fault::unset_input_grad) == "input");
  CHECK(blamed(Fault::overwritten_grad) == "bias");
  CHECK(blamed(Fault::stale_saved) == "weight");
}

TEST_CASE("the gradient checker refuses options that make no batch") {
  const auto backend = make_test_backend();
  const auto run = [&](const GradientCheckOptions& options) {
    check_gradients(*backend, TwoProducts{Fault::none}, options);
  };
  CHECK_THROWS_WITH_AS(run({}), doctest::Contains("width 0"), InvalidArgument);
  CHECK_THROWS_WITH_AS(run({.width = 5, .length = 0}), doctest::Contains("length 0"), InvalidArgument);
  CHECK_THROWS_WITH_AS(run({.width = 5, .positions = {0, 1}}), doctest::Contains("2 positions"),
                       InvalidArgument);
  CHECK_THROWS_WITH_AS(run({.width = 5, .length = 2, .positions = {0, 1, 2, 3}}),
                       doctest::Contains("token 2 has position 2"), InvalidArgument);
}

}  // namespace
}  // namespace megatrain::test
