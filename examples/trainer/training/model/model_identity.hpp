// What tells a model from all others, wherever its folder lies and however its files are laid out.
#pragma once

#include <string>

#include "training/events/listener.hpp"
#include "training/model/model_source.hpp"
#include "training/stored/provenance.hpp"
#include "training/support/notes.hpp"

namespace command {

/// Returns the model's share of a run's identity: notes on its weights, its adapter and its settings. The
/// first call reads all weights of the base.
Notes note_model(const ModelSource& model, Listener& listener);

/// Returns whether a note is one of the model's settings, such as "the model's hidden_size".
bool is_model_setting(const std::string& note_name);

/// Returns the text of the config.json that the model's exports get.
std::string config_text(const ModelSource& model);
/// Returns the notes on the settings of the model that has this config.json, as `note_model` gives them.
Notes note_settings(const std::string& config);

/// Returns what version 0.1 noted for --model. That was a hash of only the first values of each tensor.
std::string weights_note_of_version_0_1(const ModelSource& model);

/// Returns whether `note` is what a run without --frozen-format noted of this quantized model's weights.
bool is_note_of_expanded_weights(const std::string& note, const ModelSource& model, Listener& listener);

/// Returns the provenance of the model's weights before any step. It has only the base and the adapter.
Provenance starting_provenance(const ModelSource& model, Listener& listener);

/// Returns whether the run that made these `weights` began from this model's base.
bool is_base_of(const Provenance& weights, const ModelSource& model, Listener& listener);

/// Throws if the model's adapter records that it was trained on other weights, unless the user allows that.
void check_adapter_base(const ModelSource& model, Listener& listener);

}  // namespace command
