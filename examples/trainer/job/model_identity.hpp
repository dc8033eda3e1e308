// What tells a model from others, wherever its folder lies and however its files are laid out.
#pragma once

#include <map>
#include <string>

#include "job/model_source.hpp"

namespace command {

/// A hash of every value that the model reads from its folder. It is empty for random weights. The first call
/// for a folder reads all of its weights.
std::string weights_fingerprint(const ModelSource& model);

/// The model's part of a run's identity.
std::map<std::string, std::string> model_traits(const ModelSource& model);

}  // namespace command
