// RoPE in config.json, for all families that have it.
#pragma once

#include <cmath>
#include <string>

#include "megatrain/io/models/config_keys.hpp"
#include "megatrain/ops/rope.hpp"

namespace megatrain::detail {

inline double yarn_amplitude(double factor, double weight = 1) {
  return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor);
}

inline void read_yarn(Rope& rope, const ConfigKeys& keys, Index positions) {
  const auto nonzero = [&](const char* key, double fallback) {
    return is_set(keys[key]) ? keys.positive(key) : fallback;
  };
  rope.scaling = RopeScaling::yarn;
  rope.factor = keys.positive("factor", static_cast<double>(positions) / rope.original_length);
  rope.fast_turns = nonzero("beta_fast", 32);
  rope.slow_turns = nonzero("beta_slow", 1);
  rope.whole_pairs = keys.flag("truncate", true);
  const double above = nonzero("mscale", 0);
  const double below = nonzero("mscale_all_dim", 0);
  rope.amplitude = keys.positive("attention_factor",
                                 above > 0 && below > 0
                                     ? yarn_amplitude(rope.factor, above) / yarn_amplitude(rope.factor, below)
                                     : yarn_amplitude(rope.factor));
}

/// One RoPE's `keys`, somewhere within `top`. `theta` stands unless they have their own.
inline Rope read_rope_keys(const ConfigKeys& keys, const ConfigKeys& top, double theta, Index positions) {
  for (const char* key : {"full_attention", "sliding_attention", "mrope_section"})
    keys.check(!keys.has(key), key, "only one plain RoPE for all layers is implemented");
  for (const ConfigKeys& level : {top, keys}) {
    level.check(level.positive("partial_rotary_factor", 1) == 1, "partial_rotary_factor",
                "only 1 is implemented");
  }

  Rope rope{.theta = keys.positive("rope_theta", theta)};
  (keys.has("rope_theta") ? keys : top).check(rope.theta > 1, "rope_theta", "it must be above 1");
  const char* type_key = keys.has("rope_type") ? "rope_type" : "type";
  const std::string type = keys.text(type_key, "default");
  keys.check(keys.has(type_key) || !keys.has("factor"), "rope_type", "a factor needs one");
  if (type == "default") return rope;
  if (type == "linear") {
    rope.scaling = RopeScaling::linear;
    rope.factor = keys.positive("factor");
    return rope;
  }
  keys.check(type == "llama3" || type == "yarn", type_key,
             "only default, linear, llama3 and yarn are implemented");
  const char* original = "original_max_position_embeddings";
  rope.original_length = static_cast<double>(
      top.integer(original, keys.integer(original, positions, most_positions), most_positions));
  if (type == "yarn") {
    read_yarn(rope, keys, positions);
    return rope;
  }
  rope.scaling = RopeScaling::llama3;
  rope.factor = keys.positive("factor");
  rope.slow_turns = keys.positive("low_freq_factor");
  rope.fast_turns = keys.positive("high_freq_factor");
  keys.check(rope.fast_turns > rope.slow_turns, "high_freq_factor", "it must be above low_freq_factor");
  return rope;
}

/// transformers 4 writes `rope_theta` and `rope_scaling`; transformers 5 writes `rope_parameters`.
inline Rope read_rope(const ConfigKeys& top, Index positions) {
  const bool old_spelling = is_set(top["rope_scaling"]);
  const Rope rope = read_rope_keys(top.section(old_spelling ? "rope_scaling" : "rope_parameters"), top,
                                   top.positive("rope_theta", 10000), positions);
  // Adding rope_scaling to a newer file makes transformers forget the file's own rope_theta.
  const ConfigKeys hidden = top.section("rope_parameters");
  hidden.check(!old_spelling || hidden.positive("rope_theta", rope.theta) == rope.theta, "rope_theta",
               "rope_scaling hides it, so move the scaling into rope_parameters");
  return rope;
}

inline Json rope_scaling_json(const Rope& rope) {
  if (rope.scaling == RopeScaling::none) return nullptr;
  Json keys = {{"rope_type", "linear"}, {"factor", rope.factor}};
  if (rope.scaling != RopeScaling::linear)
    keys["original_max_position_embeddings"] = static_cast<Index>(rope.original_length);
  if (rope.scaling == RopeScaling::llama3) {
    keys.update({{"rope_type", "llama3"},
                 {"low_freq_factor", rope.slow_turns},
                 {"high_freq_factor", rope.fast_turns}});
  } else if (rope.scaling == RopeScaling::yarn) {
    keys.update({{"rope_type", "yarn"}, {"beta_slow", rope.slow_turns}, {"beta_fast", rope.fast_turns}});
    if (rope.amplitude != yarn_amplitude(rope.factor)) keys["attention_factor"] = rope.amplitude;
    if (!rope.whole_pairs) keys["truncate"] = false;
  }
  return keys;
}

}  // namespace megatrain::detail
