// Prints a completion while it grows.
#pragma once

#include <string>
#include <vector>

#include "training/generation/prompt_tokenizer.hpp"

namespace command {

/// Returns generated text as it may be printed. On a terminal, the model must not be able to steer that.
std::string as_shown(const std::string& generated);

/// Writes each character to standard output as soon as its last token is there.
class StreamedText {
 public:
  /// `tokenizer` must outlive this object. The `stop_tokens` are not printed.
  StreamedText(PromptTokenizer& tokenizer, const PromptRecord& prompt, std::vector<Token> stop_tokens);

  void add(Token token);
  /// Prints what is left, and ends the line.
  void finish();

 private:
  void print_unshown(bool is_last);

  PromptTokenizer* tokenizer_;
  std::vector<Token> stop_tokens_;
  std::vector<Token> shown_;    // It begins with the prompt, if the completion goes on with that.
  std::vector<Token> unshown_;  // These end within a character.
};

}  // namespace command
