// What all families but GPT-2 share: Llama's keys, and its model, whose blocks they then change.
#pragma once

#include <initializer_list>
#include <string>
#include <variant>

#include "megatrain/io/families/family.hpp"

namespace megatrain::detail {

/// All but RoPE, windows and biases, with Llama's defaults. A family lays its own over the keys first.
inline LlamaConfig read_decoder(const ConfigKeys& keys) {
  LlamaConfig c{.vocabulary = keys.integer("vocab_size", 32000, most_table_rows),
                .width = keys.integer("hidden_size", 4096),
                .layers = keys.integer("num_hidden_layers", 32, most_layers),
                .heads = keys.integer("num_attention_heads", 32),
                .mlp_width = keys.integer("intermediate_size", 11008),
                .positions = keys.integer("max_position_embeddings", 2048, most_positions),
                .norm_epsilon = static_cast<float>(keys.positive("rms_norm_eps", 1e-6)),
                .tied = keys.flag("tie_word_embeddings", false),
                .init_deviation = static_cast<float>(keys.positive("initializer_range", 0.02))};
  c.kv_heads = keys.integer("num_key_value_heads", c.heads);
  keys.check(keys.has("head_dim") || c.width % c.heads == 0, "num_attention_heads",
             concat(c.heads, " heads do not divide the width ", c.width, ", and there is no head_dim"));
  c.head_size = keys.integer("head_dim", c.width / c.heads);
  check_heads(keys, c.heads, c.kv_heads, c.head_size);
  c.padding_token = read_padding_token(keys, c.vocabulary);
  const std::string activation = keys.text("hidden_act", "silu");
  keys.check(activation == "silu" || activation == "swish", "hidden_act", "only silu is implemented");
  return c;
}

/// For keys that transformers would pass over in this family, though whoever set them expects otherwise.
inline void refuse_set(const ConfigKeys& keys, std::initializer_list<const char*> ignored) {
  for (const char* key : ignored)
    keys.check(!is_set(keys[key]), key, keys.text("model_type", "the family") + " has no such setting");
}

/// Calls `change(block, layer)` for each of Llama's blocks.
template <class Change>
Composition compose_decoder(const LlamaConfig& c, Change change) {
  const LlamaModel llama = make_model(c);
  Composition result{language_model(llama), c.positions};
  const std::vector<LlamaBlock>& llama_blocks = std::get<0>(llama.stacks).layers;
  for (std::size_t layer = 0; layer < llama_blocks.size(); ++layer) {
    DenseBlock block = llama_blocks[layer].block();
    change(block, static_cast<Index>(layer));
    blocks_of(result.model)[layer] = block;
  }
  return result;
}

/// A built-in shape: config.json's `shared` keys, and its `own`.
inline Family::Preset preset_of(const char* name, const char* shared, const char* own = "{}") {
  Json config = blank_config();
  for (const char* keys : {shared, own}) config.update(Json::parse(keys));
  return {name, config};
}

}  // namespace megatrain::detail
