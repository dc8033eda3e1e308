#include "app/reports/streamed_text.hpp"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "app/reports/terminal.hpp"

namespace command {

std::string as_shown(const std::string& generated) {
  return ::isatty(STDOUT_FILENO) == 1 ? printable(generated) : generated;
}

StreamedText::StreamedText(PromptTokenizer& tokenizer, const PromptRecord& prompt,
                           std::vector<Token> stop_tokens)
    : tokenizer_(&tokenizer), stop_tokens_(std::move(stop_tokens)) {
  if (!prompt.is_chat) shown_ = prompt.tokens;
}

void StreamedText::add(Token token) {
  if (std::ranges::count(stop_tokens_, token) > 0) return;
  unshown_.push_back(token);
  print_unshown(/*is_last=*/false);
}

void StreamedText::finish() {
  if (!unshown_.empty()) print_unshown(/*is_last=*/true);
  print("\n");
}

void StreamedText::print_unshown(bool is_last) {
  const std::string piece = tokenizer_->decode({{.before = shown_, .tokens = unshown_}}).front();
  const bool may_be_incomplete = piece.ends_with("\xEF\xBF\xBD");  // This is U+FFFD.
  if (may_be_incomplete && !is_last) return;
  print(as_shown(piece));
  shown_.insert(shown_.end(), unshown_.begin(), unshown_.end());
  unshown_.clear();
}

}  // namespace command
