// The options that are passed on to megatrain-prepare, which tokenizes the data. See docs/data.md.
#pragma once

#include <optional>
#include <string>

#include "training/support/text.hpp"

namespace command {

class OptionSet;

/// These stay text, since only megatrain-prepare knows which values they may have.
struct PreparationOptions {
  std::string format{};
  std::string kind{};
  Words fields{};
  Words ignored_fields{};
  std::string encoding{};
  std::string delimiter{};
  std::string quotes{};
  bool skip_invalid = false;
  std::string chat_template{};
  bool as_chat = false;
  std::string template_date{};
  std::string template_kwargs{};
  bool real_markers = false;
  std::optional<Index> max_pixels{};
  bool show = false;
  std::optional<Index> show_count{};
};

/// The same options, spelled as arguments of megatrain-prepare.
struct PrepareArguments {
  Words deciding{};  ///< The arguments that can change the tokens. They are part of the cache's keys.
  Words showing{};   ///< The arguments that only ask for samples to be shown.
  /// The value of --chat-template. If it names a file or a folder, that content decides the tokens too.
  std::string chat_template{};
};

void declare_preparation_section(OptionSet& set, PreparationOptions& preparation);

PrepareArguments prepare_arguments(PreparationOptions preparation);

}  // namespace command
