// The options that train and eval pass on to megatrain-prepare. See docs/data.md.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "megatrain/core/types.hpp"

namespace command {

class OptionSet;

struct Preparation {
  std::string format;
  std::string kind;
  std::vector<std::string> fields;
  std::vector<std::string> ignored_fields;
  std::string encoding;
  std::string delimiter;
  std::string quotes;
  bool skip_invalid = false;
  std::string chat_template;
  bool as_chat = false;
  std::string template_date;
  std::string template_kwargs;
  bool real_markers = false;
  bool show = false;
  std::optional<megatrain::Index> show_count;
};

/// A `Preparation` as megatrain-prepare takes it.
struct PrepareArguments {
  std::vector<std::string> deciding{};  ///< Those that can change the tokens.
  std::vector<std::string> showing{};
  std::string
      chat_template{};  ///< A file or a folder whose content decides the tokens too, or any other name.
};

void declare_preparation(OptionSet& set, Preparation& preparation);

PrepareArguments prepare_arguments(Preparation preparation);

}  // namespace command
