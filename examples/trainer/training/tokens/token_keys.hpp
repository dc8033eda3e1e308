// The names of the token cache's entries. A name's key covers all that decides the tokens. A stored run finds
// its tokens by the keys of the revision that made them, so no revision's keys may change.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "training/options/preparation.hpp"
#include "training/support/field_hash.hpp"
#include "training/tokens/prepare_process.hpp"

namespace command {

/// Raise it whenever megatrain-prepare gives other tokens or masks for the same input.
inline constexpr int preparation_revision = 3;

/// What decides the tokens, beside the data and the options.
struct Tokenization {
  int revision = preparation_revision;
  /// A digest of the tokenizer's files. Revisions 1 and 2, those of version 0.1, have none.
  std::string tokenizer;

  /// Today's, with the tokenizer in `folder`.
  static Tokenization of_folder(const std::filesystem::path& folder);
  /// What a run's notes say of its --data or its --eval-data, which `option` names.
  static std::optional<Tokenization> of_run(const std::map<std::string, std::string>& notes,
                                            const std::string& option);
  /// The note from which `of_run` reads it.
  [[nodiscard]] std::map<std::string, std::string> as_notes(const std::string& option) const;
};

/// Covers the names of the files and every byte of them.
std::string digest_of_files(const Paths& files);

/// The entry for the files that begin with `first` and have the digest `files`.
std::string entry_name(const Tokenization& tokenization, const PrepareArguments& arguments,
                       const std::filesystem::path& first, const std::string& files);

/// Names the entries that version 0.1 made, one for each file.
class KeysOfVersion01 {
 public:
  KeysOfVersion01(int revision, const std::filesystem::path& tokenizer_folder,
                  const PrepareArguments& arguments);

  [[nodiscard]] std::string entry_name(const std::filesystem::path& file) const;

 private:
  FieldHash settings_;
};

/// What to add to the refusal of a resume whose --data differs, if the same files may have given other tokens
/// before. Its arguments are the notes of the stored run and of this one.
std::string corrected_tokenization(const std::map<std::string, std::string>& before,
                                   const std::map<std::string, std::string>& now);

}  // namespace command
