#include "app/verbs/chat.hpp"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "app/reports/generation_report.hpp"
#include "app/reports/json_line.hpp"
#include "app/reports/streamed_text.hpp"
#include "app/reports/terminal.hpp"

namespace command {
namespace {

/// The engine is planned for a chat of so many tokens before an answer. A longer one is planned anew.
constexpr Index usual_chat_tokens = 4096;

/// Returns nothing at the end of the input. A line that ends with a backslash goes on in the next one.
std::optional<std::string> read_users_message() {
  const bool is_typed = ::isatty(STDIN_FILENO) == 1;
  std::string message;
  for (;;) {
    if (is_typed) print_aside(message.empty() ? "\n> " : "  ");
    std::string line;
    if (!std::getline(std::cin, line)) {
      if (is_typed) print_aside("\n");
      return message.empty() ? std::nullopt : std::optional(message);
    }
    if (line.ends_with('\r')) line.pop_back();
    if (!line.ends_with('\\')) return message + line;
    line.back() = '\n';
    message += line;
  }
}

/// Remembers the questions and the answers so far. A model without a chat template has no use for them, and
/// goes on with each message as a text of its own.
class Conversation {
 public:
  Conversation(Generator& generator, const PromptOptions& options)
      : generator_(&generator),
        system_(options.system),
        is_chat_(!options.raw && (!system_.empty() || generator.tokenizer().is_chat_model())) {}

  [[nodiscard]] bool is_chat() const { return is_chat_; }
  void clear() { exchanges_.clear(); }

  /// Returns the prompt for `message`. The oldest exchanges are forgotten until an answer has room.
  Prompts prompt_for(const std::string& message) {
    if (!is_chat_) return generator_->tokenizer().encode_text(message, "the message");
    const Index positions = generator_->model().shape().longest_sequence();
    const Index room = std::min(generator_->settings().max_new_tokens, positions / 4);
    Prompts prompts = render(message);
    Index forgotten = 0;
    for (; !exchanges_.empty() && prompts.longest() + std::max<Index>(room, 1) > positions; ++forgotten) {
      exchanges_.erase(exchanges_.begin());
      prompts = render(message);
    }
    if (forgotten > 0) {
      print_aside(text("megatrain: the chat has outgrown the model's ", grouped(positions),
                       " positions, so it forgets its first ", counted(forgotten, "exchange"), '\n'));
    }
    return prompts;
  }

  void remember(const std::string& message, const PromptRecord& prompt, const megatrain::Completion& answer) {
    if (!is_chat_) return;
    exchanges_.emplace_back(message,
                            generator_->tokenizer().decode_answer(text_tokens_of(prompt, answer).tokens));
  }

 private:
  Prompts render(const std::string& message) {
    OrderedJson messages = OrderedJson::array();
    const auto add = [&](const char* role, const std::string& content) {
      messages.push_back({{"role", role}, {"content", content}});
    };
    if (!system_.empty()) add("system", system_);
    for (const auto& [question, answer] : exchanges_) {
      add("user", question);
      add("assistant", answer);
    }
    add("user", message);
    return generator_->tokenizer().encode({json_line({{"messages", messages}})}, "the message");
  }

  Generator* generator_;
  std::string system_;
  bool is_chat_;
  std::vector<std::pair<std::string, std::string>> exchanges_;
};

/// While this lives, Ctrl-C ends only the work at hand.
class SkippableWork {
 public:
  explicit SkippableWork(StopRequest& stop) : stop_(&stop) { stop.begin_skippable_work(); }
  SkippableWork(const SkippableWork&) = delete;
  SkippableWork& operator=(const SkippableWork&) = delete;
  ~SkippableWork() { stop_->end_skippable_work(); }

 private:
  StopRequest* stop_;
};

/// A person can go on with another message. A script cannot, so its chat ends.
void refuse_message(const std::string& cause) {
  if (::isatty(STDIN_FILENO) != 1) throw megatrain::InvalidArgument(cause);
  print_aside(text("megatrain: ", cause, '\n'));
}

/// Prints the answer while it grows. Ctrl-C ends it early. `turn` keys the noise.
megatrain::Completion stream_answer(Generator& generator, const Prompts& prompts, Index turn,
                                    StopRequest& stop) {
  const PromptRecord& prompt = prompts.all.front();
  const Index max_new_tokens = generator.settings().max_new_tokens;
  StreamedText shown(generator.tokenizer(), prompt, generator.settings().sampling.stop_tokens);
  calls::Generate call{.prompts = {request_for(prompt, turn, 1, max_new_tokens, generator.model())}};
  call.callbacks.on_token = [&](const megatrain::Completion& growing) { shown.add(growing.tokens.back()); };
  const megatrain::GenerationOptions work = generator.work_for(prompts, 1);
  if (work.longest > generator.workload().generation->longest) call.work = work;

  Listener silent;  // The answer is its own sign of progress.
  const SkippableWork skippable(stop);
  Generated generated = generator.run(std::move(call), silent, stop);
  shown.finish();
  print_aside(describe_cuts(generated, max_new_tokens));
  return std::move(generated.completions.front());
}

}  // namespace

void hold_chat(Generator& generator, const PromptOptions& options, StopRequest& stop) {
  // 1. A first prompt shows any fault of the template before the weights are loaded.
  Conversation conversation(generator, options);
  const Prompts greeting = conversation.prompt_for("Hi");
  generator.accept(greeting);
  megatrain::GenerationOptions work = generator.work_for(greeting, 1);
  work.longest = std::min(work.longest + usual_chat_tokens, generator.model().shape().longest_sequence());
  work.longest = std::min(work.longest, work.choices.cache_tokens.value_or(work.longest));
  print_aside(describe_sampling(generator.settings()));
  generator.start(work);
  print_aside(describe_generation_plan(generator.workload(), *generator.engine().forecast().generation));
  print_aside(
      field("chat", conversation.is_chat()
                        ? "/clear forgets it, and Ctrl-D ends it; Ctrl-C stops an answer"
                        : "without a chat template, the model goes on with each line; Ctrl-D ends that"));

  // 2. Answer each message.
  Index turn = 0;
  while (const std::optional<std::string> message = read_users_message()) {
    if (message->find_first_not_of(" \t\n") == std::string::npos) continue;
    if (*message == "/clear") {
      conversation.clear();
      continue;
    }
    try {
      const Prompts prompts = conversation.prompt_for(*message);
      generator.accept(prompts);
      conversation.remember(*message, prompts.all.front(), stream_answer(generator, prompts, turn++, stop));
    } catch (const megatrain::InvalidArgument& error) {
      refuse_message(error.what());
    } catch (const megatrain::OutOfMemory&) {
      refuse_message(
          "the chat has outgrown the memory; /clear forgets it, or start again with a lower "
          "--max-new-tokens");
    }
  }
}

}  // namespace command
