#include "training/generation/prompt_tokenizer.hpp"

#include <algorithm>
#include <cstddef>
#include <nlohmann/json.hpp>
#include <utility>

#include "training/support/python_programs.hpp"

namespace command {
namespace {

/// So many tokens before a completion are sent with it. It is `CONTEXT_TOKENS` in prepare/completions.py.
constexpr std::size_t context_tokens = 8;

std::string as_json_string(const std::string& bytes) {
  return nlohmann::json(bytes).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

/// A token above 255 is no byte, and becomes a byte that no character has.
std::string decode_bytes(std::span<const Token> tokens) {
  std::string bytes;
  for (const Token token : tokens) bytes.push_back(static_cast<char>(std::min<Token>(token, 0xFF)));
  return nlohmann::json::parse(as_json_string(bytes)).get<std::string>();
}

std::vector<Token> copy_of_tokens(std::span<const Token> tokens) { return {tokens.begin(), tokens.end()}; }

megatrain::Pictures pictures_of_prompt(const nlohmann::json& prompt) {
  megatrain::Pictures pictures;
  for (const nlohmann::json& given : prompt.value("pictures", nlohmann::json::array())) {
    const std::vector<unsigned char> path = given.at("path");
    megatrain::Picture picture{.digest = std::stoull(given.at("digest").get<std::string>(), nullptr, 16),
                               .file = std::string(path.begin(), path.end()),
                               .reference = given.at("reference")};
    for (const nlohmann::json& view : given.at("views")) {
      picture.views.push_back({.first_token = view.at("first_token"),
                               .tokens = view.at("tokens"),
                               .height = view.at("height"),
                               .width = view.at("width")});
    }
    pictures.push_back(std::move(picture));
  }
  return pictures;
}

}  // namespace

TokensToDecode text_tokens_of(const PromptRecord& prompt, const megatrain::Completion& completion) {
  const std::size_t stop_tokens = completion.finish_reason == megatrain::FinishReason::stop ? 1 : 0;
  return {.before = prompt.is_chat ? std::span<const Token>() : std::span<const Token>(prompt.tokens),
          .tokens = std::span(completion.tokens).first(completion.tokens.size() - stop_tokens)};
}

PromptTokenizer::PromptTokenizer(const ModelSource& model, const PreparationOptions& preparation,
                                 Listener& listener)
    : model_(&model), arguments_(prepare_arguments(preparation).deciding), listener_(&listener) {
  arguments_.push_back(text("--serve-prompts=", model.shape().vocabulary));
  if (model.tokenizes()) arguments_.push_back("--model=" + model.folder().string());
}

Prompts PromptTokenizer::read(const Paths& files, const Words& reserved) {
  const ScopedTask task(*listener_, "reading the prompts");
  std::vector<std::vector<unsigned char>> names;  // A path need not be the UTF-8 that JSON demands.
  for (const std::filesystem::path& file : files)
    names.emplace_back(file.native().begin(), file.native().end());
  Prompts prompts = collect({{"do", "read"}, {"files", names}, {"reserved", reserved}});
  if (prompts.all.empty()) {
    throw megatrain::InvalidArgument(files.size() == 1 ? files.front().string() + " holds no prompt"
                                                       : "the files hold no prompt");
  }
  return prompts;
}

Prompts PromptTokenizer::encode(const std::vector<std::string>& records, const std::string& name) {
  Prompts prompts = collect({{"do", "encode"}, {"records", records}, {"name", name}});
  if (prompts.all.empty()) throw megatrain::InvalidArgument(name + " gives no prompt that can be used");
  return prompts;
}

Prompts PromptTokenizer::encode_text(const std::string& prompt, const std::string& name) {
  const std::string given = as_json_string(prompt);
  Prompts prompts;
  if (model_->tokenizes()) {
    prompts = encode({"{\"text\": " + given + '}'}, name);
  } else {
    const std::vector<unsigned char> bytes(prompt.begin(), prompt.end());
    if (!bytes.empty() && std::ranges::max(bytes) >= model_->shape().vocabulary) {
      throw megatrain::InvalidArgument(
          text(model_->name(), " has no tokenizer, and too few tokens for the bytes of ", name));
    }
    prompts.all.push_back({.tokens = {bytes.begin(), bytes.end()}, .given = given});
  }
  for (PromptRecord& each : prompts.all) {
    each.record = "{\"prompt\": " + given + '}';
    each.place = name;
  }
  return prompts;
}

bool PromptTokenizer::is_chat_model() {
  return model_->tokenizes() && ask({{"do", "is_chat_model"}}, "load the tokenizer").get<bool>();
}

void PromptTokenizer::warn_of_skipped_template(const Prompts& prompts) {
  const auto is_plain_prompt = [](const PromptRecord& prompt) {
    return prompt.given.starts_with('"') &&
           !nlohmann::json::parse(prompt.record, nullptr, false).contains("text");
  };
  const auto first = std::ranges::find_if(prompts.all, is_plain_prompt);
  if (first == prompts.all.end() || !is_chat_model()) return;
  listener_->on_warning(
      first->place +
      ": the model goes on with this prompt as a plain text, without its chat template. To ask "
      "it as a question, add --as-chat, or name the field `question`");
}

std::vector<std::string> PromptTokenizer::decode(const std::vector<TokensToDecode>& entries,
                                                 Markers markers) {
  if (!model_->tokenizes()) {
    std::vector<std::string> texts;
    for (const TokensToDecode& entry : entries) texts.push_back(decode_bytes(entry.tokens));
    return texts;
  }
  std::vector<std::pair<std::vector<Token>, std::vector<Token>>> completions;
  for (const TokensToDecode& entry : entries) {
    const std::span<const Token> context = entry.before.last(std::min(entry.before.size(), context_tokens));
    completions.emplace_back(copy_of_tokens(context), copy_of_tokens(entry.tokens));
  }
  const nlohmann::json request{
      {"do", "decode"}, {"completions", completions}, {"keeps_markers", markers == Markers::kept}};
  return ask(request, "decode the generated tokens").get<std::vector<std::string>>();
}

std::string PromptTokenizer::decode_answer(std::span<const Token> tokens) {
  const nlohmann::json request{{"do", "decode_answer"}, {"tokens", copy_of_tokens(tokens)}};
  return ask(request, "decode the generated tokens").get<std::string>();
}

nlohmann::json PromptTokenizer::ask(const nlohmann::json& request, const std::string& task) {
  if (!process_) {
    const std::string name = "megatrain-prepare";
    Words words = python_program(name, "tokenizes the prompts");
    words.insert(words.end(), arguments_.begin(), arguments_.end());
    process_.emplace(name, words);
  }
  return process_->ask(request, task);
}

/// The prompts come in several answers, so that no line of JSON grows with the files. The last has the notes.
Prompts PromptTokenizer::collect(const nlohmann::json& request) {
  const std::string task = "tokenize the prompts";
  Prompts prompts;
  nlohmann::json answer = ask(request, task);
  for (;;) {
    for (const nlohmann::json& prompt : answer.at("prompts")) {
      prompts.all.push_back({.tokens = prompt.at("tokens"),
                             .record = prompt.at("record"),
                             .given = prompt.at("given"),
                             .place = prompt.at("place"),
                             .is_chat = prompt.at("is_chat"),
                             .pictures = pictures_of_prompt(prompt)});
    }
    if (answer.contains("notes")) break;
    answer = ask({{"do", "more"}}, task);
  }

  const nlohmann::json& notes = answer.at("notes");
  prompts.chat = {.templates = notes.at("chat_templates"), .stop_tokens = notes.at("stop_tokens")};
  if (notes.contains("image_processor")) prompts.image_processor = notes.at("image_processor").dump();
  for (const auto& marker : notes.at("added_tokens").items())
    prompts.markers[marker.value().get<Index>()] = printable(marker.key());
  for (const nlohmann::json& warning : answer.at("warnings"))
    listener_->on_warning(printable(warning.get<std::string>()));
  return prompts;
}

}  // namespace command
