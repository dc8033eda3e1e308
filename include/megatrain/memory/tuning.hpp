// Which of a model's parameters are trained, and by what. Tuning only edits the layouts: it moves parameters
// between groups, and declares adapters behind a layer's own parameters, whose numbers therefore stay.
#pragma once

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "megatrain/memory/layout.hpp"
#include "megatrain/memory/lora.hpp"
#include "megatrain/memory/token_rows.hpp"

namespace megatrain {

/// Globs are a shell's, on whole tensor names. A glob or a target that matches nothing is an error.
struct Tuning {
  std::optional<Lora> lora{};           ///< Freezes the model, and trains adapters.
  std::vector<std::string> freeze{};    ///< Adapters too.
  std::vector<std::string> unfreeze{};  ///< Wins over both of the above.
  /// Gives each trained parameter the number of its optimizer, where a trainer has several.
  std::function<int(const Param&)> rule{};
  /// The blocks' products round their factors to 8 bits. Not so those of the head, routers, experts and
  /// adapters, or of a matrix with a side that is no multiple of 16. It needs bf16, and a GPU from Ada or
  /// Hopper on.
  bool fp8 = false;
  /// Rows of the embedding and of the head that are trained although their table is frozen. They count as
  /// adapters.
  TokenRows token_rows{};
  /// Chooses the format in which each frozen matrix is stored. It is not asked about the token embedding,
  /// adapters or vectors, which stay plain. See docs/encodings.md.
  EncodingChoice encoding{};
  /// The kernels that expand the chosen encodings, from `expanders_for`. A plan needs none.
  Expanders expanders{};
};

/// For `Tuning::encoding`: the matrices of experts get `encoding`, and all others stay plain.
inline EncodingChoice expert_matrices_in(AnyEncoding encoding) {
  return [encoding = std::move(encoding)](const Param& matrix) {
    return matrix.projection && matrix.group.segment > 0 ? encoding : AnyEncoding();
  };
}

/// For `Tuning::encoding`: the weights of the blocks' `Linear`s get `encoding`, those of experts too. The
/// head and the routers stay plain, since rounding them costs much accuracy and saves few bytes.
inline EncodingChoice block_matrices_in(AnyEncoding encoding) {
  return [encoding = std::move(encoding)](const Param& matrix) {
    const bool is_chosen = matrix.projection && (matrix.projection->by_default || matrix.group.segment > 0);
    return is_chosen ? encoding : AnyEncoding();
  };
}

/// For `Tuning::rule`: 1 for the weight of a `Linear` and for its adapter, and 0 for all else, for trained
/// token rows and for the head, whose weight is named `head`. So `Muon` goes second in a list.
inline std::function<int(const Param&)> block_matrices(std::string_view head = "lm_head.weight") {
  return [prefix = module_of(head) + '.'](const Param& param) {
    const bool is_matrix = param.projection || (param.is_adapter && !param.rows_of);
    return is_matrix && !param.name.starts_with(prefix) ? 1 : 0;
  };
}

namespace detail {

class LayoutEditor {
 public:
  explicit LayoutEditor(const Tuning& tuning) : tuning_(&tuning) {
    if (!tuning.expanders.empty()) expanders_ = std::make_shared<const Expanders>(tuning.expanders);
    if (!tuning.lora) return;
    require(tuning.lora->rank >= 1 && tuning.lora->alpha >= 0 && std::isfinite(tuning.lora->scale()),
            "LoRA needs a rank of 1 or more and a positive alpha, not ", tuning.lora->rank, " and ",
            tuning.lora->alpha);
    for (const auto& [module, rank] : tuning.lora->ranks)
      require(rank >= 1, "LoRA needs a rank of 1 or more, not ", rank, " for '", module, "'");
    for (const auto& [module, alpha] : tuning.lora->alphas) {
      require(alpha > 0 && alpha <= std::numeric_limits<float>::max(), "LoRA needs a positive alpha, not ",
              alpha, " for '", module, "'");
    }
  }

  /// A model's first layer is its embedding, and its last the head.
  Layout operator()(const Layout& layout, bool is_first, bool is_last) {
    std::vector<Param> params = layout.params();
    if (tuning_->lora) add_adapters(params, *tuning_->lora);
    if (is_first) add_trained_rows(params, tuning_->token_rows.embedding, "embedding");
    if (is_last) add_trained_rows(params, own_head_rows(params, tuning_->token_rows), "head");
    for (Param& param : params) {
      if (param.size() == 0) continue;
      if (!param.is_adapter && param.name.size() > example_.size()) example_ = param.name;
      if (matches(tuning_->freeze, param)) param.group.frozen = true;
      if (!param.is_constant && matches(tuning_->unfreeze, param)) param.group.frozen = false;
      if (tuning_->rule) param.group.rule = tuning_->rule(param);
      if (param.group.frozen) param.group.rule = 0;
      if (tuning_->fp8 && suits_fp8(param)) any_fp8_ = param.projection->fp8 = true;
      choose_encoding(param, is_first);
    }
    require_frozen_table(params);
    return layout.with(std::move(params));
  }

  /// After the last layout.
  void check_all_matched() const {
    for (const auto* globs : {&tuning_->freeze, &tuning_->unfreeze}) {
      for (const std::string& glob : *globs) {
        require(matched_.contains(&glob), "no tensor matches '", glob,
                "'; a glob must match a whole name, such as '", example_,
                "', and a tied head has the embedding's");
      }
    }
    require(any_fp8_ || !tuning_->fp8,
            "fp8 needs matrices whose sides are multiples of 16, and the blocks have none");
    if (!tuning_->lora) return;
    require(!modules_.empty(), "the model has no Linear that could take an adapter");
    std::string known;
    for (const std::string& module : modules_) known += (known.empty() ? "" : ", ") + module;
    for (const std::string& target : tuning_->lora->targets) {
      require(matched_.contains(&target), "no linear layer matches the LoRA target '", target,
              "'; the model has ", known);
    }
    require_adapted(tuning_->lora->ranks, "a rank");
    require_adapted(tuning_->lora->alphas, "an alpha");
  }

 private:
  template <class Value>
  void require_adapted(const std::map<std::string, Value>& values, const char* setting) const {
    for (const auto& entry : values) {
      require(matched_.contains(&entry.first), "LoRA has ", setting, " for '", entry.first,
              "', but no module of that name gets an adapter");
    }
  }

  /// The engine copies single rows out of the token embedding, so that must stay plain.
  void choose_encoding(Param& param, bool is_first_layer) const {
    AnyEncoding& encoding = param.group.encoding;
    const bool is_embedding = is_first_layer && !param.projection;
    if (!param.group.frozen || param.shape.size() != 2 || param.is_adapter || is_embedding) {
      encoding = {};
      return;
    }
    if (tuning_->encoding) encoding = tuning_->encoding(param);
    if (encoding && expanders_) encoding = encoding.with_expanders(expanders_);
  }

  /// An expert has too few rows to repay the rounding of its weights.
  static bool suits_fp8(const Param& param) {
    return param.projection && param.projection->by_default && param.group.segment == 0 &&
           std::ranges::all_of(param.shape, [](Index side) { return side % 16 == 0; });
  }

  bool matches(const std::vector<std::string>& globs, const Param& param) {
    return any_of(globs, [&](const std::string& glob) {
      return fnmatch(glob.c_str(), param.name.c_str(), 0) == 0 ||
             (!param.fused.empty() && fnmatch(glob.c_str(), param.fused.c_str(), 0) == 0);
    });
  }

  /// Tries them all, to note each that fits.
  template <class Fits>
  bool any_of(const std::vector<std::string>& patterns, Fits fits) {
    bool found = false;
    for (const std::string& pattern : patterns) {
      if (!fits(pattern)) continue;
      matched_.insert(&pattern);
      found = true;
    }
    return found;
  }

  bool wants_adapter(const Param& param, const Lora& lora) {
    if (!param.projection) return false;
    const std::string module = module_of(param.name);
    if (param.size() > 0) modules_.insert(module.substr(module.rfind('.') + 1));
    if (!param.fused.empty()) modules_.insert(param.fused.substr(param.fused.rfind('.') + 1));
    if (lora.targets.empty()) return param.size() > 0 && param.projection->by_default;
    const bool wanted = any_of(lora.targets, [&](const std::string& target) {
      return is_target(module, target) || is_target(param.fused, target);
    });
    if (!param.fused.empty()) {
      require(fused_.emplace(param.fused, wanted).first->second == wanted, "'", module, "' is part of '",
              param.fused, "', which takes an adapter whole or not at all; name that, or all its parts");
    }
    require(
        !wanted || param.size() > 0, "'", module,
        "' is tied to the token embedding, which merging its adapter would change too; leave it out of the "
        "targets, or unfreeze the embedding");
    return wanted;
  }

  /// The settings of a weight's adapter. It notes the keys that fit the weight.
  Lora settings_of(const Param& weight, const Lora& lora) {
    Lora own = lora.of(weight);
    if (lora.ranks.empty() && lora.alphas.empty()) return own;
    for (const std::string& spelling : target_spellings(weight)) {
      if (const auto key = lora.ranks.find(spelling); key != lora.ranks.end()) matched_.insert(&key->first);
      if (const auto key = lora.alphas.find(spelling); key != lora.alphas.end()) matched_.insert(&key->first);
    }
    if (weight.fused.empty()) return own;
    const Lora& first = fused_settings_.emplace(weight.fused, own).first->second;
    require(own.rank == first.rank && own.alpha == first.alpha, "'", module_of(weight.name), "' is part of '",
            weight.fused, "', whose parts must all have the same rank and alpha; name that instead");
    return own;
  }

  /// The As of matrices that are joined are joined too, since they have one input.
  void add_adapters(std::vector<Param>& params, const Lora& lora) {
    std::vector<Param> as, bs;
    bool sibling_adapted = false;
    for (Param& weight : params) {
      weight.group.frozen = true;
      sibling_adapted = sibling_adapted && weight.joined;
      if (!wants_adapter(weight, lora)) continue;
      const Lora own = settings_of(weight, lora);
      const Index inputs = weight.shape.at(weight.projection->transposed ? 0 : 1);
      const auto [a, b] = adapter_names(weight.name);
      const ParamGroup group{.small = true, .segment = weight.group.segment};
      // B starts at zero, so the model starts as it was. A starts as the weight of a torch.nn.Linear does.
      if (!sibling_adapted || weight.fused.empty()) {
        as.push_back({a,
                      {own.rank, inputs},
                      Init::uniform(1 / std::sqrt(static_cast<float>(inputs))),
                      sibling_adapted,
                      group});
      }
      sibling_adapted = true;
      weight.projection->adapter = {params.size() + as.size() - 1, params.size() + bs.size(), own.scale()};
      bs.push_back({.name = b, .shape = {weight.size() / inputs, own.rank}, .group = group});
    }
    for (Param& weight : params) {
      if (weight.projection && weight.projection->adapter) weight.projection->adapter->b += as.size();
    }
    as.insert(as.end(), bs.begin(), bs.end());
    for (Param& half : as) {
      half.is_adapter = true;
      params.push_back(std::move(half));
    }
  }

  const Tuning* tuning_;
  std::shared_ptr<const Expanders> expanders_;
  std::set<const std::string*> matched_;
  std::set<std::string> modules_;
  std::map<std::string, bool> fused_;  // Whether each is adapted.
  std::map<std::string, Lora> fused_settings_;
  std::string example_;
  bool any_fp8_ = false;
};

}  // namespace detail

/// `Model::layouts` calls it. A loop of your own does so before it makes its streamed passes.
inline std::vector<Layout> tune(std::vector<Layout> layouts, const Tuning& tuning) {
  if (!tuning.lora && tuning.freeze.empty() && tuning.unfreeze.empty() && !tuning.rule && !tuning.fp8 &&
      tuning.token_rows.empty() && !tuning.encoding && tuning.expanders.empty())
    return layouts;
  detail::LayoutEditor edit(tuning);
  for (Layout& layout : layouts)
    layout = edit(layout, &layout == &layouts.front(), &layout == &layouts.back());
  edit.check_all_matched();
  return layouts;
}

}  // namespace megatrain
