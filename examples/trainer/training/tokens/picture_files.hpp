// A token file only refers to its pictures, so it stays right only while their files stay as they are.
#pragma once

#include <filesystem>

#include "megatrain/io/data/token_file.hpp"
#include "training/model/model_source.hpp"
#include "training/support/files.hpp"

namespace command {

/// Whether anything besides the data's own bytes has decided these token files: a picture that they have, or
/// one for which --skip-invalid has skipped a record.
bool depend_on_pictures(const Paths& token_files);

/// Whether preparing the data again would give the same pictures. It goes by the sizes and the times of their
/// files. A skipped picture may have been repaired, so it makes the answer false.
bool have_unchanged_pictures(const Paths& token_files);

/// Throws unless the model takes the file's pictures as they were prepared, and all of them are still there.
/// `source` is the user's file, which messages name.
void require_usable_pictures(const megatrain::TokenFile& file, const std::filesystem::path& source,
                             const ModelSource& model);

}  // namespace command
