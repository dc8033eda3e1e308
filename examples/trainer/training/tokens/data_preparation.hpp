// Turns the files that the user names into files that a Dataset reads.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "training/options/preparation.hpp"
#include "training/tokens/prepare_process.hpp"
#include "training/tokens/token_keys.hpp"

namespace command {

/// More files than this are tokenized together, so that neither the cache nor a run has to open each one.
inline constexpr std::size_t few_files = 16;

struct PreparedFile {
  enum class Origin : std::uint8_t { given, cached, tokenized };

  std::filesystem::path path;
  std::filesystem::path source;  ///< The first of the user's files behind it.
  Origin origin = Origin::given;
};

struct PrepareRequest {
  /// Files of different groups never share a result.
  std::vector<Paths> groups;
  /// It is empty for a model without a tokenizer.
  std::filesystem::path tokenizer_folder;
  PrepareArguments arguments;
  /// That of the run which is resumed. Its tokens are used if the cache still has all of them.
  std::optional<Tokenization> stored;
  /// Whether version 0.1 began that run. It made a token file of each file, and read any file as bytes.
  bool as_version_0_1 = false;
  /// The folder of the base model, whose tokenizer version 0.1 used with any adapter.
  std::filesystem::path base_folder;
};

struct PreparedData {
  std::vector<std::vector<PreparedFile>> groups;
  /// How the text among it was tokenized, if there is any.
  std::optional<Tokenization> tokenization;
};

/// Token files stay as they are, and so does plain text for a model without a tokenizer, whose bytes are its
/// tokens. All other files go through one process of megatrain-prepare, unless their tokens are in the cache.
/// Progress goes to standard error, and nothing to standard output. Throws a `megatrain::Error` on failure.
PreparedData prepare_data(const PrepareRequest& request);

}  // namespace command
