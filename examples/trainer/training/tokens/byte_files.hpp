// Text for a model without a tokenizer, whose tokens are the text's bytes.
#pragma once

#include <filesystem>
#include <string>

#include "training/support/files.hpp"

namespace command {

/// Whether the file holds neither records nor binary data, as far as its name and its start tell.
bool is_plain_text(const std::filesystem::path& file);

/// Throws unless the file is plain text. The bytes of records would teach a model their syntax, not their
/// text.
void require_plain_text(const std::filesystem::path& file);

/// Returns a file in the token cache, named after `entry`, that holds `files` end to end. It writes that file
/// unless the cache has it already.
std::filesystem::path join_in_cache(const Paths& files, const std::string& entry);

}  // namespace command
