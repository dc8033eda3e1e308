// --objective distill --on-policy: the student answers each prompt, and learns the teacher's distribution at
// the tokens of its own answer. So it is taught in the contexts that it really gets into.
//
// The answers count as given: no gradient goes through the sampling, as in TRL.
#include <algorithm>
#include <cstddef>
#include <nlohmann/json.hpp>
#include <utility>

#include "training/data/objectives.hpp"
#include "training/data/prompt_data.hpp"

namespace command {
namespace {

class OnPolicyData final : public PromptData {
 public:
  explicit OnPolicyData(const DataSource& source) : PromptData(source) {
    // A prompt of token ids has been checked against the student's table, and the teacher's may be shorter.
    for (const PromptRecord& prompt : prompt_source().prompts.all) {
      const Token highest = std::ranges::max(prompt.tokens);
      if (highest < options().vocabulary) continue;
      throw UsageError(text(prompt.place, ": the token ", highest, " is outside the teacher's vocabulary of ",
                            grouped(options().vocabulary)));
    }
  }

  [[nodiscard]] std::string take_completions() override { return std::exchange(unlogged_, ""); }

  [[nodiscard]] Step step(Index number, Engine& generator) override {
    const Answers answers = answer_batch(number, generator);
    unlogged_ = log_lines(number, answers);
    Figures of_answers = length_figures(answers);
    of_answers.emplace_back("generation_s", answers.seconds);
    return [batch = batch_of(answers), of_answers](Engine& engine, double learning_rate,
                                                   Figures& figures) mutable {
      figures = of_answers;
      return engine.run(calls::Step{.batch = std::move(batch), .learning_rate = learning_rate});
    };
  }

  Scores evaluate(Engine& engine, const BatchLoop& loop) const override {
    Answers all;
    double loss_sum = 0;
    loop.run("evaluating", evaluation_batches(), [&, this](Index index) {
      const Answers answers = answer_evaluation_batch(index, engine);
      loss_sum += engine.run(calls::Evaluate{batch_of(answers)}).loss_sum;
      all.completions.insert(all.completions.end(), answers.completions.begin(), answers.completions.end());
    });
    const Index targets = all.new_tokens();
    return {
        .loss = loss_sum / static_cast<double>(targets), .targets = targets, .others = length_figures(all)};
  }

 private:
  [[nodiscard]] megatrain::Batch batch_of(const Answers& answers) const {
    PackedSamples packed = pack(answers);
    return packed.take_batch(0, packed.rows());
  }

  /// Returns a line of completions.jsonl for each answer.
  [[nodiscard]] std::string log_lines(Index step, const Answers& answers) const {
    using Json = nlohmann::ordered_json;
    std::vector<TokensToDecode> entries;
    for (const megatrain::Completion& completion : answers.completions)
      entries.push_back(text_tokens_of(prompt_of(answers, completion), completion));
    const std::vector<std::string> texts = prompt_source().tools->tokenizer.decode(entries, Markers::dropped);

    std::string lines;
    for (std::size_t i = 0; i < texts.size(); ++i) {
      const megatrain::Completion& completion = answers.completions[i];
      const PromptRecord& prompt = prompt_of(answers, completion);
      const Json given = Json::parse(prompt.given, nullptr, false);
      const Json line{
          {"step", step},
          {"record", prompt.place_in_log()},
          {"prompt", given.is_discarded() ? Json(prompt.given) : given},
          {"completion", texts[i]},
          {"completion_ids", completion.tokens},
          {"finish_reason", completion.finish_reason == megatrain::FinishReason::stop ? "stop" : "length"}};
      lines += line.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
    }
    return lines;
  }

  std::string unlogged_;  // The lines of the last step's answers, until the run takes them.
};

}  // namespace

std::unique_ptr<Data> open_for_on_policy(const DataSource& source, const ObjectiveOptions& /*options*/) {
  return std::make_unique<OnPolicyData>(source);
}

}  // namespace command
