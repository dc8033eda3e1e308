#include "megatrain/ops/linear.hpp"
#include "support/backend.hpp"
#include "support/op_check.hpp"

namespace megatrain::test {
namespace {

void check_linear(Index tokens, Index inputs, Index outputs, bool inputs_first) {
  CAPTURE(tokens);
  CAPTURE(inputs_first);
  Device d;
  const auto oriented = [&](Operand weight) { return inputs_first ? transposed(weight) : weight; };
  const auto reference = [&](const HostInputs& in) {
    return tabulate(tokens, outputs, [&](Index token, Index out) {
      double sum = double{in[2](0, out)} + in[3](token, out);
      for (Index i = 0; i < inputs; ++i)
        sum += double{in[0](token, i)} * (inputs_first ? in[1](i, out) : in[1](out, i));
      return sum;
    });
  };
  const OpInput weight{inputs_first ? inputs : outputs, inputs_first ? outputs : inputs, Init::normal(0.3F),
                       true};
  check_op(
      d,
      {{{tokens, inputs}, weight, {1, outputs, Init::normal(1), true}, {tokens, outputs}},
       tokens,
       outputs,
       reference},
      [&](auto& c) { linear(c.stream, c.out, c.in[0], oriented(c.in[1]), c.in[2], c.in[3]); },
      [&](auto& c) {
        linear_input_grad(c.stream, c.grads[0], c.out_grad, oriented(c.in[1]));
        linear_weight_grad(c.stream, c.scratch, oriented(c.sums[1]), c.sums[2], c.out_grad, c.in[0]);
        c.grads[3] = c.out_grad;
      });
}

TEST_CASE("linear adds bias and residual, and has its gradients, however the weight is stored") {
  for (const bool inputs_first : {false, true}) {
    check_linear(1, 3, 5, inputs_first);
    check_linear(67, 13, 21, inputs_first);  // Three partial column sums.
    check_linear(64, 32, 48, inputs_first);
  }
}

}  // namespace
}  // namespace megatrain::test
