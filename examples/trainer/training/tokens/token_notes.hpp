// A token file has notes on how it was made (docs/formats.md). They are checked against the model, and
// gathered for the run, whose export must use the data's chat template and stop tokens.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "megatrain/io/models/chat_settings.hpp"
#include "training/events/listener.hpp"
#include "training/model/model_source.hpp"
#include "training/tokens/data_preparation.hpp"

namespace command {

/// The notes of several token files together.
struct TokenNotes {
  megatrain::ChatSettings chat{};
  std::map<Index, std::string> markers{};        ///< The tokenizer's added tokens that the data holds, by id.
  std::set<std::filesystem::path> with_pairs{};  ///< The files whose samples are preference pairs.
  std::set<std::filesystem::path> with_labels{};  ///< The files whose samples have labels.
  std::set<std::string> cached{};                 ///< The names of the files that lie in the token cache.
  std::string image_processor{};                  ///< Its settings as JSON, if any file has pictures.
};

/// Reads the files' notes, and repeats the warnings in them unless megatrain-prepare has just shown those.
///
/// It throws if a file was made with another tokenizer than the model's. With `needs_one_template` it also
/// throws if the files were made with different chat templates, since an export can have only one.
TokenNotes read_token_notes(const std::vector<PreparedFile>& files, const ModelSource& model,
                            bool needs_one_template, Listener& listener);

/// Returns `ChatSettings::image_settings` for the JSON of an image processor, which may be empty.
std::string changed_image_settings(const std::string& image_processor);

/// Returns the rest of a sentence that begins with "answers", on the tokens that end the data's answers. It
/// returns an empty string if the data has no such tokens.
std::string describe_chat(const TokenNotes& notes);

}  // namespace command
