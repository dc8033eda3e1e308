#include "training/data/reward_functions.hpp"

#include <cmath>
#include <cstddef>
#include <exception>
#include <nlohmann/json.hpp>

#include "training/support/python_programs.hpp"
#include "training/tokens/image_workers.hpp"

namespace command {
namespace {

nlohmann::json json_of_group(const GroupToScore& group) {
  nlohmann::json ids = nlohmann::json::array();
  for (const megatrain::Completion& completion : group.completions) ids.push_back(completion.tokens);
  nlohmann::json pictures = nlohmann::json::array();
  for (const megatrain::Picture& picture : group.prompt->pictures)
    pictures.push_back(source_of_picture(picture));
  return {{"record", group.prompt->record},
          {"prompt", group.prompt->given},
          {"is_chat", group.prompt->is_chat},
          {"place", group.prompt->place},
          {"texts", Words(group.texts.begin(), group.texts.end())},
          {"ids", ids},
          {"pictures", pictures}};
}

std::vector<double> weighted_totals(const std::vector<std::vector<double>>& by_function,
                                    const std::vector<double>& weights) {
  std::vector<double> totals(by_function.front().size(), NAN);
  for (std::size_t function = 0; function < by_function.size(); ++function) {
    for (std::size_t i = 0; i < totals.size(); ++i) {
      const double reward = by_function[function][i];
      if (!std::isnan(reward))
        totals[i] = (std::isnan(totals[i]) ? 0 : totals[i]) + weights[function] * reward;
    }
  }
  return totals;
}

}  // namespace

RewardFunctions::RewardFunctions(const ObjectiveOptions& options)
    : ask_caller_(options.ask_caller), weights_(options.grpo.reward_weights) {
  weights_.resize(options.grpo.rewards.size(), 1);
  if (!ask_caller_) {
    Words words = python_program("megatrain-prepare", "runs the rewards");
    words.emplace_back("--serve-rewards");
    process_ = std::make_unique<JsonProcess>("the rewards' process", words);
  }
  std::vector<std::vector<unsigned char>> rewards;  // A path need not be the UTF-8 that JSON demands.
  for (const std::string& reward : options.grpo.rewards) rewards.emplace_back(reward.begin(), reward.end());
  try {
    const nlohmann::json loaded = ask({{"do", "load"}, {"rewards", rewards}}, "load the rewards");
    names_ = loaded.at("names").get<Words>();
    code_ = loaded.at("code").get<std::string>();
  } catch (const megatrain::InvalidArgument& error) {
    throw UsageError(error.what());
  }
}

RewardFunctions::~RewardFunctions() {
  try {
    if (process_) process_->ask({{"do", "end"}}, "end the rewards");
  } catch (const std::exception&) {
    return;  // The process ends in place of an answer, and has then closed the files that the rewards write.
  }
}

std::string RewardFunctions::describe_code() const {
  return printable(join(names_, " ")) + " with the fingerprint " + code_;
}

void RewardFunctions::require_columns(const Words& columns, const std::string& data) {
  try {
    ask({{"do", "check"}, {"columns", columns}, {"data", data}}, "load the rewards");
  } catch (const megatrain::InvalidArgument& error) {
    throw UsageError(error.what());
  }
}

RewardTable RewardFunctions::score(const std::vector<GroupToScore>& groups, const Words& columns) {
  nlohmann::json request{
      {"do", "score"}, {"columns", columns}, {"steps", steps_}, {"steps_taken", steps_taken_}};
  for (const GroupToScore& group : groups) request["groups"].push_back(json_of_group(group));
  nlohmann::json answer;
  try {
    answer = ask(request, "compute the rewards");
  } catch (const megatrain::Error& error) {
    throw RewardFailure(error.what());
  }

  RewardTable table{.extras = answer.at("extras").dump()};
  for (const nlohmann::json& of_function : answer.at("rewards")) {
    std::vector<double>& rewards = table.by_function.emplace_back();
    for (const nlohmann::json& reward : of_function)
      rewards.push_back(reward.is_null() ? NAN : reward.get<double>());
  }
  table.totals = weighted_totals(table.by_function, weights_);
  for (const auto& metric : answer.at("metrics").items())
    table.metrics.emplace_back(metric.key(), metric.value().get<double>());
  return table;
}

nlohmann::json RewardFunctions::ask(const nlohmann::json& request, const std::string& task) {
  if (process_) return process_->ask(request, task);
  nlohmann::json reply = nlohmann::json::parse(
      ask_caller_(request.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)));
  if (reply.contains("error")) throw megatrain::InvalidArgument(reply["error"].get<std::string>());
  return std::move(reply.at("answer"));
}

}  // namespace command
