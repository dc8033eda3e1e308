#include "training/ranks/agreement.hpp"

#include <cstddef>
#include <fstream>
#include <functional>
#include <iterator>
#include <set>
#include <sstream>
#include <vector>

#include "training/model/model_identity.hpp"
#include "training/options/option_notes.hpp"
#include "training/support/text.hpp"
#include "training/team/team.hpp"
#include "training/workload/workload.hpp"

namespace command {
namespace {

/// The traits of every rank, in the order of the ranks.
std::vector<Notes> exchange_traits(const Notes& own) {
  std::string packed;
  for (const auto& [name, value] : own) packed += name + '\0' + value + '\0';
  std::vector<Notes> all;
  for (const std::string& each : team()->exchange(packed)) {
    Notes& traits = all.emplace_back();
    std::istringstream stream(each);
    for (std::string name; std::getline(stream, name, '\0');) std::getline(stream, traits[name], '\0');
  }
  return all;
}

std::string shown_trait(const Notes& traits, const std::string& name) {
  const auto found = traits.find(name);
  return found == traits.end() || found->second.empty() ? "unset" : printable(found->second.substr(0, 200));
}

/// Describes the first rank that differs from rank 0. A trait that only one of the two has is a difference.
std::string compare_traits(const Notes& own) {
  const std::vector<Notes> all = exchange_traits(own);
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    std::set<std::string> names;
    for (const auto& trait : all[0]) {
      if (!all[rank].contains(trait.first) || all[rank].at(trait.first) != trait.second)
        names.insert(trait.first);
    }
    for (const auto& trait : all[rank]) {
      if (!all[0].contains(trait.first)) names.insert(trait.first);
    }
    if (names.empty()) continue;
    std::string message = text("rank ", rank, " differs from rank 0. Give all ranks the same options, and ",
                               "all machines the same files:");
    for (const std::string& name : names) {
      message += text("\n  ", name, " is ", shown_trait(all[0], name), " on rank 0, but ",
                      shown_trait(all[rank], name), " on rank ", rank);
    }
    return message;
  }
  return "";
}

/// Its manifest has a checksum of everything in it, and a fingerprint of the frozen weights that it lacks.
Notes checkpoint_traits(const std::filesystem::path& checkpoint) {
  std::ifstream file(checkpoint / "manifest.json");
  const std::string manifest(std::istreambuf_iterator<char>(file), {});
  return {{"the fingerprint of " + checkpoint.string(), text(std::hex, std::hash<std::string>()(manifest))}};
}

}  // namespace

std::string compare_jobs_of_ranks(const Job& job, const std::filesystem::path& checkpoint) {
  Notes traits = checkpoint.empty() ? model_traits(job.model) : checkpoint_traits(checkpoint);
  traits.merge(note_options(job.options, OnResume::asks));
  traits.merge(note_options(job.options, OnResume::refused));
  return compare_traits(traits);
}

std::string compare_checkpoints_of_ranks(const std::filesystem::path& checkpoint) {
  return compare_traits(checkpoint_traits(checkpoint));
}

}  // namespace command
