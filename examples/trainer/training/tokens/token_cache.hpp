// The folder in which tokenized data is kept between runs: $XDG_CACHE_HOME/megatrain, or ~/.cache/megatrain.
//
// Tokens give their text away, so only the owner may read the folder. An entry is one token file,
// NAME.tokens, or a few, such as NAME.1of2.tokens. This version's names end in the revision, as in
// chats.jsonl-KEY.r3. The names of version 0.1 do not, and its entries are never removed, since nothing says
// which runs need them.
#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "training/tokens/prepare_process.hpp"

namespace command {

/// Empty if the environment names no home.
std::filesystem::path token_cache_folder();

/// Creates the folder if need be, and makes it private. Throws if it cannot be written.
std::filesystem::path open_token_cache();

/// The files of an entry, or none if one is missing or damaged. They count as used now.
Paths find_cached_tokens(const std::string& entry);

/// Notes that a file of the cache is used now. Returns false if there is no such file.
bool use_cached_file(const std::filesystem::path& file);

/// Removes the files that were used longest ago until the cache is within $MEGATRAIN_CACHE_LIMIT, or 20 GiB.
/// It spares those of unfinished runs and of version 0.1, and those that a command may be about to open.
void trim_token_cache();

/// Keeps the cache's files `names` until `release_tokens` is called for the same folder, or until a month
/// after this call if that folder has gone. It replaces an earlier pin of that folder. Neither call throws.
void pin_tokens(const std::filesystem::path& run, const std::set<std::string>& names);
void release_tokens(const std::filesystem::path& run);

}  // namespace command
