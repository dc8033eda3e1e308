#include "training/tokens/data_names.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <cstddef>
#include <iostream>
#include <optional>
#include <set>
#include <utility>

#include "training/options/option_set.hpp"
#include "training/stored/stored_run.hpp"
#include "training/support/text.hpp"
#include "training/tokens/token_cache.hpp"

namespace command {
namespace {

/// A plain file needs no Python, and a missing one gets the usual error.
bool stands_for_files(const std::string& name) {
  std::error_code unknown;
  if (std::filesystem::exists(name, unknown)) return std::filesystem::is_directory(name, unknown);
  return name.find_first_of("*?[") != std::string::npos || names_data_set(name);
}

void add_queries(std::vector<FileQuery>& queries, const std::vector<std::string>& names,
                 FileQuery::Wanted wanted) {
  for (const std::string& name : names) queries.push_back({.name = name, .wanted = wanted});
}

std::vector<Paths> answer_queries(const std::vector<FileQuery>& queries, const Options& options) {
  std::vector<Paths> files;
  std::vector<FileQuery> open_queries;
  std::vector<std::size_t> open_places;
  for (const FileQuery& query : queries) {
    if (stands_for_files(query.name)) {
      open_queries.push_back(query);
      open_places.push_back(files.size());
    }
    files.push_back({query.name});
  }
  if (open_queries.empty()) return files;
  Paths outputs{options.out, options.trace, token_cache_folder()};
  std::erase(outputs, "");
  std::vector<Paths> found = find_files(open_queries, outputs, began_in_version_0_1(options));
  for (std::size_t i = 0; i < found.size(); ++i) files[open_places[i]] = std::move(found[i]);
  return files;
}

/// It is the same for all the paths and links that lead to one file.
using FileIdentity = std::pair<dev_t, ino_t>;

std::optional<FileIdentity> identity_of_file(const std::filesystem::path& file) {
  struct stat status{};
  if (::stat(file.c_str(), &status) != 0) return std::nullopt;
  return FileIdentity(status.st_dev, status.st_ino);
}

}  // namespace

std::vector<Paths> find_training_files(const std::vector<std::string>& names, const Options& options) {
  std::vector<FileQuery> queries;
  add_queries(queries, names, FileQuery::Wanted::training);
  if (!began_in_version_0_1(options)) add_queries(queries, options.eval_data, FileQuery::Wanted::excluded);
  std::vector<Paths> files = answer_queries(queries, options);

  std::set<FileIdentity> held_out;
  for (std::size_t i = names.size(); i < files.size(); ++i) {
    for (const std::filesystem::path& file : files[i]) {
      if (const auto identity = identity_of_file(file)) held_out.insert(*identity);
    }
  }
  files.resize(names.size());
  std::vector<std::string> left_out;
  for (Paths& group : files) {
    std::erase_if(group, [&](const std::filesystem::path& file) {
      const auto identity = identity_of_file(file);
      if (!identity || !held_out.contains(*identity)) return false;
      left_out.push_back(file);
      return true;
    });
  }
  if (left_out.empty()) return files;

  const std::string which = text(left_out.front(), left_out.size() > 1 ? ", ..." : "");
  if (std::ranges::all_of(files, [](const Paths& group) { return group.empty(); })) {
    throw UsageError(text("--eval-data names every file of --data (", which,
                          "), so nothing is left to train on; hold a share out with --eval-split 0.05 in its "
                          "place, or give it other files"));
  }
  std::cerr << text("megatrain: --data leaves out ", counted(std::ssize(left_out), "file"),
                    " that --eval-data names: ", which, '\n');
  return files;
}

std::vector<Paths> find_held_out_files(const std::vector<std::string>& names, const Options& options) {
  std::vector<FileQuery> queries;
  add_queries(queries, names, FileQuery::Wanted::held_out);
  return answer_queries(queries, options);
}

}  // namespace command
