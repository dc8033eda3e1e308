// Declares LoRA's adapters among a layer's parameters.
#pragma once

#include <cmath>
#include <cstddef>
#include <functional>
#include <limits>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "megatrain/core/error.hpp"
#include "megatrain/memory/lora.hpp"

namespace megatrain::detail {

/// Goes through a model layer by layer. It remembers which targets and settings have matched a module, so
/// that it can refuse a misspelled one at the end. `lora` must outlive it.
class AdapterDeclarer {
 public:
  explicit AdapterDeclarer(const Lora& lora) : lora_(&lora) {
    require(lora.rank >= 1 && lora.alpha >= 0 && std::isfinite(lora.scale()),
            "LoRA needs a rank of 1 or more and a positive alpha, not ", lora.rank, " and ", lora.alpha);
    for (const auto& [module, rank] : lora.ranks)
      require(rank >= 1, "LoRA needs a rank of 1 or more, not ", rank, " for '", module, "'");
    for (const auto& [module, alpha] : lora.alphas) {
      require(alpha > 0 && alpha <= std::numeric_limits<float>::max(), "LoRA needs a positive alpha, not ",
              alpha, " for '", module, "'");
    }
    for (const std::string& target : lora.targets) target_has_matched_.try_emplace(target, false);
  }

  /// Freezes a layer's parameters, and appends the As of its adapters and then the Bs. The As of joined
  /// matrices are joined too, since they have one input. The pieces of a fused tensor share one A.
  void add_to(std::vector<Param>& params) {
    std::vector<Param> as;
    std::vector<Param> bs;
    bool follows_adapted = false;  // The matrix is joined to one that has an adapter.
    for (Param& weight : params) {
      weight.group.frozen = true;
      follows_adapted = follows_adapted && weight.joined;
      if (!wants_adapter(weight)) continue;
      const Lora own = settings_of(weight);
      const Index inputs = weight.shape.at(weight.projection->transposed ? 0 : 1);
      const auto [a_name, b_name] = adapter_names(weight.name);
      const ParamGroup group{.small = true, .segment = weight.group.segment};
      // B starts at zero, so the model starts as it was. A starts as the weight of a torch.nn.Linear does.
      if (!follows_adapted || weight.fused.empty()) {
        as.push_back({.name = a_name,
                      .shape = {own.rank, inputs},
                      .init = Init::uniform(1 / std::sqrt(static_cast<float>(inputs))),
                      .joined = follows_adapted,
                      .group = group,
                      .is_adapter = true,
                      .is_in_tower = weight.is_in_tower,
                      .is_in_projector = weight.is_in_projector});
      }
      follows_adapted = true;
      weight.projection->adapter =
          Adapter{.a = params.size() + as.size() - 1, .b = params.size() + bs.size(), .scale = own.scale()};
      bs.push_back({.name = b_name,
                    .shape = {weight.size() / inputs, own.rank},
                    .group = group,
                    .is_adapter = true,
                    .is_in_tower = weight.is_in_tower,
                    .is_in_projector = weight.is_in_projector});
    }
    // Only now is it known how many As lie before the Bs.
    for (Param& weight : params) {
      if (weight.projection && weight.projection->adapter) weight.projection->adapter->b += as.size();
    }
    params.insert(params.end(), as.begin(), as.end());
    params.insert(params.end(), bs.begin(), bs.end());
  }

  /// The targets that have matched so far match nothing from now on.
  void retire_matched() {
    for (const auto& [target, has_matched] : target_has_matched_) {
      if (has_matched) retired_.insert(target);
    }
  }

  /// Call it after the last layer.
  void check_all_matched() const {
    require(!modules_.empty() || !tower_module_.empty(),
            "the model has no Linear that could take an adapter");
    std::string known;
    for (const std::string& module : modules_) known += (known.empty() ? "" : ", ") + module;
    if (!tower_module_.empty()) {
      known +=
          concat(". 'tower' names the linear layers of its tower, such as ", tower_module_,
                 ", and 'projector' those of its projector, if that has any. Any tensor can be unfrozen");
    }
    for (const std::string& target : lora_->targets) {
      require(target_has_matched_.at(target), "no linear layer matches the LoRA target '", target,
              "'; the model has ", known);
    }
    require_adapted(lora_->ranks, "a rank");
    require_adapted(lora_->alphas, "an alpha");
  }

 private:
  template <class Value>
  void require_adapted(const std::map<std::string, Value>& values, const char* setting) const {
    for (const auto& entry : values) {
      require(matched_.contains(&entry.first), "LoRA has ", setting, " for '", entry.first,
              "', but no module of that name gets an adapter");
    }
  }

  void note_module(std::string_view name) {
    const std::string_view last_word = name.substr(name.rfind('.') + 1);
    if (!modules_.contains(last_word)) modules_.emplace(last_word);
  }

  bool wants_adapter(const Param& param) {
    if (!param.projection) return false;
    const std::string module = module_of(param.name);
    if (param.size() > 0 && !param.is_in_tower) note_module(module);
    const std::vector<std::string> in_tower = tower_spellings(param);
    if (tower_module_.empty() && !in_tower.empty()) tower_module_ = module;
    if (!param.fused.empty()) note_module(param.fused);
    if (lora_->targets.empty())
      return param.size() > 0 && param.projection->by_default && param.projection->peft_adapts;

    bool wanted = false;
    const auto look_up = [&, this](std::string_view spelling) {
      const auto target = target_has_matched_.find(spelling);
      if (target == target_has_matched_.end() || retired_.contains(spelling)) return;
      target->second = true;
      wanted = true;
    };
    for_each_spelling(module, look_up);
    for_each_spelling(param.fused, look_up);
    for (const std::string& spelling : in_tower) look_up(spelling);
    if (!param.fused.empty()) {
      const bool first_piece_wanted = fused_is_adapted_.try_emplace(param.fused, wanted).first->second;
      require(wanted == first_piece_wanted, "'", module, "' is part of '", param.fused,
              "', which takes an adapter whole or not at all; name that, or all its parts");
    }
    require(
        !wanted || param.size() > 0, "'", module,
        "' is tied to the token embedding, which merging its adapter would change too; leave it out of the "
        "targets, or unfreeze the embedding");
    return wanted;
  }

  /// The settings of a weight's adapter. It notes the keys that fit the weight.
  Lora settings_of(const Param& weight) {
    const Lora& lora = *lora_;
    Lora own = lora.of(weight);
    if (lora.ranks.empty() && lora.alphas.empty()) return own;
    for (const std::string& spelling : target_spellings(weight)) {
      if (const auto key = lora.ranks.find(spelling); key != lora.ranks.end()) matched_.insert(&key->first);
      if (const auto key = lora.alphas.find(spelling); key != lora.alphas.end()) matched_.insert(&key->first);
    }
    if (weight.fused.empty()) return own;
    const Lora& first = fused_settings_.try_emplace(weight.fused, own).first->second;
    require(own.rank == first.rank && own.alpha == first.alpha, "'", module_of(weight.name), "' is part of '",
            weight.fused, "', whose parts must all have the same rank and alpha; name that instead");
    return own;
  }

  const Lora* lora_;
  // An adapter's folder may name every module of a model, so targets are looked up, and not tried in turn.
  std::map<std::string_view, bool> target_has_matched_;
  std::set<std::string_view> retired_;
  std::set<const std::string*> matched_;  // The addresses of the keys of ranks and alphas that have matched.
  std::set<std::string, std::less<>> modules_;  // The last words of all modules, for a message.
  std::string tower_module_;                    // A message gives it as an example.
  // The first piece of each fused tensor decides these for the others.
  std::map<std::string, bool> fused_is_adapted_;
  std::map<std::string, Lora> fused_settings_;
};

}  // namespace megatrain::detail
