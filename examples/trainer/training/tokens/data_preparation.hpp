// Turns the user's files into files that a `megatrain::Dataset` reads, with the help of the token cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "training/events/listener.hpp"
#include "training/options/preparation.hpp"
#include "training/support/files.hpp"
#include "training/tokens/token_keys.hpp"

namespace command {

/// More files than this are tokenized together, so that neither the cache nor a run has to open each one.
inline constexpr std::size_t most_files_tokenized_apart = 16;

struct PrepareRequest {
  /// The user's files. Files of different groups never share a token file.
  std::vector<Paths> groups{};
  /// The folder with the tokenizer. It is empty if the bytes of text are the tokens.
  std::filesystem::path tokenizer_folder{};
  bool takes_images = false;  ///< Whether the model does. That folder then has its image processor too.
  PrepareArguments arguments{};
  /// How the resumed run tokenized its data. Those tokens are used if the cache still has all of them.
  std::optional<Tokenization> stored{};
  /// Whether version 0.1 began that run. That version made a token file of each file, and read any file as
  /// bytes.
  bool as_version_0_1 = false;
  /// The folder of the base model, whose tokenizer version 0.1 used with any adapter.
  std::filesystem::path base_folder{};
};

/// A file that a dataset can read.
struct PreparedFile {
  enum class Origin : std::uint8_t {
    given,     ///< It is one of the user's own files.
    cached,    ///< It lies in the cache, and megatrain-prepare did not run for it.
    tokenized  ///< megatrain-prepare has just written it into the cache.
  };

  std::filesystem::path path{};
  std::filesystem::path source{};  ///< The first of the user's files behind it, which messages name.
  Origin origin = Origin::given;
};

struct PreparedData {
  std::vector<std::vector<PreparedFile>> groups{};  ///< One for each group of the request.
  std::optional<Tokenization> tokenization{};       ///< It is empty if no file needed a tokenizer.
};

/// Token files stay as they are, and so does plain text for a model without a tokenizer. All other files go
/// through one process of megatrain-prepare, unless their tokens are in the cache. That program shows its own
/// progress on standard error. A failure throws a `megatrain::Error`.
PreparedData prepare_data(const PrepareRequest& request, Listener& listener);

}  // namespace command
