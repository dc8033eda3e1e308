#include "training/data/grpo_round.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

namespace command {
namespace {

constexpr int round_version = 1;

/// JSON spells a number that is not finite as null.
template <class Number>
Number number_or_nan(const nlohmann::json& value) {
  return value.is_null() ? NAN : value.get<Number>();
}

std::vector<float> read_floats(const nlohmann::json& list) {
  std::vector<float> values;
  for (const nlohmann::json& value : list) values.push_back(number_or_nan<float>(value));
  return values;
}

GrpoRound read_round(const nlohmann::json& root) {
  GrpoRound round{.key = root.at("key").get<std::string>(),
                  .answers = Answers{.prompts = root.at("prompts").get<std::vector<Index>>()},
                  .targets = root.at("targets").get<Index>(),
                  .old_log_probabilities = read_floats(root.at("old_log_probabilities")),
                  .reference_log_probabilities = read_floats(root.at("reference_log_probabilities"))};
  for (const nlohmann::json& completion : root.at("completions")) {
    round.answers.completions.push_back({.prompt = completion.at("prompt").get<Index>(),
                                         .tokens = completion.at("tokens").get<std::vector<Token>>()});
    round.advantages.push_back(completion.at("advantage").get<double>());
  }
  for (const nlohmann::json& figure : root.at("figures"))
    round.figures.emplace_back(figure.at(0).get<std::string>(), number_or_nan<double>(figure.at(1)));
  return round;
}

}  // namespace

std::string GrpoRound::to_json() const {
  nlohmann::json root;
  root["version"] = round_version;
  root["key"] = key;
  root["prompts"] = answers.prompts;
  root["targets"] = targets;
  root["figures"] = figures;
  root["old_log_probabilities"] = old_log_probabilities;
  root["reference_log_probabilities"] = reference_log_probabilities;
  for (std::size_t i = 0; i < advantages.size(); ++i) {
    const megatrain::Completion& completion = answers.completions[i];
    root["completions"].push_back(
        {{"prompt", completion.prompt}, {"tokens", completion.tokens}, {"advantage", advantages[i]}});
  }
  return root.dump() + '\n';
}

GrpoRound GrpoRound::from_json(const std::string& json) {
  try {
    const nlohmann::json root = nlohmann::json::parse(json);
    if (root.at("version") == round_version) return read_round(root);
  } catch (const nlohmann::json::exception& error) {
    throw megatrain::InvalidArgument(text("the checkpoint's answers cannot be read: ", error.what()));
  }
  throw megatrain::InvalidArgument(
      "the checkpoint's answers were saved by a later version; resume with that");
}

}  // namespace command
