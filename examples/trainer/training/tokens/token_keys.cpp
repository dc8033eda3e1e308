#include "training/tokens/token_keys.hpp"

#include <set>
#include <sstream>

#include "megatrain/io/file_checksum.hpp"
#include "megatrain/io/mapped_file.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

/// Returns the files in `folder` that can change what its tokenizer does. config.json is one of them, because
/// it may choose the tokenizer's class. The order is part of the keys.
Paths files_of_tokenizer(const fs::path& folder) {
  Paths files;
  for (const char* name :
       {"tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt",
        "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json",
        "additional_chat_templates/tool_use.jinja", "config.json"}) {
    if (fs::is_regular_file(folder / name)) files.push_back(folder / name);
  }
  if (!fs::is_regular_file(folder / "tiktoken.model")) return files;
  // Such a tokenizer's class has the pattern that splits a text.
  std::set<fs::path> code;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.path().extension() == ".py" && entry.is_regular_file()) code.insert(entry.path());
  }
  files.push_back(folder / "tiktoken.model");
  files.insert(files.end(), code.begin(), code.end());
  return files;
}

/// Returns the files behind --chat-template, which may name a file, a model's folder, or something that is no
/// path.
Paths files_of_template(const PrepareArguments& arguments) {
  if (fs::is_regular_file(arguments.chat_template)) return {arguments.chat_template};
  if (fs::is_directory(arguments.chat_template)) return files_of_tokenizer(arguments.chat_template);
  return {};
}

/// The file's name in front of the key only helps a user who looks into the cache.
std::string named_after(const fs::path& file, const FieldHash& key) {
  return file.filename().string().substr(0, 64) + '-' + key.hex();
}

/// A note whose name begins with "remembered" is stored, but is left out when two runs are compared.
std::string tokenization_note_of(const std::string& option) { return "remembered tokenization of " + option; }

/// Adds a file to a key as version 0.1 did: a small file by its content, and a large one by its path, its
/// size and its time of modification.
void add_as_version_0_1(FieldHash& key, const fs::path& path) {
  key.add(path.filename().native());
  const auto size = static_cast<Index>(fs::file_size(path));
  if (size > 256 * megatrain::MiB) {
    key.add(fs::canonical(path).native());
    key.add(std::to_string(size));
    key.add(std::to_string(fs::last_write_time(path).time_since_epoch().count()));
  } else if (size > 0) {
    key.add(megatrain::MappedFile(path).text());
  }
}

}  // namespace

Tokenization Tokenization::of_folder(const fs::path& folder) {
  return {.revision = preparation_revision, .tokenizer = digest_of_files(files_of_tokenizer(folder))};
}

std::optional<Tokenization> Tokenization::of_run(const Notes& notes, const std::string& option) {
  auto note = notes.find(tokenization_note_of(option));
  // Revision 2 wrote one note for all of a run's data, and revision 1 wrote none.
  if (note == notes.end()) note = notes.find("tokenization");
  if (note == notes.end()) return std::nullopt;
  Tokenization stored;
  std::istringstream(note->second) >> stored.revision >> stored.tokenizer;
  return stored;
}

Notes Tokenization::as_notes(const std::string& option) const {
  return {{tokenization_note_of(option), text(revision, ' ', tokenizer)}};
}

std::string digest_of_files(const Paths& files) {
  FieldHash digest;
  for (const fs::path& file : files) {
    const auto checksum = megatrain::FileChecksum::of_file(file);
    digest.add(file.filename().native());
    digest.add(std::to_string(checksum.bytes) + ' ' + std::to_string(checksum.crc32c));
  }
  return digest.hex();
}

std::string entry_name(const Tokenization& tokenization, const PrepareArguments& arguments,
                       const fs::path& first_file, const std::string& files_digest) {
  FieldHash key;
  key.add(tokenization.tokenizer);
  for (const std::string& argument : arguments.deciding) key.add(argument);
  key.add(digest_of_files(files_of_template(arguments)));
  key.add(files_digest);
  return text(named_after(first_file, key), ".r", tokenization.revision);
}

std::string entry_name_with_pictures(const std::string& entry, const Paths& files,
                                     const fs::path& processor_folder) {
  FieldHash key;
  key.add(entry);
  for (const fs::path& file : files) {
    key.add(fs::canonical(fs::absolute(file).parent_path()).native());
    key.add(fs::canonical(file).native());
  }
  for (const char* name : {"preprocessor_config.json", "processor_config.json"}) {
    if (fs::is_regular_file(processor_folder / name)) key.add(digest_of_files({processor_folder / name}));
  }
  return named_after(files.front(), key) + fs::path(entry).extension().string();
}

KeysOfVersion01::KeysOfVersion01(int revision, const fs::path& tokenizer_folder,
                                 const PrepareArguments& arguments) {
  settings_.add(text("1.", revision));
  for (const fs::path& file : files_of_tokenizer(tokenizer_folder)) add_as_version_0_1(settings_, file);
  for (const std::string& argument : arguments.deciding) settings_.add(argument);
  for (const fs::path& file : files_of_template(arguments)) add_as_version_0_1(settings_, file);
}

std::string KeysOfVersion01::entry_name(const fs::path& file) const {
  FieldHash key = settings_;
  add_as_version_0_1(key, file);
  return named_after(file, key);
}

std::string corrected_tokenization(const Notes& before, const Notes& now) {
  const bool tokens_differ =
      before.contains("--data") && now.contains("--data") && before.at("--data") != now.at("--data");
  if (!tokens_differ) return "";
  const std::optional<Tokenization> today = Tokenization::of_run(now, "--data");
  if (!today) return "";
  const Tokenization stored =
      Tokenization::of_run(before, "--data").value_or(Tokenization::of_first_revision());
  const bool is_same_revision = stored.revision == today->revision;
  if (is_same_revision && stored.tokenizer == today->tokenizer) return "";
  const char* cause = is_same_revision ? "the tokenizer's files have changed"
                                       : "this version of megatrain corrects their tokenization";
  return text(". If the files are as they were, their tokens are no longer in the cache, and ", cause,
              ": --allow-changes goes on with the new tokens");
}

}  // namespace command
