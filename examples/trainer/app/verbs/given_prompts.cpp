#include "app/verbs/given_prompts.hpp"

#include <cstddef>
#include <filesystem>
#include <string>

#include "app/reports/json_line.hpp"
#include "training/generation/completion_line.hpp"
#include "training/tokens/data_names.hpp"

namespace command {
namespace {

/// Returns what stands for --prompt in a record: a chat with one message, or a text. Its images come first,
/// unless the text has `<image>` marks of its own.
OrderedJson content_of_typed_prompt(const PromptOptions& typed, bool is_chat) {
  const bool places_images = !typed.images.empty() && typed.text.find("<image>") == std::string::npos;
  if (!is_chat) return (places_images ? join(Words(typed.images.size(), "<image>"), "") : "") + typed.text;
  OrderedJson content = typed.text;
  if (places_images) {
    content = OrderedJson::array();
    for (std::size_t i = 0; i < typed.images.size(); ++i) content.push_back({{"type", "image"}});
    content.push_back({{"type", "text"}, {"text", typed.text}});
  }
  return OrderedJson::array({{{"role", "user"}, {"content", content}}});
}

/// Returns the prompt of --prompt, which is a question if the model has a chat template.
Prompts read_typed_prompt(const Options& options, PromptTokenizer& tokenizer) {
  const PromptOptions& typed = options.prompt;
  const bool asks_for_chat = !typed.system.empty() || options.data.preparation.as_chat;
  const bool is_chat = !typed.raw && (asks_for_chat || tokenizer.is_chat_model());
  if (!is_chat && typed.images.empty()) return tokenizer.encode_text(typed.text, "--prompt");

  OrderedJson record{{"prompt", content_of_typed_prompt(typed, is_chat)}};
  if (!typed.system.empty()) record["system"] = typed.system;
  for (const std::string& image : typed.images)
    record["images"].push_back(std::filesystem::absolute(image).string());
  Prompts prompts = tokenizer.encode({json_line(record)}, "--prompt");
  record["prompt"] = typed.text;
  prompts.all.front().record = json_line(record);
  return prompts;
}

Prompts read_prompt_files(const Options& options, PromptTokenizer& tokenizer, Listener& listener) {
  const std::string& out = options.generated.file;
  const DataRequest request{.names = options.data.names,
                            .role = DataRole::held_out,
                            .outputs = {out, out.empty() ? "" : out + ".resume", options.generated.summary}};
  Paths files;
  for (const Paths& group : find_named_files(request, listener))
    files.insert(files.end(), group.begin(), group.end());
  return tokenizer.read(files, completion_fields());
}

}  // namespace

bool has_given_prompts(const Options& options) {
  return !options.data.names.empty() || !options.prompt.text.empty();
}

Prompts read_given_prompts(const Options& options, PromptTokenizer& tokenizer, Listener& listener) {
  return options.data.names.empty() ? read_typed_prompt(options, tokenizer)
                                    : read_prompt_files(options, tokenizer, listener);
}

}  // namespace command
