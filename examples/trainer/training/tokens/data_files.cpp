#include "training/tokens/data_files.hpp"

#include <algorithm>

#include "megatrain/io/data/token_format.hpp"
#include "training/data/objectives.hpp"
#include "training/stored/stored_run.hpp"
#include "training/support/text.hpp"
#include "training/tokens/byte_files.hpp"
#include "training/tokens/data_names.hpp"

namespace command {
namespace {

bool is_text(const std::filesystem::path& path) {
  return megatrain::data_format(path) == megatrain::DataFormat::text;
}

/// The files of each name, or of all names together where there are many and nothing needs them apart.
std::vector<Paths> find_groups(const std::vector<std::string>& names, DataFiles::Role role,
                               const Options& options) {
  const bool trains = role == DataFiles::Role::training;
  std::vector<Paths> groups =
      trains ? find_training_files(names, options) : find_held_out_files(names, options);
  const auto is_empty = [](const Paths& group) { return group.empty(); };
  if (options.verb == Verb::eval || (trains && !options.data_weights.empty())) {
    const auto empty = std::ranges::find_if(groups, is_empty);
    if (empty == groups.end()) return groups;
    throw UsageError("--eval-data names all of " + names[empty - groups.begin()] +
                     ", so remove that from --data, and its weight from --data-weights");
  }
  std::erase_if(groups, is_empty);
  if (groups.size() <= few_files) return groups;
  Paths all;
  for (const Paths& group : groups) all.insert(all.end(), group.begin(), group.end());
  return {all};
}

/// A byte tokenizer makes of plain text what its bytes are already, so it is needed only for other files.
bool needs_tokenizer(const ModelSource& model, const std::vector<Paths>& groups, const Options& options) {
  if (model.tokenizes()) return true;
  const bool has_byte_tokenizer =
      !model.folder().empty() && std::filesystem::exists(model.folder() / "tokenizer.json");
  if (!has_byte_tokenizer || options.preparation.format == "text" || began_in_version_0_1(options))
    return false;
  return std::ranges::any_of(groups, [](const Paths& group) {
    return std::ranges::any_of(group, [](const auto& file) { return is_text(file) && !is_plain_text(file); });
  });
}

/// What the run that is resumed says of the tokens of `option`. The first release said nothing.
std::optional<Tokenization> stored_tokenization(const Options& options, const std::string& option) {
  if (!options.resumed) return std::nullopt;
  if (auto stored = Tokenization::of_run(options.resumed->notes, option)) return stored;
  if (began_in_version_0_1(options)) return Tokenization{.revision = 1, .tokenizer = ""};
  return std::nullopt;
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
  const std::string option = role == Role::training ? "--data" : "--eval-data";
  const std::vector<Paths> groups = find_groups(names, role, options);
  const bool tokenizes = needs_tokenizer(model, groups, options);
  PrepareRequest request{.groups = groups,
                         .tokenizer_folder = tokenizes ? model.folder() : "",
                         .arguments = prepare_arguments(options.preparation),
                         .stored = stored_tokenization(options, option),
                         .as_version_0_1 = began_in_version_0_1(options),
                         .base_folder = model.origin().model};
  const auto has_text = [](const Paths& group) { return std::ranges::any_of(group, is_text); };
  // This decides the records that are both a chat and a pair.
  if (chosen_objective(options).takes_pairs && options.preparation.kind.empty() && tokenizes &&
      std::ranges::any_of(request.groups, has_text))
    request.arguments.deciding.emplace_back("--kind=preference");
  const PreparedData prepared = prepare_data(request);
  if (prepared.tokenization) remembered_ = prepared.tokenization->as_notes(option);

  std::vector<PreparedFile> files;
  for (const std::vector<PreparedFile>& group : prepared.groups) {
    files.insert(files.end(), group.begin(), group.end());
    Paths& paths = paths_by_name_.emplace_back();
    for (const PreparedFile& file : group) paths.push_back(file.path);
  }
  notes_ = read_token_notes(files, model, role == Role::training && !request.as_version_0_1);
  for (const PreparedFile& file : files)
    check_objective(options, file.source, notes_.with_pairs.contains(file.path));
}

}  // namespace command
