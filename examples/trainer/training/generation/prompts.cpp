#include "training/generation/prompts.hpp"

#include <algorithm>

#include "training/support/text.hpp"

namespace command {

Index Prompts::longest() const {
  Index most = 0;
  for (const PromptRecord& prompt : all) most = std::max<Index>(most, std::ssize(prompt.tokens));
  return most;
}

megatrain::ImageSummary Prompts::images() const {
  megatrain::ImageSummary summary;
  for (const PromptRecord& prompt : all) {
    const Index length = std::ssize(prompt.tokens);
    summary.add(prompt.pictures, length, length);
  }
  return summary;
}

void require_room(const Prompts& prompts, const ModelSource& model, Index least_new_tokens) {
  const ModelShape& shape = model.shape();
  const Index positions = shape.longest_sequence();
  const auto lacks_room = [&](const PromptRecord& prompt) {
    return std::ssize(prompt.tokens) + least_new_tokens > positions;
  };
  const auto first = std::ranges::find_if(prompts.all, lacks_room);
  if (first == prompts.all.end()) return;

  const Index others = std::ranges::count_if(prompts.all, lacks_room) - 1;
  const bool is_sparse = positions < shape.positions;
  throw megatrain::InvalidArgument(
      text(first->place, ": the prompt has ", counted(std::ssize(first->tokens), "token"),
           ", which leaves no room for ",
           least_new_tokens == 1 ? "an answer" : counted(least_new_tokens, "new token"), " in the ",
           grouped(positions),
           is_sparse ? " positions that the model's sparse attention sees whole" : " positions of the model",
           others > 0 ? text(" (", counted(others, "more prompt"), " too)") : "", "; shorten or remove it",
           shape.yarn_base > 0 && !is_sparse ? ", or stretch the positions with --yarn" : ""));
}

}  // namespace command
