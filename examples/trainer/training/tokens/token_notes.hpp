// What token files say of how they were made: checked against the model, and gathered for its export.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "megatrain/io/models/chat_settings.hpp"
#include "training/model/model_source.hpp"
#include "training/tokens/data_preparation.hpp"

namespace command {

struct TokenNotes {
  megatrain::ChatSettings chat;
  std::map<Index, std::string> markers;        ///< The tokenizer's added tokens that the data holds.
  std::set<std::filesystem::path> with_pairs;  ///< The files whose samples are preference pairs.
  std::set<std::string> cached;                ///< The names of its files in the token cache.
};

/// Shows the warnings that are kept in the files, unless megatrain-prepare has just shown them. Throws if a
/// file was made with another tokenizer than the model's. With `needs_one_template`, it also throws if the
/// files were made with different chat templates, since an export can have only one.
TokenNotes read_token_notes(const std::vector<PreparedFile>& files, const ModelSource& model,
                            bool needs_one_template);

/// A line of the report on what the export takes from the data, or nothing.
std::string describe_chat(const TokenNotes& notes);

}  // namespace command
