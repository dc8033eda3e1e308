// The user's prompts, as tokens and with the records that they came from.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "megatrain/io/data/picture.hpp"
#include "megatrain/io/models/chat_settings.hpp"
#include "training/model/model_source.hpp"

namespace command {

using megatrain::Token;

struct PromptRecord {
  std::vector<Token> tokens{};
  /// The whole record as one JSON object, with all its fields under the names that the file gives them.
  std::string record{};
  /// The prompt as JSON: a text, or for a chat a list of messages. It is null if the record came as tokens.
  std::string given{};
  std::string place{};             ///< Where the record stands, as in "questions.jsonl, line 3".
  bool is_chat = false;            ///< Whether a chat template has written the tokens.
  megatrain::Pictures pictures{};  ///< Their tokens are among `tokens`.

  /// Returns `place` without its folder, which a resume may spell otherwise. A run's log must not change by
  /// that.
  [[nodiscard]] std::string place_in_log() const { return place.substr(place.rfind('/') + 1); }
};

struct Prompts {
  std::vector<PromptRecord> all{};
  /// The chat template, if any prompt is a chat, and the tokens on which the tokenizer says that answers end.
  megatrain::ChatSettings chat{};
  /// The tokenizer's added tokens that the prompts have, or on which their answers may end, by id.
  std::map<Index, std::string> markers{};
  std::string image_processor{};  ///< Its settings as JSON, if any prompt has a picture.

  /// Returns the number of tokens of the longest prompt.
  [[nodiscard]] Index longest() const;
  /// Returns what the prompts have of images, with the limits of a single prompt.
  [[nodiscard]] megatrain::ImageSummary images() const;
};

/// Throws `InvalidArgument`, and names the record, if a prompt leaves fewer than `least_new_tokens` of the
/// model's positions.
void require_room(const Prompts& prompts, const ModelSource& model, Index least_new_tokens = 1);

}  // namespace command
