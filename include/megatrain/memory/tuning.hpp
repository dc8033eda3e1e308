// Says which of a model's parameters are trained, by which optimizer, and how the frozen ones are stored.
// Tuning only edits the layouts: it moves parameters between groups, and declares adapters behind a layer's
// own parameters, whose numbers therefore stay the same.
#pragma once

#include <fnmatch.h>

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "megatrain/memory/adapter_declarer.hpp"
#include "megatrain/memory/layout.hpp"
#include "megatrain/memory/lora.hpp"
#include "megatrain/memory/token_rows.hpp"

namespace megatrain {

/// A model's `tuning`. By default all parameters are trained.
///
///   model.tuning = {.lora = Lora{.rank = 16}, .unfreeze = {"*norm.weight"}};
///
/// Globs are a shell's, and match whole tensor names. A glob or a target that matches nothing is an error.
///
/// A model's tower is frozen unless `unfreeze` or a target names it. One that matches anything in the rest of
/// the model, as "q_proj" does, leaves the tower alone. In all globs and targets, "tower" stands for the
/// whole tower, and "projector" for its projector. With more behind a dot, as in "tower.q_proj" and
/// "tower.*norm*", they stand for those of its names that end so.
struct Tuning {
  std::optional<Lora> lora{};           ///< It freezes the model, and adds adapters that are trained.
  std::vector<std::string> freeze{};    ///< These globs can freeze adapters too.
  std::vector<std::string> unfreeze{};  ///< These win over `lora` and `freeze`.
  /// Gives each trained parameter the number of its optimizer, where a trainer has several.
  std::function<int(const Param&)> rule{};
  /// The blocks' matrix multiplications round their factors to 8 bits. Those of the head, routers, experts
  /// and adapters do not, and nor do those of a matrix with a side that is no multiple of 16. It needs bf16,
  /// and a GPU from Ada or Hopper on.
  bool fp8 = false;
  /// Rows of the embedding and of the head that are trained although their table is frozen. They count as
  /// adapters.
  TokenRows token_rows{};
  /// Chooses the format in which each frozen matrix is stored. It is not asked about the token embedding,
  /// adapters or vectors, which stay plain. See docs/library.md.
  EncodingChoice encoding{};
  /// The kernels that expand the chosen encodings, from `expanders_for`. A plan needs none.
  Expanders expanders{};
};

/// For `Tuning::encoding`: the matrices of experts get `encoding`, and all others stay plain.
inline EncodingChoice expert_matrices_in(AnyEncoding encoding) {
  return [encoding = std::move(encoding)](const Param& matrix) {
    return is_expert_matrix(matrix) ? encoding : AnyEncoding();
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

/// Matches globs with tensors, and remembers which have matched. An adapter's folder may name hundreds of
/// tensors in full, so a glob without a wildcard is looked up. The globs must outlive the list.
class GlobList {
 public:
  explicit GlobList(const std::vector<std::string>& globs) {
    for (const std::string& glob : globs) {
      is_matched_[glob] = false;
      if (glob.find_first_of("*?[\\") != std::string::npos) with_wildcards_.push_back(&glob);
      if (glob.starts_with("tower") || glob.starts_with("projector")) with_tower_word_.push_back(&glob);
    }
  }

  /// It tries all globs, so that each one that matches is noted.
  bool matches(const Param& param) {
    const bool matches_name = matches(param.name);
    const bool matches_fused = !param.fused.empty() && matches(param.fused);
    const bool matches_word = matches_in_tower(param);
    return matches_name || matches_fused || matches_word;
  }

  /// The wildcards that have matched so far match nothing from now on.
  void retire_matched() {
    std::erase_if(with_wildcards_, [this](const std::string* glob) { return has_matched(*glob); });
  }

  [[nodiscard]] bool has_matched(const std::string& glob) const { return is_matched_.at(glob); }

 private:
  bool matches(const std::string& name) {
    const auto same = is_matched_.find(name);
    bool found = same != is_matched_.end();
    if (found) same->second = true;
    for (const std::string* glob : with_wildcards_) {
      if (fnmatch(glob->c_str(), name.c_str(), 0) != 0) continue;
      is_matched_[*glob] = true;
      found = true;
    }
    return found;
  }

  bool matches_in_tower(const Param& param) {
    bool found = false;
    for (const std::string& word : tower_words(param)) {
      for (const std::string* glob : with_tower_word_) {
        bool fits = *glob == word;
        for_each_spelling(param.name, [&](std::string_view end) {
          fits = fits || fnmatch(glob->c_str(), concat(word, '.', end).c_str(), 0) == 0;
        });
        if (fits) is_matched_[*glob] = true;
        found = found || fits;
      }
    }
    return found;
  }

  std::map<std::string_view, bool> is_matched_;
  std::vector<const std::string*> with_wildcards_;
  std::vector<const std::string*> with_tower_word_;
};

/// Applies a tuning to a model's layouts, one after another. The tuning must outlive it.
class LayoutEditor {
 public:
  explicit LayoutEditor(const Tuning& tuning)
      : tuning_(&tuning),
        freeze_(tuning.freeze),
        unfreeze_(tuning.unfreeze),
        unfreeze_constants_(tuning.unfreeze) {
    if (tuning.lora) adapters_.emplace(*tuning.lora);
    if (!tuning.expanders.empty()) expanders_ = std::make_shared<const Expanders>(tuning.expanders);
  }

  /// A model's first layer is its embedding, and its last the head.
  Layout edit(const Layout& layout, bool is_first, bool is_last) {
    // 1. Declare the new parameters, so that the globs see them too.
    std::vector<Param> params = layout.params();
    if (adapters_) adapters_->add_to(params);
    if (is_first) add_trained_rows(params, tuning_->token_rows.embedding, "embedding");
    if (is_last) add_trained_rows(params, own_head_rows(params, tuning_->token_rows), "head");

    // 2. Choose each parameter's group. Its optimizer and its encoding depend on whether it is frozen.
    for (Param& param : params) {
      if (param.size() == 0 || param.is_teachers) continue;
      std::string& longest = param.is_in_tower ? longest_name_in_tower_ : longest_name_;
      if (!param.is_adapter && param.name.size() > longest.size()) longest = param.name;
      if (freeze_.matches(param)) param.group.frozen = true;
      if (param.is_constant) unfreeze_constants_.matches(param);
      if (!param.is_constant && unfreeze_.matches(param)) param.group.frozen = false;
      if (tuning_->rule) param.group.rule = tuning_->rule(param);
      if (param.group.frozen) param.group.rule = 0;
      if (tuning_->fp8 && suits_fp8(param)) {
        param.projection->fp8 = true;
        any_fp8_ = true;
      }
      choose_encoding(param, is_first);
    }
    require_frozen_table(params);
    return layout.with(std::move(params));
  }

  /// Call it after all other layouts, and before those of the tower. What has matched by then leaves the
  /// tower frozen.
  void begin_tower() {
    unfreeze_.retire_matched();
    if (adapters_) adapters_->retire_matched();
  }

  /// Call it after the last layout.
  void check_all_matched() const {
    require_matched(tuning_->freeze, freeze_);
    for (const std::string& glob : tuning_->unfreeze) {
      require(unfreeze_.has_matched(glob) || !unfreeze_constants_.has_matched(glob), "'", glob,
              "' matches only constants, which are never trained");
    }
    require_matched(tuning_->unfreeze, unfreeze_);
    require(any_fp8_ || !tuning_->fp8,
            "fp8 needs matrices whose sides are multiples of 16, and the blocks have none");
    if (adapters_) adapters_->check_all_matched();
  }

 private:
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

  void require_matched(const std::vector<std::string>& globs, const GlobList& list) const {
    const std::string of_tower = longest_name_in_tower_.empty()
                                     ? ""
                                     : concat(". 'tower' names the whole tower, whose tensors are such as '",
                                              longest_name_in_tower_, "', and 'projector' its projector");
    for (const std::string& glob : globs) {
      require(list.has_matched(glob), "no tensor matches '", glob,
              "'; a glob must match a whole name, such as '", longest_name_,
              "', and a tied head has the embedding's", of_tower);
    }
  }

  const Tuning* tuning_;
  GlobList freeze_;
  GlobList unfreeze_;
  GlobList unfreeze_constants_;  // The same globs, tried on constants for a message.
  std::optional<AdapterDeclarer> adapters_;
  std::shared_ptr<const Expanders> expanders_;
  std::string longest_name_;  // A message gives it as an example.
  std::string longest_name_in_tower_;
  bool any_fp8_ = false;
};

}  // namespace detail

/// The names of the tensors that any of the globs matches, as those of `Tuning::freeze` do.
inline std::set<std::string> matching_tensors(const std::vector<Layout>& layouts,
                                              const std::vector<std::string>& globs) {
  detail::GlobList list(globs);
  std::set<std::string> names;
  for (const Param& tensor : tensors_in(layouts)) {
    if (list.matches(tensor)) names.insert(tensor.name);
  }
  return names;
}

/// Applies a tuning. `Model::layouts` calls it, and a loop of your own does so before it makes its streamed
/// passes.
inline std::vector<Layout> tune(std::vector<Layout> layouts, const Tuning& tuning) {
  if (!tuning.lora && tuning.freeze.empty() && tuning.unfreeze.empty() && !tuning.rule && !tuning.fp8 &&
      tuning.token_rows.empty() && !tuning.encoding && tuning.expanders.empty())
    return layouts;
  detail::LayoutEditor editor(tuning);
  const auto edit_all = [&](bool of_tower) {
    for (Layout& layout : layouts) {
      if (std::ranges::any_of(layout.params(), &Param::is_in_tower) == of_tower)
        layout = editor.edit(layout, &layout == &layouts.front(), &layout == &layouts.back());
    }
  };
  edit_all(/*of_tower=*/false);
  editor.begin_tower();
  edit_all(/*of_tower=*/true);
  editor.check_all_matched();
  return layouts;
}

}  // namespace megatrain
