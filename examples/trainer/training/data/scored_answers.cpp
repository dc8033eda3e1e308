#include "training/data/scored_answers.hpp"

#include <cstddef>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "megatrain/objectives/grpo.hpp"

namespace command {
namespace {

template <class Value>
void append_all(std::vector<Value>& to, const std::vector<Value>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

megatrain::RewardSpread spread_of(const std::vector<double>& rewards) {
  return megatrain::RewardSpread::of(megatrain::view_of(rewards));
}

const PromptRecord& record_of(const Answers& answers, Index prompt, const PromptSource& source) {
  return megatrain::view_of(source.prompts.all)[megatrain::view_of(answers.prompts)[prompt]];
}

}  // namespace

RewardSums::RewardSums(Words names, Index group_size) : names_(std::move(names)), group_size_(group_size) {
  table_.by_function.resize(names_.size());
}

void RewardSums::add(const Answers& answers, const RewardTable& table) {
  append_all(all_.completions, answers.completions);
  append_all(table_.totals, table.totals);
  append_all(table_.metrics, table.metrics);
  for (std::size_t function = 0; function < names_.size(); ++function)
    append_all(table_.by_function[function], table.by_function[function]);
}

double RewardSums::mean_reward() const { return spread_of(table_.totals).mean; }

Figures RewardSums::figures() const {
  const megatrain::RewardSpread spread = spread_of(table_.totals);
  Figures all{{"reward", spread.mean}, {"reward_std", spread.deviation}};
  append_all(all, length_figures(all_));

  const Index groups = std::ssize(table_.totals) / group_size_;
  double equal_groups = 0;
  for (Index group = 0; group < groups; ++group) {
    const auto rewards = megatrain::view_of(table_.totals).slice(group * group_size_, group_size_);
    if (megatrain::RewardSpread::of(rewards).deviation == 0) ++equal_groups;
  }
  all.emplace_back("equal_share", equal_groups / static_cast<double>(groups));

  for (std::size_t function = 0; function < names_.size(); ++function)
    all.emplace_back("rewards/" + names_[function], spread_of(table_.by_function[function]).mean);
  // The prefix keeps a function's own metric from replacing one of the run's.
  std::map<std::string, std::vector<double>> logged;
  for (const auto& [name, value] : table_.metrics) logged[name].push_back(value);
  for (const auto& [name, values] : logged) all.emplace_back("logged/" + name, spread_of(values).mean);
  return all;
}

ScoredAnswers::ScoredAnswers(Answers drawn, const PromptSource& source, const Words& columns)
    : answers(std::move(drawn)) {
  std::vector<TokensToDecode> entries;
  for (const megatrain::Completion& completion : answers.completions)
    entries.push_back(text_tokens_of(record_of(answers, completion.prompt, source), completion));
  texts = source.tools->tokenizer.decode(entries, Markers::dropped);

  const auto size = static_cast<std::size_t>(source.answers_per_prompt);
  std::vector<GroupToScore> groups;
  for (std::size_t group = 0; group < answers.prompts.size(); ++group) {
    groups.push_back({.prompt = &record_of(answers, static_cast<Index>(group), source),
                      .completions = std::span(answers.completions).subspan(group * size, size),
                      .texts = std::span(texts).subspan(group * size, size)});
  }
  rewards = source.tools->rewards->score(groups, columns);
}

std::string ScoredAnswers::log_lines(Index step, const PromptSource& source,
                                     const std::vector<double>& advantages) const {
  using Json = nlohmann::ordered_json;
  const Words& names = source.tools->rewards->names();
  const Json extras = Json::parse(rewards.extras);
  std::string lines;
  for (std::size_t i = 0; i < answers.completions.size(); ++i) {
    const megatrain::Completion& completion = answers.completions[i];
    const PromptRecord& prompt = record_of(answers, completion.prompt, source);
    Json line{{"step", step}, {"reward", rewards.totals[i]}, {"advantage", advantages[i]}};
    for (std::size_t function = 0; function < names.size(); ++function)
      line["rewards"][names[function]] = rewards.by_function[function][i];
    line["record"] = prompt.place_in_log();
    line["prompt"] = Json::parse(prompt.given, nullptr, false);
    if (line["prompt"].is_discarded()) line["prompt"] = prompt.given;
    line["completion"] = texts[i];
    line["completion_ids"] = completion.tokens;
    line["finish_reason"] = completion.finish_reason == megatrain::FinishReason::stop ? "stop" : "length";
    for (const auto& extra : extras.items()) line["logged"][extra.key()] = extra.value().at(i);
    lines += line.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
  }
  return lines;
}

}  // namespace command
