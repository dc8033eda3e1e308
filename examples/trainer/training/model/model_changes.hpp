// Where a run's model differs from its folder's: rows for added tokens, and a longer context.
#pragma once

#include <filesystem>

#include "megatrain/io/models/architecture.hpp"
#include "training/options/options.hpp"

namespace command {

/// With a row for each added token of the tokenizer in `folder`, unless the options or a resumed run say no.
megatrain::Architecture with_added_tokens(const megatrain::Architecture& model,
                                          const std::filesystem::path& folder, const Options& options);

/// As --yarn asks.
megatrain::Architecture with_context(const megatrain::Architecture& model, const Options& options);

}  // namespace command
