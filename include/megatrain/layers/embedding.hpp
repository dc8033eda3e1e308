// Token and position embeddings.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "megatrain/layers/layer.hpp"
#include "megatrain/layers/parts/trained_rows.hpp"
#include "megatrain/ops/lookup.hpp"

namespace megatrain {

/// A model's input layer, which looks each token up in a table.
struct TokenEmbedding {
  Index vocabulary = 0;
  Index width = 0;
  std::string name = "model.embed_tokens.weight";
  float init_deviation = 0.02F;
  /// Looking this token up gives its row no gradient, as with PyTorch's `padding_idx`.
  std::optional<Token> padding_token{};
  /// This multiplies what is looked up, but not the table that a tied head sees.
  float scale = 1;

  [[nodiscard]] std::vector<Param> params() const {
    return {{.name = name,
             .shape = {vocabulary, width},
             .init = Init::normal(init_deviation),
             .is_token_table = true}};
  }

  template <class Stream, class T>
  void forward(EmbedPass<Stream, T>& pass) const {
    lookup(pass.stream, pass.output, pass.table, pass.rows, {}, scale);
    detail::look_up_trained_rows(pass, scale);
  }

  template <class Stream, class T>
  void backward(EmbedBackwardPass<Stream, T>& pass) const {
    const FrozenRow frozen = padding_token ? FrozenRow{pass.tokens, *padding_token} : FrozenRow{};
    lookup_backward(pass.stream, pass.scratch, pass.table_grad, pass.output_grad, pass.rows, frozen, scale);
    detail::look_up_trained_rows_backward(pass, padding_token, scale);
  }
};

static_assert(InputLayer<TokenEmbedding>);

/// A layer that adds a learned vector for each token's place in its sample, as GPT-2 has.
struct PositionEmbedding {
  Index positions = 0;
  Index width = 0;
  float init_deviation = 0.02F;

  [[nodiscard]] std::vector<Param> params() const {
    return {{"weight", {positions, width}, Init::normal(init_deviation)}};
  }

  static bool decodes() { return true; }
  [[nodiscard]] Index max_positions() const { return positions; }

  template <class Stream, class T>
  void forward(ForwardPass<Stream, T>& pass) const {
    detail::require(pass.longest_sequence() <= positions, "the model has ", positions,
                    " positions, too few for sequences of ", pass.longest_sequence(), " tokens");
    lookup(pass.stream, pass.output, pass.weights[0], pass.sequences.positions, pass.input);
  }

  template <class Stream, class T>
  void backward(BackwardPass<Stream, T>& pass) const {
    lookup_backward(pass.stream, pass.scratch, pass.grads[0], pass.output_grad, pass.sequences.positions);
    copy(pass.stream, pass.input_grad.flat(), pass.output_grad.flat());
  }
};

static_assert(Layer<PositionEmbedding>);

}  // namespace megatrain
