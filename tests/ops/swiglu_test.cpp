#include <cmath>

#include "megatrain/ops/swiglu.hpp"
#include "support/backend.hpp"
#include "support/op_check.hpp"

namespace megatrain::test {
namespace {

TEST_CASE("SwiGLU gates the second half with the first, and has its gradient") {
  Device d;
  for (const Index cols : {1, 13, 32}) {
    CAPTURE(cols);
    const auto reference = [&](const HostInputs& in) {
      return tabulate(11, cols, [&](Index row, Index col) {
        const double gate = in[0](row, col);
        return gate / (1 + std::exp(-gate)) * in[0](row, cols + col);
      });
    };
    check_op(
        d, {{{11, 2 * cols, Init::normal(2)}}, 11, cols, reference},
        [](auto& c) { swiglu(c.stream, c.out, c.in[0]); },
        [&](auto& c) {
          swiglu_backward(c.stream, c.in[0], c.out_grad);
          CHECK(relative_error(d.download(c.out_grad), d.download(c.out)) < rounding_error<bf16>);
          c.grads[0] = c.in[0];
        });
  }
}

TEST_CASE("SwiGLU stays finite far from zero") {
  Device d;
  const auto gate_up = d.matrix(1, 4, {-1e4F, 1e4F, 3, 3});
  const auto grad_then_y = d.matrix(1, 2, {1, 1});
  swiglu_backward(d.stream, gate_up, grad_then_y);
  CHECK(d.download(grad_then_y) == std::vector<float>{0, 3e4F});
  CHECK(d.download(gate_up) == std::vector<float>{0, 3, 0, 1e4F});
}

}  // namespace
}  // namespace megatrain::test
