// Turns the files that the user names into files that a Dataset reads.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "options/preparation.hpp"

namespace command {

/// Raise it whenever megatrain-prepare gives other tokens or masks for the same input.
inline constexpr int preparation_revision = 3;

struct PreparedFile {
  enum class Origin : std::uint8_t { given, cached, tokenized };

  std::filesystem::path path;
  Origin origin = Origin::given;
};

/// Returns one file for each of `data`, in order.
///
/// Token files stay as they are, and so does text for a model without a tokenizer, whose bytes are its
/// tokens. Any other file goes through megatrain-prepare with the tokenizer in `model_folder`, unless an
/// earlier result lies in the cache ($XDG_CACHE_HOME/megatrain, or ~/.cache/megatrain). Progress goes to
/// standard error, and nothing to standard output. Throws a `megatrain::Error` on failure.
std::vector<PreparedFile> prepare_data(const std::vector<std::filesystem::path>& data,
                                       const std::filesystem::path& model_folder, bool has_tokenizer,
                                       const PrepareArguments& arguments = {});

/// `data`, with what an earlier revision made of each file in its place. Empty unless all are in the cache.
std::vector<std::string> earlier_tokens(const std::vector<std::string>& data,
                                        const std::filesystem::path& model_folder,
                                        const std::string& revision);

}  // namespace command
