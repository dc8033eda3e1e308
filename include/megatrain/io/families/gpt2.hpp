// GPT-2. Every projection and every norm has a bias, and GELU has its tanh form.
//
//   x       = wte(token) + wpe(position)
//   for each layer:
//     q, k, v = c_attn(LayerNorm(x))
//     x       = x + attn.c_proj(attention(q, k, v))
//     x       = x + mlp.c_proj(GELU(c_fc(LayerNorm(x))))
//   logits  = LayerNorm(x) wte^T
#pragma once

#include <string>

#include "megatrain/io/families/family.hpp"
#include "megatrain/models/presets.hpp"

namespace megatrain::detail {

inline GptConfig read_gpt(const ConfigKeys& keys) {
  const std::string activation = keys.text("activation_function", "gelu_new");
  keys.check(activation == "gelu_new" || activation == "gelu_pytorch_tanh" || activation == "gelu_fast",
             "activation_function", "only GELU's tanh form (gelu_new) is implemented");
  keys.check(keys.flag("scale_attn_weights", true), "scale_attn_weights", "only true is implemented");
  // Transformers lets the names that other families use override GPT-2's own.
  const auto size = [&](const char* common, const char* own, Index fallback, Index most = most_extent) {
    return keys.integer(common, keys.integer(own, fallback, most), most);
  };
  const GptConfig config{.vocabulary = keys.integer("vocab_size", 50257, most_table_rows),
                         .positions = size("max_position_embeddings", "n_positions", 1024, most_table_rows),
                         .width = size("hidden_size", "n_embd", 768),
                         .layers = size("num_hidden_layers", "n_layer", 12, most_layers),
                         .heads = size("num_attention_heads", "n_head", 12),
                         .mlp_width = keys.integer("n_inner", 0),
                         .norm_epsilon = static_cast<float>(keys.positive("layer_norm_epsilon", 1e-5)),
                         .tied = keys.flag("tie_word_embeddings", true),
                         .init_deviation = static_cast<float>(keys.positive("initializer_range", 0.02))};
  keys.check(config.width % config.heads == 0, "n_head",
             concat(config.heads, " does not divide the width ", config.width));
  return config;
}

/// Writes the model's keys into `root`, under GPT-2's own names.
inline void write_gpt(Json& root, const GptConfig& config) {
  for (const char* alias :
       {"hidden_size", "max_position_embeddings", "num_attention_heads", "num_hidden_layers"})
    erase_key(root, alias);
  root.update({{"model_type", "gpt2"},
               {"architectures", Json::array({"GPT2LMHeadModel"})},
               {"vocab_size", config.vocabulary},
               {"n_positions", config.positions},
               {"n_embd", config.width},
               {"n_layer", config.layers},
               {"n_head", config.heads},
               {"n_inner", config.mlp_width > 0 ? Json(config.mlp_width) : Json()},
               {"activation_function", "gelu_new"},
               {"layer_norm_epsilon", shortest_decimal(config.norm_epsilon)},
               {"initializer_range", shortest_decimal(config.init_deviation)},
               {"tie_word_embeddings", config.tied}});
}

/// If these keys were left out, transformers would default to dropout.
inline Json blank_gpt_config() {
  Json root = blank_config();
  root.update({{"attn_pdrop", 0.0}, {"embd_pdrop", 0.0}, {"resid_pdrop", 0.0}});
  return root;
}

inline Family gpt2_family() {
  Family family{.model_type = "gpt2",
                .compose = [](const ConfigKeys& keys) -> Composition {
                  const GptConfig config = read_gpt(keys);
                  return {language_model(make_model(config)), config.positions};
                },
                .respell = [](Json& root) { write_gpt(root, read_gpt(ConfigKeys(root, "config.json: "))); }};
  for (const char* name : {"gpt2", "gpt-120b"}) {
    family.presets.push_back({name, blank_gpt_config()});
    write_gpt(family.presets.back().config, gpt_preset(name));
  }
  return family;
}

}  // namespace megatrain::detail
