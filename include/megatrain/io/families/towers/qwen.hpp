// The tower of Qwen3-VL, Qwen3.5 and Qwen3.6. tower_keys.hpp has the formula of its blocks.
//
//   x       = a convolution over two equal frames of each patch + an interpolated position table
//   x       = the blocks, with RoPE over the patches' rows and columns
//   feature = linear_fc2(GELU(linear_fc1(a token's patches of LayerNorm(x), side by side)))
//
// Qwen3-VL has further such mergers behind some of its blocks, which it calls deepstack. Their norm comes
// after the merging. In the text, RoPE's pairs take turns between time, rows and columns.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "megatrain/io/families/towers/tower_keys.hpp"

namespace megatrain::detail {

struct QwenTowerDefaults {
  Index image_token = 0;
  Index row_pairs = 0;  ///< This and the next are the last two numbers of `mrope_section`.
  Index column_pairs = 0;
  bool has_deepstack = false;
};

/// Gives the text's RoPE the three axes of `mrope_section`.
inline void add_mrope(const ConfigKeys& whole, const QwenTowerDefaults& defaults, TowerKeys& tower,
                      LanguageModel& model) {
  const ConfigKeys text = whole.section("text_config");
  const ConfigKeys section = rope_section(text);
  section.check(section.flag("mrope_interleaved", true), "mrope_interleaved",
                "transformers always interleaves");
  RopeGrid grid{RopeAxes::alternating, defaults.row_pairs, defaults.column_pairs};
  if (const Json& pairs = section["mrope_section"]; !pairs.is_null()) {
    const auto is_count = [](const Json& n) { return n.is_number_integer() && n >= 0 && n <= most_extent; };
    section.check(pairs.is_array() && pairs.size() == 3 && std::all_of(pairs.begin(), pairs.end(), is_count),
                  "mrope_section", "it must list three whole numbers");
    grid.row_pairs = pairs[1].get<Index>();
    grid.column_pairs = pairs[2].get<Index>();
  }
  tower.note("mrope_section of rows", grid.row_pairs);
  tower.note("mrope_section of columns", grid.column_pairs);
  for_each_part<Attention>(model, [&](Attention& attention) {
    if (attention.rope) attention.rope->grid = grid;
  });
}

/// Returns the blocks behind which the mergers of `deepstack_merger_list` lie.
inline std::vector<Index> read_deepstack(const ConfigKeys& keys, Index depth) {
  const char* key = "deepstack_visual_indexes";
  const Json listed = keys[key].is_null() ? Json::array({8, 16, 24}) : keys[key];
  keys.check(listed.is_array(), key, "it must be a list");
  std::vector<Index> blocks;
  for (const Json& block : listed) {
    keys.check(block.is_number_integer() && block >= 0 && block < depth &&
                   std::ranges::count(blocks, block.get<Index>()) == 0,
               key, concat("it must list different blocks of the tower's ", depth));
    blocks.push_back(block.get<Index>());
  }
  return blocks;
}

inline PatchEmbedding read_qwen_patches(TowerKeys& keys, const TowerShape& shape) {
  keys.require_rgb("in_channels");
  const Index frames = keys.integer("temporal_patch_size", 2, most_patch_side);
  const Index cells = keys.integer("num_position_embeddings", 2304);
  const Index side = side_of_square(cells);
  keys.keys().check(side * side == cells, "num_position_embeddings", "it must be a square number");
  const Index patch = shape.grid.patch_size;
  const Init init = keys.init();
  const BareLinear convolution{.weight = "patch_embed.proj.weight",
                               .shape = {shape.width, Image::colours, frames, patch, patch},
                               .bias = "patch_embed.proj.bias",
                               .init = init};
  return {.order = {.colour_by_colour = true, .frames = frames},
          .projection = convolution,
          .positions = {PositionLookup::bilinear, side},
          .position_table = "pos_embed.weight",
          .position_init = init};
}

inline Projector qwen_merger(const TowerShape& shape, Index feature, Index text_width, Norm norm, Init init) {
  const Index merged = shape.width * shape.grid.patches_per_token();
  Projector merger{.width = shape.width, .feature = feature};
  if (feature == 0) {
    merger.patch_norm = {"norm", shape.width, norm};
  } else {
    merger.token_norm = {"norm", merged, norm};
  }
  merger.hidden = linear_with_bias("linear_fc1", merged, merged, init);
  merger.out = linear_with_bias("linear_fc2", merged, text_width, init);
  return merger;
}

inline void add_qwen_tower(const ConfigKeys& whole, Composition& result, const QwenTowerDefaults& defaults) {
  TowerKeys keys(whole, result);
  keys.read_image_token("image_token_id", defaults.image_token);
  add_mrope(whole, defaults, keys, result.model);
  const Index text_width = result.model.input.width;
  keys.keys().check(keys.keys().integer("out_hidden_size", text_width) == text_width, "out_hidden_size",
                    concat("it must be the text model's hidden_size, ", text_width));

  Tower<AnyTowerLayer>& tower = result.model.input.tower;
  tower.shape.grid.patch_size = keys.integer("patch_size", 16, most_patch_side);
  tower.shape.grid.merge = keys.integer("spatial_merge_size", 2, most_patch_side);
  tower.shape.width = keys.integer("hidden_size", 1152);
  keys.keys().check(tower.shape.width * tower.shape.grid.patches_per_token() <= most_extent,
                    "spatial_merge_size", "the patches of a token are too wide together");
  add_layer(tower, "model.visual.", read_qwen_patches(keys, tower.shape));

  keys.require_tanh_gelu("hidden_act");
  const Norm norm{NormKind::layer, 1e-6F};
  const AttentionShape heads = keys.heads("num_heads", 16, tower.shape.width);
  const VitNames names{"norm1", {"attn.qkv"}, "attn.proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2"};
  DenseBlock block = vit_block(names, heads, keys.integer("intermediate_size", 4304), norm, keys.init());
  block.mixer.rope = keys.axial_rope(RopeAxes::rows_then_columns, 1e4, heads.head_size, "num_heads");

  const Index depth = keys.integer("depth", 27, most_layers);
  std::vector<Index> deepstack;
  if (defaults.has_deepstack)
    deepstack = keys.note("vision_config.deepstack_visual_indexes", read_deepstack(keys.keys(), depth));
  keys.keys().check(count(deepstack) <= result.model.layers(), "deepstack_visual_indexes",
                    "the text model has too few layers to take so many features");
  for (Index number = 0; number < depth; ++number) {
    add_layer(tower, concat("model.visual.blocks.", number, '.'), AnyBlock(block));
    // A merger's name follows from its place in the list, but its feature from the order of the blocks.
    const auto listed = std::ranges::find(deepstack, number);
    if (listed == deepstack.end()) continue;
    add_layer(tower, concat("model.visual.deepstack_merger_list.", listed - deepstack.begin(), '.'),
              qwen_merger(tower.shape, tower.shape.features, text_width, norm, keys.init()));
    ++tower.shape.features;
  }
  add_layer(tower, "model.visual.merger.", qwen_merger(tower.shape, 0, text_width, norm, keys.init()));
  tower.projector = {"model.visual.merger.", "model.visual.deepstack_merger_list."};
}

inline void add_qwen3_vl_tower(const ConfigKeys& whole, Composition& result) {
  add_qwen_tower(whole, result,
                 {.image_token = 151655, .row_pairs = 20, .column_pairs = 20, .has_deepstack = true});
}

inline void add_qwen3_5_tower(const ConfigKeys& whole, Composition& result) {
  add_qwen_tower(whole, result, {.image_token = 248056, .row_pairs = 11, .column_pairs = 10});
}

}  // namespace megatrain::detail
