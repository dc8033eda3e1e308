#include "training/tokens/data_names.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <system_error>
#include <utility>

#include "training/support/text.hpp"
#include "training/tokens/prepare_process.hpp"
#include "training/tokens/token_cache.hpp"

namespace command {
namespace {

/// Whether a name is a folder, a glob or a data set, which only megatrain-prepare can expand. Any other name
/// is taken for one file, so that it needs no Python, and gets the usual error if it is missing.
bool needs_expanding(const std::string& name) {
  std::error_code ignored;
  if (std::filesystem::exists(name, ignored)) return std::filesystem::is_directory(name, ignored);
  return name.find_first_of("*?[") != std::string::npos || names_data_set(name);
}

void add_queries(std::vector<FileQuery>& queries, const std::vector<std::string>& names,
                 FileQuery::Wanted wanted) {
  for (const std::string& name : names) queries.push_back({.name = name, .wanted = wanted});
}

/// Returns the files of each query. All names that need expanding go to one process of megatrain-prepare.
std::vector<Paths> answer_queries(const std::vector<FileQuery>& queries, const DataRequest& request) {
  std::vector<Paths> answers(queries.size());
  std::vector<FileQuery> to_expand;
  std::vector<std::size_t> places_to_expand;
  for (std::size_t place = 0; place < queries.size(); ++place) {
    if (needs_expanding(queries[place].name)) {
      to_expand.push_back(queries[place]);
      places_to_expand.push_back(place);
    } else {
      answers[place].emplace_back(queries[place].name);
    }
  }
  if (to_expand.empty()) return answers;

  Paths outputs = request.outputs;
  outputs.push_back(token_cache_folder());
  std::erase_if(outputs, [](const std::filesystem::path& output) { return output.empty(); });
  std::vector<Paths> expanded = find_files(to_expand, outputs, began_in_version_0_1(request.resumed));
  for (std::size_t i = 0; i < expanded.size(); ++i) answers[places_to_expand[i]] = std::move(expanded[i]);
  return answers;
}

/// A file's device and inode, which are the same for all paths and links that lead to it.
using FileIdentity = std::pair<dev_t, ino_t>;

std::optional<FileIdentity> identity_of_file(const std::filesystem::path& file) {
  struct stat status{};
  if (::stat(file.c_str(), &status) != 0) return std::nullopt;
  return FileIdentity(status.st_dev, status.st_ino);
}

/// Removes from `training` each file that `held_out` has too, and returns the removed paths.
Paths remove_held_out_files(std::span<Paths> training, std::span<const Paths> held_out) {
  std::set<FileIdentity> held_out_identities;
  for (const Paths& group : held_out) {
    for (const std::filesystem::path& file : group) {
      if (const auto identity = identity_of_file(file)) held_out_identities.insert(*identity);
    }
  }
  Paths removed;
  for (Paths& group : training) {
    Paths remaining;
    for (const std::filesystem::path& file : group) {
      const std::optional<FileIdentity> identity = identity_of_file(file);
      if (identity && held_out_identities.contains(*identity)) {
        removed.push_back(file);
      } else {
        remaining.push_back(file);
      }
    }
    group = std::move(remaining);
  }
  return removed;
}

std::vector<Paths> find_training_files(const DataRequest& request, Listener& listener) {
  // Version 0.1 left no files out, and a run that it began must go on with the same data.
  std::vector<FileQuery> queries;
  add_queries(queries, request.names, FileQuery::Wanted::training);
  if (!began_in_version_0_1(request.resumed))
    add_queries(queries, request.held_out_names, FileQuery::Wanted::excluded);

  std::vector<Paths> files = answer_queries(queries, request);
  const std::size_t names = request.names.size();
  const Paths removed = remove_held_out_files(std::span(files).first(names), std::span(files).subspan(names));
  files.resize(names);
  if (removed.empty()) return files;

  const std::string which = removed.front().string() + (removed.size() > 1 ? ", ..." : "");
  if (std::ranges::all_of(files, [](const Paths& group) { return group.empty(); })) {
    throw UsageError(text("--eval-data names every file of --data (", which,
                          "), so nothing is left to train on; hold a share out with --eval-split 0.05 in its "
                          "place, or give it other files"));
  }
  listener.on_notice(
      text("--data leaves out ", counted(std::ssize(removed), "file"), " that --eval-data names: ", which));
  return files;
}

}  // namespace

std::vector<Paths> find_named_files(const DataRequest& request, Listener& listener) {
  if (request.role == DataRole::training) return find_training_files(request, listener);
  std::vector<FileQuery> queries;
  add_queries(queries, request.names, FileQuery::Wanted::held_out);
  return answer_queries(queries, request);
}

}  // namespace command
