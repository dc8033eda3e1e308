#include "training/ranks/agreement.hpp"

#include <cstddef>
#include <fstream>
#include <functional>
#include <iterator>
#include <set>
#include <vector>

#include "training/support/text.hpp"
#include "training/team/broadcast.hpp"

namespace command {
namespace {

/// Returns the names of the traits that differ. A trait that only one side has is a difference too.
std::set<std::string> differing_traits(const Notes& one, const Notes& other) {
  std::set<std::string> names;
  for (const auto& [name, value] : one) {
    if (!other.contains(name) || other.at(name) != value) names.insert(name);
  }
  for (const auto& [name, value] : other) {
    if (!one.contains(name)) names.insert(name);
  }
  return names;
}

std::string shown_trait(const Notes& traits, const std::string& name) {
  constexpr std::size_t most_bytes = 200;
  const auto found = traits.find(name);
  if (found == traits.end() || found->second.empty()) return "unset";
  return printable(found->second.substr(0, most_bytes));
}

}  // namespace

std::string describe_difference_of_ranks(megatrain::Ranks& ranks, const Notes& own_traits) {
  const std::vector<Notes> by_rank = all_gather(ranks, own_traits);
  for (std::size_t rank = 1; rank < by_rank.size(); ++rank) {
    const std::set<std::string> names = differing_traits(by_rank[0], by_rank[rank]);
    if (names.empty()) continue;
    std::string message = text("rank ", rank, " differs from rank 0. Give all ranks the same options, and ",
                               "all machines the same files:");
    for (const std::string& name : names) {
      message += text("\n  ", name, " is ", shown_trait(by_rank[0], name), " on rank 0, but ",
                      shown_trait(by_rank[rank], name), " on rank ", rank);
    }
    return message;
  }
  return "";
}

Notes checkpoint_traits(const std::filesystem::path& checkpoint) {
  // The manifest is enough: it has a checksum of each file, and a fingerprint of the frozen weights that the
  // checkpoint leaves out.
  std::ifstream file(checkpoint / "manifest.json");
  const std::string manifest(std::istreambuf_iterator<char>(file), {});
  return {{"the fingerprint of " + checkpoint.string(), text(std::hex, std::hash<std::string>()(manifest))}};
}

}  // namespace command
