// Checks that all ranks have opened the same things. Each rank reads its own shard of the weights, so ranks
// whose machines have different files at one path would otherwise train a mixture of those files.
#pragma once

#include <filesystem>
#include <string>

#include "megatrain/core/ranks.hpp"
#include "training/support/notes.hpp"

namespace command {

/// Compares the ranks' traits, which are named values such as a fingerprint of the weights. All ranks call
/// it. It returns a message on the first rank that differs from rank 0, or an empty string if none does.
std::string describe_difference_of_ranks(megatrain::Ranks& ranks, const Notes& own_traits);

/// Returns the traits that tell the checkpoint in this folder from any other.
Notes checkpoint_traits(const std::filesystem::path& checkpoint);

}  // namespace command
