// Turns the files that the user names into files that a Dataset reads.
#pragma once

#include <filesystem>
#include <vector>

namespace command {

/// Returns one path for each of `data`, in order.
///
/// Token files stay as they are, and so does text for a model without a tokenizer, whose bytes are its
/// tokens. Any other file goes through megatrain-prepare with the tokenizer in `model_folder`, unless an
/// earlier result lies in the cache ($XDG_CACHE_HOME/megatrain, or ~/.cache/megatrain). Progress goes to
/// standard error, and nothing to standard output. Throws a `megatrain::Error` on failure.
std::vector<std::filesystem::path> prepare_data(const std::vector<std::filesystem::path>& data,
                                                const std::filesystem::path& model_folder,
                                                bool has_tokenizer);

}  // namespace command
