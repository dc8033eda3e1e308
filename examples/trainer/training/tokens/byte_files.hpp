// Text for a model without a tokenizer, whose bytes are its tokens.
#pragma once

#include <filesystem>
#include <string>

#include "training/tokens/prepare_process.hpp"

namespace command {

bool is_plain_text(const std::filesystem::path& file);

/// Throws if a file holds records or binary data. Its bytes would teach a model their syntax, not their text.
void require_plain_text(const std::filesystem::path& file);

/// A file in the token cache, named after `entry`, that holds `files` end to end.
std::filesystem::path join_in_cache(const Paths& files, const std::string& entry);

}  // namespace command
