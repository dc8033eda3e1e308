// What tells a model from others, wherever its folder lies and however its files are laid out.
#pragma once

#include <map>
#include <string>

#include "training/model/model_source.hpp"
#include "training/stored/provenance.hpp"

namespace command {

/// The notes of a model's config begin with this.
inline constexpr const char* setting_prefix = "the model's ";

/// The model's part of a run's identity: its weights, its adapter and the meaning of its config. The first
/// call for a folder reads all of its weights.
std::map<std::string, std::string> model_traits(const ModelSource& model);

/// The config.json of the model's exports, from which `config_traits` finds its settings again.
std::string config_text(const ModelSource& model);
/// The notes of `model_traits` that begin with `setting_prefix`.
std::map<std::string, std::string> config_traits(const std::string& config);

/// What version 0.1 noted for --model: a hash of only the first values of each tensor.
std::string sampled_weights_note(const ModelSource& model);

/// The record of the model's weights before any step: it has the fields on the base and the adapter.
Provenance starting_provenance(const ModelSource& model);

/// Throws if the model's adapter records that it was trained on other weights, unless the options allow that.
void check_adapter_base(const ModelSource& model, const Options& options);

}  // namespace command
