// The folder in which tokenized data stays between runs: $XDG_CACHE_HOME/megatrain, or ~/.cache/megatrain.
//
//     chats.jsonl-KEY.r3.tokens        an entry of one file, of revision 3; token_keys.hpp makes the name
//     mixed.jsonl-KEY.r3.1of2.tokens   an entry of several files, one for each form of data
//     chats.jsonl-KEY.tokens           an entry of version 0.1. Nothing says which runs need it, so it stays
//     runs/HASH                        a pin: the names of the files that an unfinished run needs
//
// Tokens give their text away, so only the owner may read the folder. Several runs may use it at once.
#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "training/events/listener.hpp"
#include "training/support/files.hpp"

namespace command {

/// Returns the folder's path, or an empty one if the environment names no home.
std::filesystem::path token_cache_folder();

/// Creates the folder if need be, makes it private, and returns it. It throws if the folder cannot be
/// written.
std::filesystem::path open_token_cache();

/// Returns the files of an entry, which then count as used now. It returns none if one of them is missing. A
/// damaged entry is reported and removed.
Paths find_cached_tokens(const std::string& entry, Listener& listener);
/// These two take all files of one entry.
void rename_cached_tokens(const Paths& files, const std::string& entry);
void remove_cached_tokens(const Paths& files);

/// Notes that a file of the cache is used now, and makes it private. It returns false if there is no such
/// file.
bool use_cached_file(const std::filesystem::path& file);

/// Removes the files that were used longest ago, until the cache is within $MEGATRAIN_CACHE_LIMIT, or 20 GiB.
/// It spares pinned files, the entries of version 0.1, and files so recently used that a run may be about to
/// open them.
void trim_token_cache();

/// Pins the cache's files `names` for the run in the folder `run`, in place of any that it pinned before. The
/// pin lasts until `release_tokens`, or for a month if the run's folder disappears. Neither function throws.
void pin_tokens(const std::filesystem::path& run, const std::set<std::string>& names);
void release_tokens(const std::filesystem::path& run);

}  // namespace command
