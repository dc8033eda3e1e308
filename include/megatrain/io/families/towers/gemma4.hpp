// The tower of Gemma 4. Its blocks are those of its text (see ../gemma4.hpp), in which a patch sees all
// patches of its image, and RoPE turns half of a head by the column and half by the row.
//
//   x       = input_proj(patch) + a vector for its column + one for its row
//   x       = the blocks(x)
//   pooled  = (sqrt(hidden_size) * the mean of a token's patches - std_bias) * std_scale
//   feature = embedding_projection(N0(pooled))
//
// With use_bidirectional_attention, the tokens of an image see each other in the text's sliding layers.
#pragma once

#include <cmath>

#include "megatrain/io/families/towers/tower_keys.hpp"

namespace megatrain::detail {

inline DenseBlock read_gemma4_tower_block(TowerKeys& keys, Index width, Norm norm) {
  keys.require_tanh_gelu("hidden_activation");
  keys.keys().check(!is_set(keys.keys()["use_clipped_linears"]), "use_clipped_linears",
                    "that is not implemented");
  keys.keys().check(!is_set(keys.keys()["attention_bias"]), "attention_bias", "the tower has no such bias");
  const AttentionShape shape{.heads = keys.integer("num_attention_heads", 12),
                             .kv_heads = keys.integer("num_key_value_heads", 12),
                             .head_size = keys.integer("head_dim", 64),
                             .score_scale = 1,
                             .mask = AttentionMask::none};
  check_heads(keys.keys(), shape.heads, shape.kv_heads, shape.head_size);
  const Index mlp_width = keys.integer("intermediate_size", 3072);

  DenseBlock block;
  block.before_mixer = {"input_layernorm", width, norm};
  block.after_mixer = {"post_attention_layernorm", width, norm};
  block.before_feed_forward = {"pre_feedforward_layernorm", width, norm};
  block.after_feed_forward = {"post_feedforward_layernorm", width, norm};

  Attention& attention = block.mixer;
  attention.shape = shape;
  attention.qkv.inputs = width;
  attention.qkv.outputs = {{"self_attn.q_proj.linear", shape.query_width()},
                           {"self_attn.k_proj.linear", shape.kv_width()},
                           {"self_attn.v_proj.linear", shape.kv_width()}};
  attention.q_norm = {"self_attn.q_norm", shape.head_size, norm};
  attention.k_norm = {"self_attn.k_norm", shape.head_size, norm};
  attention.v_norm = {.width = shape.head_size, .norm = {NormKind::rms, norm.epsilon, 1}};
  attention.rope = keys.axial_rope(RopeAxes::column_and_row_halves, 100, shape.head_size, "head_dim");
  attention.out = {shape.query_width(), {{"self_attn.o_proj.linear", width}}};

  Mlp& mlp = block.feed_forward;
  mlp.up = {width, {{"mlp.gate_proj.linear", mlp_width}, {"mlp.up_proj.linear", mlp_width}}};
  mlp.activation = Activation::geglu;
  mlp.down = {mlp_width, {{"mlp.down_proj.linear", width}}};
  for (Linear* linear : {&attention.qkv, &attention.out, &mlp.up, &mlp.down}) linear->init = keys.init();
  return block;
}

inline void add_gemma4_tower(const ConfigKeys& whole, Composition& result) {
  TowerKeys keys(whole, result);
  keys.read_image_token("image_token_id", 258880);
  Tower<AnyTowerLayer>& tower = result.model.input.tower;
  const Index width = keys.integer("hidden_size", 768);
  tower.shape.width = width;
  tower.shape.grid.patch_size = keys.integer("patch_size", 16, most_patch_side);
  tower.shape.grid.merge = keys.integer("pooling_kernel_size", 3, most_patch_side);

  const Index places = keys.integer("position_embedding_size", 10240);
  tower.shape.longest_side = places * tower.shape.grid.patch_size;
  const Init init = keys.init();
  const Linear input{
      .inputs = tower.shape.grid.patch_bytes(), .outputs = {{"input_proj", width}}, .init = init};
  add_layer(tower, "model.vision_tower.patch_embedder.",
            PatchEmbedding{.projection = input,
                           .positions = {PositionLookup::two_axes, places},
                           .position_table = "position_embedding_table"});

  const Norm norm{NormKind::rms, keys.epsilon("rms_norm_eps")};
  const AnyBlock block = read_gemma4_tower_block(keys, width, norm);
  const Index layers = keys.integer("num_hidden_layers", 16, most_layers);
  for (Index number = 0; number < layers; ++number)
    add_layer(tower, concat("model.vision_tower.encoder.layers.", number, '.'), block);

  Pooling pooling{.scale = std::sqrt(static_cast<float>(width))};
  if (keys.note("vision_config.standardize", keys.keys().flag("standardize", false))) {
    pooling.shift = "vision_tower.std_bias";
    pooling.gain = "vision_tower.std_scale";
  }
  Projector projector{.width = width, .pooling = pooling};
  projector.token_norm = {.width = width, .norm = {NormKind::rms, norm.epsilon, 1}};
  projector.out = Linear{width, {{"embed_vision.embedding_projection", result.model.input.width}}};
  add_layer(tower, "model.", projector);
  tower.projector = {"model.embed_vision."};

  const bool sees_whole_images = whole.section("text_config")["use_bidirectional_attention"] == "vision";
  if (!keys.note("use_bidirectional_attention", sees_whole_images)) return;
  for_each_part<Attention>(result.model, [](Attention& attention) {
    if (attention.shape.window > 0) attention.shape.mask = AttentionMask::whole_images;
  });
}

}  // namespace megatrain::detail
