// What the towers of all families share: reading their keys, and the block of a vision transformer.
//
//   q, k, v = the projections of LayerNorm(x), with biases
//   x       = x + out(attention(q, k, v)), in which a patch sees all patches of its image
//   x       = x + down(GELU(up(LayerNorm(x))))
#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "megatrain/io/families/family.hpp"
#include "megatrain/io/families/rope_keys.hpp"

namespace megatrain::detail {

inline constexpr Index most_patch_side = 256;  // In pixels for a patch, and in patches for a token.

/// Reads `vision_config`, and notes each value among the composition's `tower_settings`.
class TowerKeys {
 public:
  /// Both arguments must outlive it.
  TowerKeys(const ConfigKeys& whole, Composition& composition)
      : whole_(&whole), keys_(whole.section("vision_config")), composition_(&composition) {
    whole.check(whole["vision_config"].is_object(), "vision_config", "images need it to describe a tower");
  }

  [[nodiscard]] const ConfigKeys& keys() const { return keys_; }

  template <class Value>
  Value note(const std::string& setting, Value value) {
    composition_->tower_settings[setting] = Json(value).dump();
    return value;
  }

  Index integer(const std::string& key, Index fallback, Index most = most_extent) {
    return note("vision_config." + key, keys_.integer(key, fallback, most));
  }

  float epsilon(const std::string& key) {
    return static_cast<float>(note("vision_config." + key, keys_.positive(key, 1e-6)));
  }

  [[nodiscard]] Init init() const {
    return Init::normal(static_cast<float>(keys_.positive("initializer_range", 0.02)));
  }

  /// Reads the number of heads, which must divide the width.
  AttentionShape heads(const std::string& key, Index fallback, Index width) {
    const Index number = integer(key, fallback);
    keys_.check(width % number == 0, key, concat(number, " heads do not divide the width ", width));
    return {.heads = number, .kv_heads = number, .head_size = width / number, .mask = AttentionMask::none};
  }

  /// Reads a RoPE over the rows and the columns of patches. `size_key` is what decides the `head_size`.
  Rope axial_rope(RopeAxes axes, double theta, Index head_size, const std::string& size_key) {
    keys_.check(head_size % 4 == 0, size_key,
                concat("RoPE on two axes cannot work on heads of size ", head_size));
    const ConfigKeys section = rope_section(keys_);
    const char* type_key = section.has("rope_type") ? "rope_type" : "type";
    const std::string type = section.text(type_key, "axial");
    section.check(type == "axial" || type == "default", type_key, "only axial is implemented");
    theta = section.positive("rope_theta", keys_.positive("rope_theta", theta));
    (section.has("rope_theta") ? section : keys_).check(theta > 1, "rope_theta", "it must be above 1");
    return {.theta = note("vision_config.rope_theta", theta), .grid = {axes}};
  }

  void require_tanh_gelu(const std::string& key) const {
    keys_.check(keys_.text(key, "gelu_pytorch_tanh") == "gelu_pytorch_tanh", key,
                "only gelu_pytorch_tanh is implemented");
  }

  void require_rgb(const std::string& key) const {
    keys_.check(keys_.integer(key, Image::colours) == Image::colours, key,
                "only three colours are implemented");
  }

  /// Reads the image token from the top level.
  void read_image_token(const std::string& key, Index fallback) {
    const Index id = whole_->integer(key, fallback, most_table_rows, 0);
    composition_->image_token = static_cast<Token>(note("image_token_id", id));
  }

 private:
  const ConfigKeys* whole_;
  ConfigKeys keys_;
  Composition* composition_;
};

/// The names of a vision transformer's modules within a block.
struct VitNames {
  std::string before_attention;
  std::vector<std::string> qkv;  ///< These are three modules, or one that gives all.
  std::string out;
  std::string before_mlp;
  std::string up;
  std::string down;
};

inline Linear linear_with_bias(const std::string& name, Index inputs, Index outputs, Init init) {
  return {.inputs = inputs, .outputs = {{name, outputs}}, .bias = true, .init = init};
}

inline DenseBlock vit_block(const VitNames& names, const AttentionShape& shape, Index mlp_width, Norm norm,
                            Init init) {
  const Index width = shape.query_width();
  DenseBlock block;
  block.before_mixer = {names.before_attention, width, norm};
  block.mixer.shape = shape;
  block.mixer.qkv = {.inputs = width, .bias = true, .init = init};
  for (const std::string& name : names.qkv)
    block.mixer.qkv.outputs.push_back({name, 3 * width / count(names.qkv)});
  block.mixer.out = linear_with_bias(names.out, width, width, init);
  block.before_feed_forward = {names.before_mlp, width, norm};
  block.feed_forward.up = linear_with_bias(names.up, width, mlp_width, init);
  block.feed_forward.activation = Activation::gelu;
  block.feed_forward.down = linear_with_bias(names.down, mlp_width, width, init);
  return block;
}

template <class L>
void add_layer(Tower<AnyTowerLayer>& tower, const std::string& prefix, const L& layer) {
  tower.layers.push_back({prefix, AnyTowerLayer(layer)});
}

/// Returns the side of the largest square that has at most so many cells.
inline Index side_of_square(Index cells) { return static_cast<Index>(std::sqrt(static_cast<double>(cells))); }

}  // namespace megatrain::detail
