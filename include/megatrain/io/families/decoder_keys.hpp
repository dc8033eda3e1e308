// What all families but GPT-2 build on. Such a family reads Llama's keys with `read_decoder`, and then says
// in `compose_decoder` how its blocks differ from Llama's, whose formula is in llama.hpp.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <string>
#include <vector>

#include "megatrain/io/families/family.hpp"

namespace megatrain {

/// Reads the sizes, the norm's epsilon, the tying and the padding token, with Llama's defaults. A family with
/// other defaults passes `keys.with_defaults(...)`. RoPE, sliding windows and biases are left to the family.
inline LlamaConfig read_decoder(const ConfigKeys& keys) {
  LlamaConfig config{.vocabulary = keys.integer("vocab_size", 32000, detail::most_table_rows),
                     .width = keys.integer("hidden_size", 4096),
                     .layers = keys.integer("num_hidden_layers", 32, detail::most_layers),
                     .heads = keys.integer("num_attention_heads", 32),
                     .mlp_width = keys.integer("intermediate_size", 11008),
                     .positions = keys.integer("max_position_embeddings", 2048, detail::most_positions),
                     .norm_epsilon = static_cast<float>(keys.positive("rms_norm_eps", 1e-6)),
                     .tied = keys.flag("tie_word_embeddings", false),
                     .init_deviation = static_cast<float>(keys.positive("initializer_range", 0.02))};
  config.kv_heads = keys.integer("num_key_value_heads", config.heads);
  keys.check(keys.has("head_dim") || config.width % config.heads == 0, "num_attention_heads",
             detail::concat(config.heads, " heads do not divide the width ", config.width,
                            ", and there is no head_dim"));
  config.head_size = keys.integer("head_dim", config.width / config.heads);
  detail::check_heads(keys, config.heads, config.kv_heads, config.head_size);
  config.padding_token = detail::read_padding_token(keys, config.vocabulary);
  const std::string activation = keys.text("hidden_act", "silu");
  keys.check(activation == "silu" || activation == "swish", "hidden_act", "only silu is implemented");
  return config;
}

/// Refuses each of these keys if it is set. Transformers would ignore it in this family, although whoever set
/// it expects an effect.
inline void refuse_set(const ConfigKeys& keys, std::initializer_list<const char*> ignored) {
  for (const char* key : ignored) {
    keys.check(!detail::is_set(keys[key]), key,
               keys.text("model_type", "the family") + " has no such setting");
  }
}

/// Builds Llama's model, and calls `change(DenseBlock& block, Index layer)` for each of its blocks. To put
/// other parts into blocks afterwards, use `blocks_of(result.model)`.
template <class Change>
Composition compose_decoder(const LlamaConfig& config, Change change) {
  const LlamaModel llama = make_model(config);
  Composition result{.model = language_model(llama), .positions = config.positions};
  const std::vector<LlamaBlock>& llama_blocks = std::get<0>(llama.stacks).layers;
  for (std::size_t layer = 0; layer < llama_blocks.size(); ++layer) {
    DenseBlock block = llama_blocks[layer].block();
    change(block, static_cast<Index>(layer));
    blocks_of(result.model)[layer] = block;
  }
  return result;
}

namespace detail {

/// Makes a preset from two JSON objects: the keys that several presets share, and this one's own.
inline Family::Preset preset_of(const char* name, const char* shared, const char* own = "{}") {
  Json config = blank_config();
  for (const char* keys : {shared, own}) config.update(Json::parse(keys));
  return {name, config};
}

/// Gives a preset its `wrapper`.
inline Family::Preset wrapped_in(Family::Preset preset, const char* wrapper) {
  preset.wrapper = Json::parse(wrapper);
  return preset;
}

}  // namespace detail
}  // namespace megatrain
