#include "training/generation/completion_line.hpp"

#include <array>
#include <charconv>
#include <nlohmann/json.hpp>
#include <vector>

namespace command {
namespace {

/// Each number gets the fewest digits that read back as the same one.
template <class Number>
std::string json_array_of(const std::vector<Number>& numbers) {
  std::string list = "[";
  for (const Number number : numbers) {
    std::array<char, 32> digits{};
    if (list.size() > 1) list += ", ";
    list.append(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr);
  }
  return list + ']';
}

}  // namespace

Words completion_fields() { return {"completion", "completion_ids", "logprobs", "finish_reason"}; }

// The record is not parsed again, so that its values keep their spelling. It ends with its closing brace.
std::string start_of_line(const PromptRecord& prompt) {
  return prompt.record.substr(0, prompt.record.size() - 1) + R"(, "completion": )";
}

std::string token_fields_of(const megatrain::Completion& completion) {
  const bool has_stopped = completion.finish_reason == megatrain::FinishReason::stop;
  return R"("completion_ids": )" + json_array_of(completion.tokens) + R"(, "logprobs": )" +
         json_array_of(completion.log_probabilities) + R"(, "finish_reason": )" +
         (has_stopped ? R"("stop")" : R"("length")");
}

std::string completion_line(const PromptRecord& prompt, const megatrain::Completion& completion,
                            const std::string& text) {
  return start_of_line(prompt) + nlohmann::json(text).dump() + ", " + token_fields_of(completion) + "}\n";
}

}  // namespace command
