// What each id means to a model's tokenizer. A token file that the user brings is checked against that.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "megatrain/core/types.hpp"

namespace command {

using TokenIds = std::map<std::string, megatrain::Index>;

struct Vocabulary {
  /// A hash of all tokens but the added ones, as megatrain-prepare writes it into token files
  /// (docs/formats.md).
  std::string fingerprint{};
  TokenIds ids{};  ///< The ids of all tokens, the added ones too.

  /// Returns one more than the highest id.
  [[nodiscard]] megatrain::Index size() const;
};

/// Reads the tokenizer.json and tokenizer_config.json in `folder`, which takes a while for a large
/// vocabulary. It returns nothing if there is no tokenizer.json.
std::optional<Vocabulary> read_vocabulary(const std::filesystem::path& folder);

}  // namespace command
