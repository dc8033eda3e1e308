// The settings of low-rank adapters, and the names by which they find their modules.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "megatrain/memory/param.hpp"

namespace megatrain {

/// The module that a tensor belongs to: its name up to the last dot.
inline std::string module_of(std::string_view tensor) {
  return std::string(tensor.substr(0, tensor.rfind('.')));
}

/// The names of the A and the B of a weight's adapter.
inline std::pair<std::string, std::string> adapter_names(std::string_view weight) {
  return {module_of(weight) + ".lora_A.weight", module_of(weight) + ".lora_B.weight"};
}

namespace detail {

inline bool is_target(const std::string& module, const std::string& target) {
  return module == target || module.ends_with('.' + target);
}

/// Calls `use` with each target that fits a name. These are the whole name, and its end after each dot.
template <class Use>
void for_each_spelling(std::string_view name, Use use) {
  for (std::size_t at = 0; at < name.size(); ++at) {
    if (at == 0 || name[at - 1] == '.') use(name.substr(at));
  }
}

/// The words for the parts of a model that a tensor of its tower lies in. Other tensors have none.
inline std::vector<std::string> tower_words(const Param& tensor) {
  if (tensor.is_in_projector) return {"tower", "projector"};
  if (tensor.is_in_tower) return {"tower"};
  return {};
}

/// The targets that name a linear layer of the tower by such a word, as "tower" and "tower.q_proj" do.
inline std::vector<std::string> tower_spellings(const Param& weight) {
  std::vector<std::string> spellings;
  if (!weight.projection || !weight.projection->peft_adapts || weight.shape.size() != 2) return spellings;
  for (const std::string& word : tower_words(weight)) {
    spellings.push_back(word);
    for_each_spelling(module_of(weight.name),
                      [&](std::string_view end) { spellings.push_back(word + '.' + std::string(end)); });
  }
  return spellings;
}

/// Every string that names this weight as a target, the longest first. These are its module, the fused tensor
/// that it is part of, their ends after each dot, and its `tower_spellings`.
inline std::vector<std::string> target_spellings(const Param& weight) {
  std::vector<std::string> spellings = tower_spellings(weight);
  const auto append = [&](std::string_view spelling) { spellings.emplace_back(spelling); };
  for_each_spelling(module_of(weight.name), append);
  for_each_spelling(weight.fused, append);
  std::ranges::stable_sort(spellings, std::greater(), [](const std::string& name) { return name.size(); });
  return spellings;
}

/// The value of the longest key that names the weight, or `otherwise` if no key does.
template <class Value>
Value value_for(const Param& weight, const std::map<std::string, Value>& values, Value otherwise) {
  if (values.empty()) return otherwise;
  for (const std::string& spelling : target_spellings(weight)) {
    if (const auto found = values.find(spelling); found != values.end()) return found->second;
  }
  return otherwise;
}

}  // namespace detail

/// Low-rank adapters, as PEFT has them.
struct Lora {
  Index rank = 16;
  double alpha = 0;  ///< 0 means twice the rank.
  /// Modules, each by its whole name or by the end of it, as in "q_proj". Empty means all but the head
  /// and the tower. `Tuning` says how to name those of a tower.
  std::vector<std::string> targets{};
  bool rank_stabilized = false;  ///< Divides alpha by the root of the rank: PEFT's `use_rslora`.
  /// The modules that have a rank or an alpha of their own: PEFT's `rank_pattern` and `alpha_pattern`. A key
  /// is spelled like a target, and the longest one that fits a module wins. A module that is only among the
  /// `ranks` keeps the general alpha.
  std::map<std::string, Index> ranks{};
  std::map<std::string, double> alphas{};

  [[nodiscard]] double alpha_or_default() const { return alpha > 0 ? alpha : 2 * static_cast<double>(rank); }

  /// The factor on B A, in training and in merging, for the modules that have no settings of their own.
  [[nodiscard]] float scale() const {
    const auto r = static_cast<double>(rank);
    return static_cast<float>(alpha_or_default() / (rank_stabilized ? std::sqrt(r) : r));
  }

  /// The rank, the alpha and the scale of one weight's adapter.
  [[nodiscard]] Lora of(const Param& weight) const {
    return {.rank = detail::value_for(weight, ranks, rank),
            .alpha = detail::value_for(weight, alphas, alpha_or_default()),
            .rank_stabilized = rank_stabilized};
  }
};

}  // namespace megatrain
