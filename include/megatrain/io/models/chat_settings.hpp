// How a model was taught to converse, which its export must say too.
#pragma once

#include <map>
#include <set>
#include <string>

#include "megatrain/core/types.hpp"

namespace megatrain {

struct ChatSettings {
  /// Jinja source by name; the main one is "default". If there are any, they replace the model's own.
  std::map<std::string, std::string> templates{};
  /// Generation stops on these, beside all that it stopped on before.
  std::set<Index> stop_tokens{};
  /// If its images were resized otherwise than its processor says, this JSON object has the keys that differ.
  std::string image_settings{};
};

}  // namespace megatrain
