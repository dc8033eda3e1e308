// The config of compressed-tensors. It has groups of modules, each with a scheme of its own, whose tensors
// fp8.hpp, int4.hpp, mxfp4.hpp and nvfp4.hpp read. This header needs nlohmann/json.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "megatrain/encodings/fp8.hpp"
#include "megatrain/encodings/int4.hpp"
#include "megatrain/encodings/mxfp4.hpp"
#include "megatrain/encodings/nvfp4.hpp"
#include "megatrain/io/quantized/quantization.hpp"

namespace megatrain::detail {

/// One entry of `config_groups` that quantizes weights.
struct CompressedGroup {
  ModuleList targets;
  bool takes_all_linear = false;
  ScaleBlock block;
  bool is_integer = false;
  bool is_symmetric = true;
  AnyEncoding encoding;

  explicit CompressedGroup(const ConfigKeys& group)
      : targets(group, "targets"), takes_all_linear(targets.contains("Linear")) {
    const ConfigKeys weights = group.section("weights");
    const Index bits = weights.integer("num_bits", 8);
    is_integer = weights.text("type", "int") == "int";
    is_symmetric = weights.flag("symmetric", true);
    weights.check(is_integer || weights["type"] == "float", "type", "only int and float are implemented");
    weights.check(bits == 4 || (bits == 8 && !is_integer), "num_bits",
                  "only integers of 4 bits, and floats of 4 or 8 bits, are implemented");
    weights.check(is_integer || is_symmetric, "symmetric", "floats with zero points are not implemented");

    const std::string strategy =
        weights.text("strategy", weights["group_size"].is_null() ? "tensor" : "group");
    if (strategy == "block") {
      block = read_block(weights, "block_structure");
    } else if (strategy == "group" || strategy == "tensor_group") {
      block = {.rows = 1, .cols = read_group_size(weights, "group_size", 128)};
    } else if (strategy == "channel") {
      block = {.rows = 1};
    }
    weights.check(block.rows == 1 || (bits == 8 && (strategy == "block" || strategy == "tensor")), "strategy",
                  "that is not implemented");

    if (bits == 8) {
      encoding = Fp8Encoding{.block = block.cols};
    } else if (is_integer) {
      encoding =
          Int4Encoding{.group = block.cols, .scale_type = FloatType::bf16, .has_zero_points = !is_symmetric};
    } else {
      weights.check(block.cols == 16 || block.cols == 32, "group_size", "NVFP4 has 16, and MXFP4 has 32");
      encoding = block.cols == 16 ? AnyEncoding(Nvfp4Encoding{.divides = true}) : Mxfp4Encoding{};
    }
  }
};

inline Quantization read_compressed_tensors_config(const ConfigKeys& keys) {
  keys.check(!is_set(keys["transform_config"]), "transform_config", "rotated weights are not implemented");
  const ConfigKeys sparsity = keys.section("sparsity_config");
  sparsity.check(sparsity.text("format", "dense") == "dense", "format", "sparse weights are not implemented");

  std::vector<CompressedGroup> groups;
  const ConfigKeys all_groups = keys.section("config_groups");
  const Json entries = is_set(keys["config_groups"]) ? keys["config_groups"] : Json::object();
  for (const auto& entry : entries.items()) {
    const ConfigKeys group = all_groups.section(entry.key());
    if (is_set(group["weights"])) groups.emplace_back(group);
  }
  // A group that names its modules wins over one that takes all.
  std::ranges::stable_sort(groups, {}, &CompressedGroup::takes_all_linear);

  Quantization result{.plain_module_keys = {"ignore"}};
  for (const CompressedGroup& group : groups) result.blocks.push_back(group.block);
  result.needs_zero_points =
      !groups.empty() && std::ranges::none_of(groups, [](const CompressedGroup& group) {
        return group.is_integer && group.is_symmetric;
      });
  result.expected_encoding = [groups, plain = ModuleList(keys, "ignore")](const std::string& module) {
    if (plain.contains(module)) return AnyEncoding();
    for (const CompressedGroup& group : groups) {
      if (group.takes_all_linear || group.targets.contains(module)) return group.encoding;
    }
    return AnyEncoding();
  };
  return result;
}

}  // namespace megatrain::detail
