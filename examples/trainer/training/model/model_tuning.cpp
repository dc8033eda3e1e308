#include "training/model/model_tuning.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <cstddef>
#include <set>
#include <sstream>
#include <utility>

#include "megatrain/io/checkpoints/checkpoint.hpp"
#include "megatrain/io/models/architecture.hpp"
#include "training/stored/stored_run.hpp"

namespace command {
namespace {

std::string last_part(const std::string& name) { return name.substr(name.rfind('.') + 1); }

/// Replaces the target `all-linear` by what PEFT takes it for: every linear layer but the head. Routers and
/// experts count in the families whose folders still store them as linear layers. There PEFT doubles the rank
/// and the alpha of an expert's fused gate and up projection, which stand for two layers.
void expand_all_linear(megatrain::Lora& lora, const megatrain::Architecture& architecture) {
  if (std::erase(lora.targets, "all-linear") == 0) return;
  const bool with_experts = !architecture.family().stores_fused;
  std::set<std::string> targets(lora.targets.begin(), lora.targets.end());
  for (const megatrain::Param& tensor : megatrain::tensors_of(architecture.model().layouts())) {
    if (!tensor.projection) continue;
    const bool in_mixture = architecture.composition().fused.contains(tensor.name);
    if (!tensor.projection->by_default && !(in_mixture && with_experts)) continue;
    targets.insert(tensor.fused.empty() ? megatrain::module_of(tensor.name) : tensor.fused);
    if (tensor.fused.empty() || !tensor.joined) continue;
    lora.ranks[last_part(tensor.fused)] = 2 * lora.rank;
    lora.alphas[last_part(tensor.fused)] = 2 * lora.alpha_or_default();
  }
  lora.targets.assign(targets.begin(), targets.end());
}

bool is_all_zero(const megatrain::Param& tensor, const megatrain::TensorSource& weights) {
  std::vector<float> values(static_cast<std::size_t>(tensor.size()));
  weights(tensor, 0, megatrain::view_of(values));
  return std::ranges::all_of(values, [](float value) { return value == 0; });
}

}  // namespace

bool matches_any(const std::vector<std::string>& globs, const std::string& name) {
  return std::ranges::any_of(
      globs, [&](const std::string& glob) { return ::fnmatch(glob.c_str(), name.c_str(), 0) == 0; });
}

megatrain::Tuning typed_tuning(const Options& options, const megatrain::Architecture& architecture,
                               megatrain::Tuning tuning) {
  if (options.lora) {
    tuning.lora = {
        .rank = *options.lora, .alpha = options.lora_alpha.value_or(0), .targets = options.lora_targets};
    expand_all_linear(*tuning.lora, architecture);
  }
  // A vision-language folder's own prefix is understood too.
  const auto own = [&](const std::string& glob) { return architecture.text_name(glob).value_or(glob); };
  for (const std::string& glob : options.freeze) tuning.freeze.push_back(own(glob));
  // So far, `unfreeze` has the names of the tensors that the adapter trains whole.
  if (!began_in_version_0_1(options))
    std::erase_if(tuning.unfreeze, [&](const std::string& name) { return matches_any(tuning.freeze, name); });
  for (const std::string& glob : options.unfreeze) tuning.unfreeze.push_back(own(glob));
  return tuning;
}

bool trains_anything(const std::vector<megatrain::Layout>& layouts, const megatrain::TensorSource& weights) {
  for (const megatrain::Layout& layout : layouts) {
    const std::vector<megatrain::Param>& params = layout.params();
    for (const megatrain::Param& tensor : params) {
      if (tensor.size() == 0) continue;
      if (!tensor.group.frozen && (!tensor.is_adapter || tensor.rows_of)) return true;
      if (!tensor.projection || !tensor.projection->adapter) continue;
      const megatrain::Param& a = params[tensor.projection->adapter->a];
      const megatrain::Param& b = params[tensor.projection->adapter->b];
      if (!b.group.frozen || (!a.group.frozen && !is_all_zero(b, weights))) return true;
    }
  }
  return false;
}

megatrain::Tuning tuning_without_origin(const megatrain::Checkpoint& checkpoint,
                                        const megatrain::Architecture& architecture) {
  megatrain::Lora lora;
  for (const megatrain::Param& tensor : megatrain::tensors_of(architecture.model().layouts())) {
    const std::string b = megatrain::adapter_names(tensor.name).second;
    if (!tensor.projection || !checkpoint.holds(b)) continue;
    lora.rank = checkpoint.shape(b).back();
    const std::string target = tensor.fused.empty() ? megatrain::module_of(tensor.name) : tensor.fused;
    if (std::ranges::count(lora.targets, target) == 0) lora.targets.push_back(target);
  }
  if (lora.targets.empty()) return {};
  const auto noted_number = [&](const std::string& name) {
    const auto& notes = checkpoint.state().notes;
    double value = 0;
    if (notes.contains(name)) std::istringstream(notes.at(name)) >> value;
    return value;
  };
  const double scale = noted_number("the adapter's scale");  // Of a run that began with --adapter.
  lora.alpha = scale > 0 ? scale * static_cast<double>(lora.rank) : noted_number("--lora-alpha");
  return {.lora = std::move(lora), .unfreeze = {"*"}};
}

}  // namespace command
