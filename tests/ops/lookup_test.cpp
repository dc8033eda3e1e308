#include "megatrain/ops/lookup.hpp"
#include "support/backend.hpp"
#include "support/op_check.hpp"

namespace megatrain::test {
namespace {

TEST_CASE("lookup takes rows, and its gradient adds up repeated ones") {
  Device d;
  const auto ids = random_tokens(45, 17, 1);
  const auto device_ids = d.vector(ids);
  for (const Index cols : {1, 13, 32}) {
    CAPTURE(cols);
    const auto reference = [&](const HostInputs& in) {
      return tabulate(45, cols, [&](Index token, Index col) {
        return double{in[0](view_of(ids)[token], col)} + in[1](token, col);
      });
    };
    check_op(
        d, {{{19, cols, Init::normal(1), true}, {45, cols}}, 45, cols, reference},
        [&](auto& c) { lookup(c.stream, c.out, c.in[0], device_ids, c.in[1]); },
        [&](auto& c) {
          lookup_backward(c.stream, c.scratch, c.sums[0], c.out_grad, device_ids);
          CHECK(d.download(c.sums[0].slice_rows(17, 2)) == random_values(2 * cols, 0, 0, 1));
          c.grads[1] = c.out_grad;
        });
  }
}

}  // namespace
}  // namespace megatrain::test
