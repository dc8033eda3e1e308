#include "megatrain/layers/embedding.hpp"
#include "support/backend.hpp"
#include "support/layer_check.hpp"

namespace megatrain::test {
namespace {

TEST_CASE("the token embedding has its values and gradient") {
  Device d;
  const TokenEmbedding embedding{.vocabulary = 11, .width = 13};
  const auto tokens = random_tokens(23, 11, 1);
  const auto rows = d.vector(tokens);
  const auto reference = [&](const HostInputs& in) {
    return tabulate(23, 13, [&](Index token, Index col) { return in[0](view_of(tokens)[token], col); });
  };
  check_op(
      d, {{{11, 13, Init::normal(1), true}}, 23, 13, reference},
      [&]<class T>(OpCall<T>& c) {
        EmbedPass<TestBackend::Stream, T> pass{c.stream, c.scratch, rows, c.in[0], c.out};
        embedding.forward(pass);
      },
      [&]<class T>(OpCall<T>& c) {
        EmbedBackwardPass<TestBackend::Stream, T> pass{c.stream, c.scratch, rows, c.sums[0], c.out_grad};
        embedding.backward(pass);
      });
}

TEST_CASE("the padding token gets no gradient, wherever its row lies") {
  Device d;
  const TokenEmbedding embedding{.vocabulary = 11, .width = 1, .padding_token = 7};
  const auto table_grad = d.zeros(3, 1);
  EmbedBackwardPass<TestBackend::Stream, float> pass{d.stream,
                                                     d.scratch(),
                                                     d.vector<Token>({2, 1, 0, 1, 2}),
                                                     table_grad,
                                                     d.matrix(5, 1, {1, 2, 4, 8, 16}),
                                                     d.vector<Token>({9, 7, 1, 7, 9})};
  embedding.backward(pass);
  CHECK(d.download(table_grad) == std::vector<float>{4, 0, 17});
}

TEST_CASE("the position embedding has its gradients, and restarts with each sample") {
  check_layer(PositionEmbedding{.positions = 9, .width = 13}, {.width = 13}, 0);
  check_packing(PositionEmbedding{.positions = 13, .width = 5}, 5);
}

TEST_CASE("the position embedding refuses sequences longer than its table") {
  CHECK_THROWS_WITH_AS(
      check_gradients(*make_test_backend(), PositionEmbedding{.positions = 6, .width = 4}, {.width = 4}),
      "the model has 6 positions, too few for sequences of 7 tokens", InvalidArgument);
}

}  // namespace
}  // namespace megatrain::test
