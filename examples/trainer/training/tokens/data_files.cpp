#include "training/tokens/data_files.hpp"

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>

#include "megatrain/io/data/token_format.hpp"
#include "training/support/text.hpp"
#include "training/tokens/byte_files.hpp"
#include "training/tokens/data_names.hpp"
#include "training/tokens/data_preparation.hpp"

namespace command {
namespace {

Paths concatenate_groups(const std::vector<Paths>& groups) {
  Paths all;
  for (const Paths& group : groups) all.insert(all.end(), group.begin(), group.end());
  return all;
}

/// Any file that is not a token file counts as text here, even if it holds records or is compressed.
bool is_untokenized(const std::filesystem::path& file) {
  return megatrain::data_format(file) == megatrain::DataFormat::text;
}

/// Returns the user's files in one group for each name. Many names that need not stay apart become one group,
/// so that their files can be tokenized together.
std::vector<Paths> find_groups(const DataRequest& request, Listener& listener) {
  std::vector<Paths> groups = find_named_files(request, listener);
  if (request.keeps_names_apart) {
    for (std::size_t name = 0; name < groups.size(); ++name) {
      if (!groups[name].empty()) continue;
      throw UsageError("--eval-data names all of " + request.names[name] +
                       ", so remove that from --data, and its weight from --data-weights");
    }
    return groups;
  }
  std::erase_if(groups, [](const Paths& group) { return group.empty(); });
  if (groups.size() <= most_files_tokenized_apart) return groups;
  return {concatenate_groups(groups)};
}

/// A model whose tokens are bytes may have a tokenizer too, which gives each byte its own value. Plain text
/// can do without that, but records and compressed files need megatrain-prepare to find their text.
bool needs_tokenizer(const ModelSource& model, const Paths& files, const DataRequest& request) {
  if (model.tokenizes()) return true;
  const bool has_byte_tokenizer =
      !model.folder().empty() && std::filesystem::exists(model.folder() / "tokenizer.json");
  const bool takes_any_bytes = request.preparation.format == "text" || began_in_version_0_1(request.resumed);
  if (!has_byte_tokenizer || takes_any_bytes) return false;
  return std::ranges::any_of(
      files, [](const std::filesystem::path& file) { return is_untokenized(file) && !is_plain_text(file); });
}

/// Returns how the resumed run tokenized the data of `option`. The earliest runs stored no note of that.
std::optional<Tokenization> stored_tokenization(const StoredRun* resumed, const std::string& option) {
  if (resumed == nullptr) return std::nullopt;
  if (auto stored = Tokenization::of_run(resumed->notes, option)) return stored;
  if (began_in_version_0_1(resumed)) return Tokenization::of_first_revision();
  return std::nullopt;
}

/// Throws unless a file holds what is `wanted`. The sides of a pair can serve as two labelled answers.
void require_suitable_samples(const PreparedFile& file, const TokenNotes& notes,
                              std::optional<RecordKind> wanted) {
  const bool has_pairs = notes.with_pairs.contains(file.path);
  const bool has_labels = notes.with_labels.contains(file.path);
  if (wanted == RecordKind::labelled) {
    if (has_labels || has_pairs) return;
    throw UsageError(file.source.string() +
                     " holds no labels, which --objective kto needs: records with `prompt`, `completion` and "
                     "`label`, and a model with a tokenizer. A token file needs megatrain-prepare --labels");
  }
  if (has_labels) throw UsageError(file.source.string() + " holds labels, which only --objective kto reads");
  if (!wanted || has_pairs == (wanted == RecordKind::pairs)) return;
  if (has_pairs) throw UsageError(file.source.string() + " holds preference pairs; add --objective dpo");
  throw UsageError(file.source.string() +
                   " holds no preference pairs, which --objective dpo needs: records with `chosen` and "
                   "`rejected`, and a model with a tokenizer");
}

}  // namespace

DataFiles::DataFiles(const DataRequest& request, const ModelSource& model, Listener& listener) {
  const bool is_for_training = request.role == DataRole::training;
  const std::string option = is_for_training ? "--data" : "--eval-data";

  // 1. Find the user's files, and decide how they are to be tokenized.
  const std::vector<Paths> groups = find_groups(request, listener);
  const Paths given_files = concatenate_groups(groups);
  const bool tokenizes = needs_tokenizer(model, given_files, request);
  PrepareRequest preparation{.groups = groups,
                             .tokenizer_folder = tokenizes ? model.folder() : "",
                             .takes_images = model.takes_images(),
                             .arguments = prepare_arguments(request.preparation),
                             .stored = stored_tokenization(request.resumed, option),
                             .as_version_0_1 = began_in_version_0_1(request.resumed),
                             .base_folder = model.origin().model};
  // A record may be both a chat and a pair. Unless the user has named the kind, the objective decides.
  if (tokenizes && std::ranges::any_of(given_files, is_untokenized)) {
    if (request.wanted == RecordKind::pairs && request.preparation.kind.empty())
      preparation.arguments.deciding.emplace_back("--kind=preference");
    if (request.wanted == RecordKind::labelled) preparation.arguments.deciding.emplace_back("--labels");
  }

  // 2. Take their tokens from the cache, or make them.
  const PreparedData prepared = prepare_data(preparation, listener);
  if (prepared.tokenization) remembered_ = prepared.tokenization->as_notes(option);
  std::vector<PreparedFile> files;
  for (const std::vector<PreparedFile>& group : prepared.groups) {
    files.insert(files.end(), group.begin(), group.end());
    Paths& paths = paths_by_name_.emplace_back();
    for (const PreparedFile& file : group) paths.push_back(file.path);
  }

  // 3. Check the token files against the model and the objective. Version 0.1 allowed several chat templates.
  const bool needs_one_template = is_for_training && !preparation.as_version_0_1;
  notes_ = read_token_notes(files, model, needs_one_template, listener);
  for (const PreparedFile& file : files) require_suitable_samples(file, notes_, request.wanted);
}

Paths DataFiles::all_paths() const { return concatenate_groups(paths_by_name_); }

}  // namespace command
