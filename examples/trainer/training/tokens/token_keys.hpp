// The names of the token cache's entries. A name holds a key, which is a hash of all that decides the tokens:
// the data, the tokenizer, the chat template and the options.
//
// A stored run finds its tokens by the keys of the revision that made them, so no revision's keys may ever
// change.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "training/options/preparation.hpp"
#include "training/support/field_hash.hpp"
#include "training/support/files.hpp"
#include "training/support/notes.hpp"

namespace command {

/// Raise this whenever megatrain-prepare gives other tokens or masks for the same input. Revisions 1 and 2
/// are those of version 0.1.
inline constexpr int preparation_revision = 5;

/// What decides the tokens besides the data and the options. A run stores it, to find the same tokens again.
struct Tokenization {
  int revision = preparation_revision;
  /// A digest of the tokenizer's files. It is empty in revisions 1 and 2.
  std::string tokenizer{};

  /// Returns today's tokenization with the tokenizer in `folder`.
  static Tokenization of_folder(const std::filesystem::path& folder);
  /// Returns the tokenization of the earliest runs, which stored no note of theirs.
  static Tokenization of_first_revision() { return {.revision = 1}; }
  /// Returns what a run's notes say of the data of `option`, which is "--data" or "--eval-data".
  static std::optional<Tokenization> of_run(const Notes& notes, const std::string& option);

  /// Returns the note that `of_run` reads.
  [[nodiscard]] Notes as_notes(const std::string& option) const;
};

/// Returns a digest of the files' names and of every byte in them. Their folders do not count.
std::string digest_of_files(const Paths& files);

/// Returns the name of the entry for the files that have this digest. It begins with the name of the first
/// file.
std::string entry_name(const Tokenization& tokenization, const PrepareArguments& arguments,
                       const std::filesystem::path& first_file, const std::string& files_digest);

/// Returns the name of the entry that takes the place of `entry` if the `files` turn out to have pictures.
/// Their paths lead from those files' folders, so these count too, and so does the image processor in
/// `processor_folder`.
std::string entry_name_with_pictures(const std::string& entry, const Paths& files,
                                     const std::filesystem::path& processor_folder);

/// Names the entries that version 0.1 made, which are one for each file.
class KeysOfVersion01 {
 public:
  KeysOfVersion01(int revision, const std::filesystem::path& tokenizer_folder,
                  const PrepareArguments& arguments);

  [[nodiscard]] std::string entry_name(const std::filesystem::path& file) const;

 private:
  FieldHash settings_;  // The hash of all that comes before the file's own content.
};

/// A resume is refused if its tokens differ from the stored run's. If the same files may have given other
/// tokens before, this returns the sentences that say so, to be appended to the refusal. Otherwise it returns
/// an empty string. Its arguments are the notes of the stored run and of the present one.
std::string corrected_tokenization(const Notes& before, const Notes& now);

}  // namespace command
