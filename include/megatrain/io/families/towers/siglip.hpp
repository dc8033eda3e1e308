// SigLIP, which is the tower of Gemma 3 and of SmolVLM. tower_keys.hpp has the formula of its blocks.
//
//   x       = a convolution of each patch + a position table
//   x       = LayerNorm(the blocks(x))
//   feature = RMSNorm(the mean of a token's patches) mm_input_projection_weight       in Gemma 3
//   feature = modality_projection(a token's patches, side by side)                    in SmolVLM
//
// In Gemma 3's text, the tokens of an image see each other in all layers.
#pragma once

#include <string>

#include "megatrain/io/families/towers/tower_keys.hpp"

namespace megatrain::detail {

/// The defaults in which the two families differ.
struct SiglipDefaults {
  Index width = 0;
  Index heads = 0;
  Index patch_size = 0;
};

struct Siglip {
  Index patches_a_side = 0;
  Projector projector{};  ///< It has only the last norm so far. Its names start behind "model.".
};

/// Adds all layers but the projector. `module` is the tower's name within "model.".
inline Siglip add_siglip(TowerKeys& keys, const SiglipDefaults& defaults, const std::string& module,
                         Tower<AnyTowerLayer>& tower) {
  keys.require_rgb("num_channels");
  keys.require_tanh_gelu("hidden_act");
  const Index width = keys.integer("hidden_size", defaults.width);
  const Index patch = keys.integer("patch_size", defaults.patch_size, most_patch_side);
  const Index side = keys.integer("image_size", 224, 1024 * patch) / patch;
  keys.keys().check(side > 0, "image_size", "it must be at least patch_size");
  tower.shape = {.grid = {.patch_size = patch}, .width = width};

  const Init init = keys.init();
  const BareLinear convolution{.weight = "patch_embedding.weight",
                               .shape = {width, Image::colours, patch, patch},
                               .bias = "patch_embedding.bias",
                               .init = init};
  add_layer(tower, "model." + module + ".embeddings.",
            PatchEmbedding{.order = {.colour_by_colour = true},
                           .projection = convolution,
                           .positions = {PositionLookup::nearest, side}});

  const Norm norm{NormKind::layer, keys.epsilon("layer_norm_eps")};
  const VitNames names{.before_attention = "layer_norm1",
                       .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                       .out = "self_attn.out_proj",
                       .before_mlp = "layer_norm2",
                       .up = "mlp.fc1",
                       .down = "mlp.fc2"};
  const AttentionShape heads = keys.heads("num_attention_heads", defaults.heads, width);
  const AnyBlock block = vit_block(names, heads, keys.integer("intermediate_size", 3072), norm, init);
  const Index layers = keys.integer("num_hidden_layers", 12, most_layers);
  for (Index number = 0; number < layers; ++number)
    add_layer(tower, concat("model.", module, ".encoder.layers.", number, '.'), block);

  Siglip siglip{.patches_a_side = side, .projector = {.width = width}};
  siglip.projector.patch_norm = {module + ".post_layernorm", width, norm};
  return siglip;
}

inline void add_gemma3_tower(const ConfigKeys& whole, Composition& result) {
  TowerKeys keys(whole, result);
  keys.read_image_token(whole.has("image_token_id") ? "image_token_id" : "image_token_index", 262144);
  Tower<AnyTowerLayer>& tower = result.model.input.tower;
  Siglip siglip = add_siglip(keys, {.width = 768, .heads = 12, .patch_size = 16}, "vision_tower", tower);
  result.carried_modules.emplace_back("vision_tower.head.");  // SigLIP's own pooling is not used.

  const Index tokens = keys.note("mm_tokens_per_image", whole.integer("mm_tokens_per_image", 256));
  const Index tokens_a_side = side_of_square(tokens);
  whole.check(
      tokens_a_side * tokens_a_side == tokens && siglip.patches_a_side % tokens_a_side == 0,
      "mm_tokens_per_image",
      concat("it must be a square whose side divides the image's ", siglip.patches_a_side, " patches"));
  tower.shape.grid.merge = siglip.patches_a_side / tokens_a_side;
  tower.shape.fixed_side = siglip.patches_a_side * tower.shape.grid.patch_size;

  Projector& projector = siglip.projector;
  projector.pooling = Pooling{};
  const Norm norm{NormKind::rms, projector.patch_norm.norm.epsilon, /*gain_offset=*/1};
  projector.token_norm = {"multi_modal_projector.mm_soft_emb_norm", projector.width, norm};
  projector.out = BareLinear{.weight = "multi_modal_projector.mm_input_projection_weight",
                             .shape = {projector.width, result.model.input.width},
                             .transposed = true};
  add_layer(tower, "model.", projector);
  tower.projector = {"model.multi_modal_projector."};
  for_each_part<Attention>(result.model,
                           [](Attention& attention) { attention.shape.mask = AttentionMask::whole_images; });
}

inline void add_smolvlm_tower(const ConfigKeys& whole, Composition& result) {
  TowerKeys keys(whole, result);
  keys.read_image_token("image_token_id", 128257);
  Tower<AnyTowerLayer>& tower = result.model.input.tower;
  Siglip siglip = add_siglip(keys, {.width = 1152, .heads = 16, .patch_size = 32}, "vision_model", tower);

  PatchGrid& grid = tower.shape.grid;
  grid.merge = keys.note("scale_factor", whole.integer("scale_factor", 2, most_patch_side));
  whole.check(siglip.patches_a_side % grid.merge == 0, "scale_factor",
              concat("it must divide the ", siglip.patches_a_side, " patches of an image's side"));
  siglip.projector.out =
      Linear{.inputs = tower.shape.width * grid.patches_per_token(),
             .outputs = {{"connector.modality_projection.proj", result.model.input.width}}};
  add_layer(tower, "model.", siglip.projector);
  tower.projector = {"model.connector."};
}

}  // namespace megatrain::detail
