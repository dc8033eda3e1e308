// Turns prompts into tokens, and generated tokens into text.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "megatrain/engine/generation/prompts.hpp"
#include "training/events/listener.hpp"
#include "training/generation/prompts.hpp"
#include "training/options/preparation.hpp"
#include "training/support/files.hpp"
#include "training/support/json_process.hpp"
#include "training/tokens/image_workers.hpp"

namespace command {

/// Some generated tokens, and the tokens before them if they go on with a text. Those decide whether the
/// first one begins with a space.
struct TokensToDecode {
  std::span<const Token> before{};
  std::span<const Token> tokens{};
};

/// Returns the tokens that make a completion's text, which are all but its stop token.
TokensToDecode text_tokens_of(const PromptRecord& prompt, const megatrain::Completion& completion);

/// What becomes of special tokens in a decoded text.
enum class Markers : bool { dropped, kept };

/// Owns one process of megatrain-prepare, which it starts when it first needs it. So the tokenizer is loaded
/// once, however many calls follow. Warnings go to the listener, and a record that cannot be used throws an
/// `InvalidArgument` that names it.
///
///     PromptTokenizer tokenizer(model, options.data.preparation, listener);
///     const Prompts prompts = tokenizer.read(files);
///     ...
///     const std::vector<std::string> texts = tokenizer.decode({text_tokens_of(prompts.all[0], completion)});
///
/// If a model has no tokenizer, the bytes of a text are its tokens. Only records then need Python, and they
/// need none of its packages.
class PromptTokenizer {
 public:
  /// `model` and `listener` must outlive this object.
  PromptTokenizer(const ModelSource& model, const PreparationOptions& preparation, Listener& listener);

  /// Returns the prompts of all files, in order, and throws if there are none. A record's field that has one
  /// of the `reserved` names gets "original_" before its name.
  Prompts read(const Paths& files, const Words& reserved = {});
  /// Does the same for records in memory, each of which is JSON. Messages call them `name`.
  Prompts encode(const std::vector<std::string>& records, const std::string& name = "records");
  /// Returns the prompt that has the model go on with a text, to which no chat template is applied.
  Prompts encode_text(const std::string& prompt, const std::string& name);

  /// Returns whether there is a chat template, either the model's or that of --chat-template.
  bool is_chat_model();
  /// Warns if there is one, and a record's field `prompt` is a plain text. Its writer may have meant a
  /// question.
  void warn_of_skipped_template(const Prompts& prompts);

  /// Returns the text of each entry. Bytes that make no character become U+FFFD.
  std::vector<std::string> decode(const std::vector<TokensToDecode>& entries,
                                  Markers markers = Markers::kept);
  /// Returns the text of an answer in a chat as it belongs into that chat's messages, which is what follows
  /// its last special token.
  std::string decode_answer(std::span<const Token> tokens);

 private:
  nlohmann::json ask(const nlohmann::json& request, const std::string& task);
  Prompts collect(const nlohmann::json& request);

  const ModelSource* model_;
  Words arguments_;
  Listener* listener_;
  std::optional<JsonProcess> process_;
  // It keeps the processes that decode the prompts' pictures from one call of the engine to the next.
  std::shared_ptr<ImageWorkers> image_workers_ = ImageWorkers::shared();
};

}  // namespace command
