#include "training/model/model_tuning.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <cstddef>
#include <set>
#include <sstream>
#include <utility>

#include "megatrain/io/checkpoints/checkpoint.hpp"
#include "megatrain/io/models/architecture.hpp"

namespace command {
namespace {

/// Replaces the target `all-linear` by what PEFT takes it for: every linear layer of the text model but the
/// head. That includes routers and experts in the families whose folders still store those as linear layers,
/// and a router that is one in transformers too. It leaves out those on which PEFT refuses an adapter.
void expand_all_linear(megatrain::Lora& lora, const megatrain::Architecture& architecture) {
  if (std::erase(lora.targets, "all-linear") == 0) return;
  const bool includes_experts = !architecture.family().stores_fused;
  std::set<std::string> targets(lora.targets.begin(), lora.targets.end());
  for (const megatrain::Param& tensor : megatrain::tensors_in(architecture.layouts())) {
    if (!tensor.projection || !tensor.projection->peft_adapts || tensor.is_in_tower) continue;
    const bool is_of_mixture = architecture.composition().fused.contains(tensor.name);
    if (tensor.name == architecture.model().head.name || (is_of_mixture && !includes_experts)) continue;
    targets.insert(lora_target_of(tensor));

    // An expert's fused gate and up projection stands for two layers, so PEFT doubles its rank and its alpha.
    if (tensor.fused.empty() || !tensor.joined) continue;
    const std::string module = tensor.fused.substr(tensor.fused.rfind('.') + 1);
    lora.ranks[module] = 2 * lora.rank;
    lora.alphas[module] = 2 * lora.alpha_or_default();
  }
  lora.targets.assign(targets.begin(), targets.end());
}

bool is_all_zero(const megatrain::Param& tensor, const megatrain::TensorSource& weights) {
  std::vector<float> values(static_cast<std::size_t>(tensor.size()));
  weights(tensor, 0, megatrain::view_of(values));
  return std::ranges::all_of(values, [](float value) { return value == 0; });
}

/// Returns 0 if there is no such note.
double real_note(const Notes& notes, const std::string& name) {
  double value = 0;
  if (notes.contains(name)) std::istringstream(notes.at(name)) >> value;
  return value;
}

}  // namespace

megatrain::Tuning with_typed_tuning(megatrain::Tuning tuning, const ModelRequest& request,
                                    const megatrain::Architecture& architecture) {
  const TuningOptions& typed = request.tuning;
  if (typed.lora) {
    tuning.lora = {.rank = *typed.lora, .alpha = typed.lora_alpha.value_or(0), .targets = typed.lora_targets};
    expand_all_linear(*tuning.lora, architecture);
  }

  // In a vision-language folder, the text model's tensors have a prefix, which the user may have typed.
  // The tower's have several spellings too.
  const auto without_prefix = [&](const std::string& glob) {
    return architecture.own_name(glob).value_or(glob);
  };
  for (const std::string& glob : typed.freeze) tuning.freeze.push_back(without_prefix(glob));

  // So far `unfreeze` names the tensors that the adapter trains whole. Since version 0.2, --freeze wins over
  // that.
  if (!request.resumes_version_0_1() && !tuning.freeze.empty()) {
    const std::set<std::string> frozen = megatrain::matching_tensors(architecture.layouts(), tuning.freeze);
    std::erase_if(tuning.unfreeze, [&](const std::string& name) {
      return frozen.contains(name) || matches_any(tuning.freeze, name);
    });
  }
  for (const std::string& glob : typed.unfreeze) tuning.unfreeze.push_back(without_prefix(glob));
  return tuning;
}

bool reaches_beyond(const megatrain::Architecture& architecture, const megatrain::Tuning& tuning,
                    const TuningOptions& typed) {
  if (typed.freeze.empty() && typed.unfreeze.empty() && typed.lora_targets.empty()) return false;
  try {
    static_cast<void>(megatrain::tune(architecture.layouts(), tuning));
    return false;
  } catch (const megatrain::InvalidArgument&) {
    return true;
  }
}

void require_frozen_tensors_to_unfreeze(const megatrain::Architecture& architecture,
                                        const megatrain::Tuning& tuning, const TuningOptions& typed) {
  if (typed.unfreeze.empty() || tuning.lora || !tuning.freeze.empty()) return;
  const std::set<std::string> named = megatrain::matching_tensors(architecture.layouts(), tuning.unfreeze);
  if (std::ranges::all_of(named,
                          [&](const std::string& name) { return architecture.tower_name(name).has_value(); }))
    return;
  throw UsageError(text("nothing ", architecture.takes_images() ? "but the tower " : "",
                        "is frozen for --unfreeze to undo; add --freeze '*' to train those tensors alone"));
}

std::string lora_target_of(const megatrain::Param& weight) {
  return weight.fused.empty() ? megatrain::module_of(weight.name) : weight.fused;
}

bool matches_any(const Words& globs, const std::string& name) {
  return std::ranges::any_of(
      globs, [&](const std::string& glob) { return ::fnmatch(glob.c_str(), name.c_str(), 0) == 0; });
}

bool trains_anything(const std::vector<megatrain::Layout>& layouts, const megatrain::TensorSource& weights) {
  for (const megatrain::Layout& layout : layouts) {
    const std::vector<megatrain::Param>& params = layout.params();
    for (const megatrain::Param& tensor : params) {
      if (tensor.size() == 0) continue;
      const bool is_lora_matrix = tensor.is_adapter && !tensor.rows_of;
      if (!tensor.group.frozen && !is_lora_matrix) return true;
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
  for (const megatrain::Param& tensor : megatrain::tensors_in(architecture.layouts())) {
    const std::string matrix_b = megatrain::adapter_names(tensor.name).second;
    if (!tensor.projection || !checkpoint.holds(matrix_b)) continue;
    lora.rank = checkpoint.shape(matrix_b).back();
    const std::string target = lora_target_of(tensor);
    if (std::ranges::count(lora.targets, target) == 0) lora.targets.push_back(target);
  }
  if (lora.targets.empty()) return {};

  // A run that began with --adapter has noted the scale, and one that began with --lora has noted the alpha.
  const Notes& notes = checkpoint.state().notes;
  const double scale = real_note(notes, "the adapter's scale");
  lora.alpha = scale > 0 ? scale * static_cast<double>(lora.rank) : real_note(notes, "--lora-alpha");
  return {.lora = std::move(lora), .unfreeze = {"*"}};
}

}  // namespace command
