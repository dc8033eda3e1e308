// --objective grpo: the model answers each prompt several times, the user's functions reward the answers, and
// the better ones of each group become likelier.
//
// The engine that is trained also generates, so the answers are always those of the newest weights. A step is
// one update, and --updates-per-batch steps in a row learn from the same answers.
#include "megatrain/objectives/grpo.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "training/data/grpo_round.hpp"
#include "training/data/objectives.hpp"
#include "training/data/scored_answers.hpp"

namespace command {
namespace {

// A run stops once so many batches in a row, which have so many groups together, have taught it nothing. A
// reward that tells answers apart in only a fifth of the groups does that by chance in one of 1,300 such
// stretches.
constexpr Index most_idle_batches = 10;
constexpr Index most_idle_groups = 32;

template <class Number>
std::vector<float> spread_over_rows(const PackedSamples& packed, const std::vector<Number>& of_targets) {
  if (of_targets.empty()) return {};
  const std::vector<double> of_tokens = packed.scatter({of_targets.begin(), of_targets.end()});
  return {of_tokens.begin(), of_tokens.end()};
}

/// Packing has reordered the completions, and has put padding between them.
std::vector<double> advantages_by_sample(const GrpoRound& round, const PackedSamples& packed,
                                         const megatrain::Batch& batch) {
  std::vector<double> of_targets;
  for (std::size_t i = 0; i < round.advantages.size(); ++i)
    of_targets.insert(of_targets.end(), round.answers.completions[i].tokens.size(), round.advantages[i]);
  const std::vector<double> of_tokens = packed.scatter(of_targets);
  const std::vector<Index> samples = batch.sample_numbers();
  std::vector<double> of_samples(static_cast<std::size_t>(samples.back() + 1));
  for (std::size_t token = 0; token < samples.size(); ++token) {
    if (batch.targets[token] != megatrain::no_target)
      megatrain::view_of(of_samples)[samples[token]] = of_tokens[token];
  }
  return of_samples;
}

/// Removes the completions whose advantage is 0, which saves their passes through the model. One is left if
/// all are such, since the optimizer still takes its step.
void drop_idle_completions(GrpoRound& round) {
  std::vector<megatrain::Completion> completions;
  std::vector<double> advantages;
  for (std::size_t i = 0; i < round.advantages.size(); ++i) {
    const bool is_last_chance = completions.empty() && i + 1 == round.advantages.size();
    if (round.advantages[i] == 0 && !is_last_chance) continue;
    completions.push_back(std::move(round.answers.completions[i]));
    advantages.push_back(round.advantages[i]);
  }
  round.answers.completions = std::move(completions);
  round.advantages = std::move(advantages);
}

/// Returns the log-probabilities of the model that the run began with. With adapters, the engine has kept the
/// trained weights of that model. Otherwise it has a frozen copy.
std::vector<float> score_with_starting_model(Engine& engine, const megatrain::Batch& batch) {
  if (engine.has_frozen_model()) return engine.run_frozen(calls::ScoreTokens{batch});
  engine.run(calls::SwapKeptWeights{});
  std::vector<float> log_probabilities = engine.run(calls::ScoreTokens{batch});
  engine.run(calls::SwapKeptWeights{});
  return log_probabilities;
}

std::string advice_on_equal_rewards(const Answers& answers, double mean_reward) {
  const auto is_truncated = [](const megatrain::Completion& completion) {
    return completion.finish_reason == megatrain::FinishReason::length;
  };
  const bool are_all_truncated = std::ranges::all_of(answers.completions, is_truncated);
  return text(std::isnan(mean_reward) ? "The last rewards were all None"
                                      : text("The last mean reward was ", mean_reward),
              are_all_truncated ? ", and --max-new-tokens cut every answer short" : "",
              ". Read the answers in completions.jsonl: the reward may misread them, or the prompts may be ",
              "too hard or too easy. A reward with partial credit, more --generations or a higher ",
              "--temperature can help");
}

class GrpoData final : public PromptData {
 public:
  GrpoData(const DataSource& source, const ObjectiveOptions& options)
      : PromptData(source), settings_(options.grpo) {
    PromptTools& tools = *prompt_source().tools;
    if (tools.model->request().use == ModelUse::planning) return;
    if (!tools.rewards) tools.rewards = std::make_shared<RewardFunctions>(options);
    columns_ = find_columns();
    rewards().require_columns(columns_, prompt_source().option);
  }

  [[nodiscard]] Index steps_per_batch() const override { return settings_.updates_per_batch; }

  [[nodiscard]] Notes notes_on_run() const override { return {{rewards_note, rewards().describe_code()}}; }

  [[nodiscard]] Notes notes_on_evaluation() const override {
    Notes notes = PromptData::notes_on_evaluation();
    notes[rewards_note] = rewards().describe_code();
    for (const double weight : settings_.reward_weights) notes["weights"] += exact(weight) + ' ';
    return notes;
  }

  void begin(const RunStart& start) override {
    PromptData::begin(start);
    last_batch_ = batch_of_step(start.steps);
    rewards().set_steps(start.steps);
    rewards().set_steps_taken(start.steps_taken);
    round_ = start.state.empty() ? GrpoRound() : GrpoRound::from_json(start.state);
  }

  [[nodiscard]] std::string state_after(Index step) const override {
    // A batch whose first update has failed is drawn again, so that its answers reach the log.
    const bool is_within_batch = step % steps_per_batch() != 0;
    return is_within_batch && round_.key == key_of_round(step + 1) ? round_.to_json() : "";
  }

  [[nodiscard]] std::string take_completions() override { return std::exchange(unlogged_, ""); }

  [[nodiscard]] Step step(Index number, Engine& generator) override {
    const bool has_answers = round_.key == key_of_round(number);
    if (!has_answers) round_ = draw_round(number, generator);
    const double generation_seconds = has_answers ? 0 : round_.answers.seconds;
    return [this, number, generation_seconds, packed = pack(round_.answers)](
               Engine& engine, double learning_rate, Figures& figures) mutable {
      figures = round_.figures;
      figures.emplace_back("generation_s", generation_seconds);
      megatrain::StepResult result = update(engine, packed, learning_rate, figures);
      rewards().set_steps_taken(number);
      return result;
    };
  }

  /// The loss of an evaluation is minus its mean reward, so that lower is better here too.
  Scores evaluate(Engine& engine, const BatchLoop& loop) const override {
    RewardSums sums(rewards().names(), settings_.generations);
    loop.run("evaluating", evaluation_batches(), [&, this](Index index) {
      const ScoredAnswers scored(answer_evaluation_batch(index, engine), prompt_source(), columns_);
      sums.add(scored.answers, scored.rewards);
    });
    const double loss = std::isnan(sums.mean_reward()) ? 0 : 0 - sums.mean_reward();
    return {.loss = loss, .targets = sums.new_tokens(), .others = sums.figures()};
  }

 private:
  [[nodiscard]] RewardFunctions& rewards() const { return *prompt_source().tools->rewards; }

  /// Returns the fields that any record has, apart from the prompt, which the rewards get as `prompts`.
  [[nodiscard]] Words find_columns() const {
    std::set<std::string> names;
    for (const PromptRecord& prompt : prompt_source().prompts.all) {
      const nlohmann::json record = nlohmann::json::parse(prompt.record, nullptr, false);
      if (!record.is_object()) continue;
      for (const auto& field : record.items()) names.insert(field.key());
    }
    names.erase("prompt");
    return {names.begin(), names.end()};
  }

  [[nodiscard]] Index batch_of_step(Index step) const { return (step - 1) / steps_per_batch() + 1; }

  /// With a KL term or a router loss, a completion adds to the loss whatever its advantage is.
  [[nodiscard]] bool needs_all_completions() const {
    return settings_.kl_beta > 0 || prompt_source().tools->model->router_loss() > 0;
  }

  [[nodiscard]] std::string key_of_round(Index step) const {
    return text("batch ", batch_of_step(step), " of ", options().batch_size, " x ", settings_.generations,
                " x ", std::min(options().seq_len, summary().needed_length), " for ", steps_per_batch(),
                " updates at temperature ", exact(prompt_source().sampling.temperature),
                settings_.kl_beta > 0 ? " with a reference" : "", needs_all_completions() ? ", whole" : "",
                ", from ", std::hex, fingerprint());
  }

  /// Generates and scores the answers from which `step` learns.
  GrpoRound draw_round(Index step, Engine& engine) {
    ScoredAnswers scored(answer_batch(batch_of_step(step), engine), prompt_source(), columns_);
    std::vector<double> advantages =
        megatrain::group_advantages(scored.rewards.totals, settings_.generations);
    RewardSums sums(rewards().names(), settings_.generations);
    sums.add(scored.answers, scored.rewards);
    refuse_idle_run(batch_of_step(step), advantages, scored.answers, sums.mean_reward());
    unlogged_ = scored.log_lines(step, prompt_source(), advantages);

    GrpoRound round{.key = key_of_round(step),
                    .answers = std::move(scored.answers),
                    .advantages = std::move(advantages),
                    .targets = sums.new_tokens(),
                    .figures = sums.figures()};
    if (!needs_all_completions()) drop_idle_completions(round);
    return round;
  }

  /// A run that is too short to be stopped gets a warning instead, if none of its batches has taught
  /// anything.
  void refuse_idle_run(Index batch, const std::vector<double>& advantages, const Answers& answers,
                       double mean_reward) {
    const bool is_idle = std::ranges::count(advantages, 0.0) == std::ssize(advantages);
    idle_batches_ = is_idle ? idle_batches_ + 1 : 0;
    idle_groups_ = is_idle ? idle_groups_ + std::ssize(answers.prompts) : 0;
    const auto explanation = [&, this](const char* outcome) {
      return text("in each of the last ", counted(idle_groups_, "group"), ", all answers had equal rewards. ",
                  "GRPO learns only from differences within a group, so the run ", outcome, ". ",
                  advice_on_equal_rewards(answers, mean_reward));
    };
    if (idle_batches_ >= most_idle_batches && idle_groups_ >= most_idle_groups)
      throw RewardFailure(explanation("has stopped"));
    if (batch == last_batch_ && idle_batches_ == batch)
      prompt_source().tools->listener->on_warning(explanation("has learnt nothing"));
  }

  /// Takes one optimizer step on the round's answers.
  megatrain::StepResult update(Engine& engine, PackedSamples& packed, double learning_rate,
                               Figures& figures) {
    megatrain::Batch batch = packed.take_batch(0, packed.rows());

    // 1. The reference scores the answers once for all updates on them. Its weights may take the place of the
    //    trained ones meanwhile, so this belongs to the step: after a failure here, nothing must be saved.
    if (settings_.kl_beta > 0 && round_.reference_log_probabilities.empty())
      round_.reference_log_probabilities = packed.gather(score_with_starting_model(engine, batch));
    const megatrain::Grpo grpo{
        .advantages = advantages_by_sample(round_, packed, batch),
        .old_log_probabilities = spread_over_rows(packed, round_.old_log_probabilities),
        .reference_log_probabilities = spread_over_rows(packed, round_.reference_log_probabilities),
        .clip_low = settings_.clip_ratio,
        .clip_high = settings_.clip_ratio_high.value_or(settings_.clip_ratio),
        .kl_beta = settings_.kl_beta,
        .targets = round_.targets};

    // 2. Take the step.
    const bool has_fixed_slopes = settings_.kl_beta == 0 && steps_per_batch() == 1;
    if (has_fixed_slopes) return step_on_fixed_slopes(engine, std::move(batch), learning_rate, grpo);
    megatrain::StepResult result =
        engine.run(calls::Step{.batch = batch, .learning_rate = learning_rate, .objective = grpo});
    result.targets = grpo.targets;

    // 3. The first update has run on the weights that gave the answers, and with the kernels of training.
    //    So its log-probabilities are the old ones, and the rounding of generation never shows as a ratio.
    if (round_.old_log_probabilities.empty())
      round_.old_log_probabilities = packed.gather(result.token_log_probabilities);
    const megatrain::Grpo::Measures measures = grpo.measure(batch, result.token_log_probabilities);
    if (settings_.kl_beta > 0) figures.emplace_back("kl", measures.kl);
    if (steps_per_batch() > 1) figures.emplace_back("clipped_share", measures.clipped_share);
    return result;
  }

  /// With one update and no KL term, every ratio is 1, and the slopes do not depend on the log-probabilities.
  /// They can then be the batch's weights, which spares the step a pass through the head.
  static megatrain::StepResult step_on_fixed_slopes(Engine& engine, megatrain::Batch batch,
                                                    double learning_rate, const megatrain::Grpo& grpo) {
    const megatrain::ObjectiveValue value = grpo(batch, std::vector<float>(batch.tokens.size()));
    // A step divides its weighted losses by the number of its targets, which this factor undoes.
    const auto targets = static_cast<double>(batch.supervised_tokens());
    for (const double slope : value.slopes) batch.weights.push_back(static_cast<float>(-slope * targets));
    megatrain::StepResult result =
        engine.run(calls::Step{.batch = std::move(batch), .learning_rate = learning_rate});
    result.loss = value.loss;
    result.targets = grpo.targets;
    return result;
  }

  GrpoOptions settings_;
  Words columns_;
  GrpoRound round_;
  std::string unlogged_;    // The lines of the round's completions, until the run takes them.
  Index idle_batches_ = 0;  // So many of the latest batches had no advantage but 0.
  Index idle_groups_ = 0;
  Index last_batch_ = 0;
};

}  // namespace

std::unique_ptr<Data> open_for_grpo(const DataSource& source, const ObjectiveOptions& options) {
  return std::make_unique<GrpoData>(source, options);
}

}  // namespace command
