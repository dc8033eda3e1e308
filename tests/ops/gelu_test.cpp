#include <cmath>
#include <numbers>

#include "megatrain/ops/gelu.hpp"
#include "support/backend.hpp"
#include "support/op_check.hpp"

namespace megatrain::test {
namespace {

TEST_CASE("GELU is the tanh form, and has its gradient") {
  Device d;
  for (const Index cols : {1, 13, 32}) {
    CAPTURE(cols);
    const auto reference = [&](const HostInputs& in) {
      return tabulate(11, cols, [&](Index row, Index col) {
        const double x = in[0](row, col);
        return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
      });
    };
    check_op(
        d, {{{11, cols, Init::normal(2)}}, 11, cols, reference},
        [](auto& c) { gelu(c.stream, c.out, c.in[0]); },
        [&](auto& c) {
          gelu_backward(c.stream, c.in[0], c.out_grad);
          CHECK(relative_error(d.download(c.out_grad), d.download(c.out)) < 1e-6);
          c.grads[0] = c.in[0];
        });
  }
}

TEST_CASE("GELU stays finite far from zero") {
  Device d;
  const auto x = d.matrix(1, 4, {-1e4F, -100, 100, 1e4F});
  const auto grad_then_y = d.matrix(1, 4, {1, 1, 1, 1});
  gelu_backward(d.stream, x, grad_then_y);
  CHECK(d.download(grad_then_y) == std::vector<float>{0, 0, 100, 1e4F});
  CHECK(d.download(x) == std::vector<float>{0, 0, 1, 1});
}

}  // namespace
}  // namespace megatrain::test
