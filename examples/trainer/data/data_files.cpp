#include "data/data_files.hpp"

#include <algorithm>
#include <cstddef>

#include "data/prepare_process.hpp"
#include "megatrain/io/data/token_format.hpp"
#include "options/objectives.hpp"
#include "options/option_set.hpp"
#include "reports/text.hpp"

namespace command {
namespace {

bool holds_records(const std::filesystem::path& file) {
  return file.extension() == ".json" || file.extension() == ".jsonl" || file.extension() == ".csv";
}

bool is_text(const std::filesystem::path& path) {
  return megatrain::data_format(path) == megatrain::DataFormat::text;
}

/// A plain file needs no Python, and a missing one gets the usual error.
bool stands_for_files(const std::string& name) {
  std::error_code unknown;
  if (std::filesystem::exists(name, unknown)) return std::filesystem::is_directory(name, unknown);
  return name.find_first_of("*?[") != std::string::npos || names_data_set(name);
}

void check_objective(const Options& options, const std::filesystem::path& given, bool has_pairs) {
  if (options.verb == Verb::eval || has_pairs == chosen_objective(options).takes_pairs) return;
  throw UsageError(has_pairs ? text(given.string(), " holds preference pairs; add --objective dpo")
                             : text(given.string(),
                                    " holds no preference pairs, which --objective dpo needs: records "
                                    "with `chosen` and `rejected`, and a model with a tokenizer"));
}

}  // namespace

DataFiles::DataFiles(const std::vector<std::string>& names, Role role, const Options& options,
                     const ModelSource& model) {
  std::vector<std::filesystem::path> given;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const auto own = stands_for_files(names[i]) ? list_files(names[i], role == Role::held_out)
                                                : std::vector<std::filesystem::path>{names[i]};
    paths_by_name_.push_back(own);
    given.insert(given.end(), own.begin(), own.end());
  }
  PrepareArguments arguments = prepare_arguments(options.preparation);
  if (chosen_objective(options).takes_pairs && options.preparation.kind.empty() && model.tokenizes() &&
      std::ranges::any_of(given, is_text))
    arguments.deciding.emplace_back("--kind=preference");
  const auto prepared = prepare_data(given, model.folder(), model.tokenizes(), arguments);
  notes_ = read_token_notes(prepared, model);
  for (std::size_t i = 0; i < prepared.size(); ++i) {
    const std::filesystem::path& path = prepared[i].path;
    check_objective(options, given[i], notes_.with_pairs.contains(path));
    if (is_text(path) && holds_records(path))
      warn(model.name() + " has no tokenizer, so " + path.string() +
           " is read as plain bytes, not as records");
  }
  auto next = prepared.begin();
  for (auto& group : paths_by_name_) {
    for (std::filesystem::path& path : group) path = (next++)->path;
  }
}

}  // namespace command
