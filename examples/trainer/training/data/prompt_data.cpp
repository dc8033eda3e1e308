#include "training/data/prompt_data.hpp"

#include <algorithm>
#include <cstddef>
#include <deque>
#include <iterator>
#include <utility>

#include "training/generation/generate.hpp"

namespace command {
namespace {

/// What tells prompts apart: the tokens of each, followed by the digests of its pictures.
struct PromptKeys {
  /// `source` may be null.
  explicit PromptKeys(const PromptSource* source) {
    if (source == nullptr) return;
    for (const PromptRecord& prompt : source->prompts.all) {
      if (prompt.pictures.empty()) {
        all.emplace_back(prompt.tokens);
        continue;
      }
      std::vector<Token>& key = with_pictures.emplace_back(prompt.tokens);
      for (const megatrain::Picture& picture : prompt.pictures)
        key.insert(key.end(),
                   {static_cast<Token>(picture.digest), static_cast<Token>(picture.digest >> 32U)});
      all.emplace_back(key);
    }
  }

  std::deque<std::vector<Token>> with_pictures;
  megatrain::PromptOrder::Prompts all;
};

}  // namespace

Index PromptSource::needed_length(const PromptRecord& prompt) const {
  return std::min<Index>(std::ssize(prompt.tokens) + max_new_tokens,
                         tools->model->shape().longest_sequence()) -
         1;
}

Index Answers::new_tokens() const {
  Index tokens = 0;
  for (const megatrain::Completion& completion : completions) tokens += std::ssize(completion.tokens);
  return tokens;
}

Figures length_figures(const Answers& answers) {
  const auto count = static_cast<double>(answers.completions.size());
  const Index truncated = std::ranges::count(answers.completions, megatrain::FinishReason::length,
                                             &megatrain::Completion::finish_reason);
  return {{"completion_length", static_cast<double>(answers.new_tokens()) / count},
          {"truncated_share", static_cast<double>(truncated) / count}};
}

PromptData::PromptData(const DataSource& source)
    : Data(source),
      source_(source.prompts),
      options_(source.options),
      order_(PromptKeys(source_.get()).all, options_, PromptKeys(source.excluded_prompts.get()).all) {
  for (const Index number : order_.numbers()) {
    const PromptRecord& prompt = megatrain::view_of(source_->prompts.all)[number];
    const Index needed = source_->needed_length(prompt);
    const Index length = length_in_row(prompt);
    if (std::ssize(prompt.tokens) > length) {
      throw UsageError(text(prompt.place, ": the prompt has ", counted(std::ssize(prompt.tokens), "token"),
                            ", so --seq-len ", options_.seq_len,
                            " leaves no room for an answer; leave it out"));
    }
    summary_.tokens += length;
    summary_.images.add(prompt.pictures, std::ssize(prompt.tokens),
                        options_.seq_len);  // An answer may be short.
    summary_.targets += length + 1 - std::ssize(prompt.tokens);
    summary_.needed_length = std::max(summary_.needed_length, needed);
    summary_.cut_targets += needed - length;
    if (length < needed) ++summary_.truncated;
  }
  summary_.rows = std::ssize(order_.numbers());
  summary_.samples = summary_.rows;
  summary_.excluded_samples = order_.excluded();
}

std::vector<std::string> PromptData::describe() const {
  const Index prompt_tokens = summary_.tokens + summary_.rows - summary_.targets;
  std::vector<std::string> lines{
      text(counted(prompt_tokens, "token"), " in ", counted(summary_.rows, "prompt"), "; answers of up to ",
           counted(source_->max_new_tokens, "token"), " at temperature ", source_->sampling.temperature)};
  if (summary_.excluded_samples > 0)
    lines.push_back(counted(summary_.excluded_samples, "prompt") +
                    " taken out, which the held-out data has too");
  return lines;
}

Notes PromptData::notes_on_evaluation() const {
  const megatrain::Sampling& sampling = source_->sampling;
  return {{"answers", text(source_->answers_per_prompt, ' ', options_.seed, ' ', exact(sampling.temperature),
                           ' ', sampling.top_k, ' ', exact(sampling.top_p), ' ', exact(sampling.min_p), ' ',
                           exact(sampling.repetition_penalty))}};
}

std::vector<Token> PromptData::first_tokens() const {
  return megatrain::view_of(source_->prompts.all)[order_.numbers().front()].tokens;
}

/// A row is begun only when no other has room, so each but the last has at least as many samples as the
/// longest would fill it with.
Index PromptData::most_sequences(Index /*steps*/) const {
  const Index samples_in_row = std::max<Index>(options_.seq_len / summary_.needed_length, 1);
  return (most_answers() + samples_in_row - 1) / samples_in_row;
}

megatrain::BatchMakeup PromptData::makeup() const {
  const auto tokens = static_cast<double>(summary_.tokens);
  return {.target_share = static_cast<double>(summary_.targets) / tokens,
          .sample_length = tokens / static_cast<double>(summary_.rows)};
}

std::optional<megatrain::GenerationOptions> PromptData::generation() const {
  const Index longest = std::min(summary_.needed_length, options_.seq_len) + 1;
  const Index prompt_tokens = (summary_.tokens - summary_.targets) / summary_.rows + 1;
  megatrain::GenerationOptions work{.sequences = most_answers(),
                                    .prompt_tokens = prompt_tokens,
                                    .new_tokens = std::min(source_->max_new_tokens, longest - prompt_tokens),
                                    .longest = longest,
                                    .samples_per_prompt = source_->answers_per_prompt,
                                    .rounds_per_step = 1 / static_cast<double>(steps_per_batch())};
  return with_images_of(work, source_->prompts);
}

const PromptRecord& PromptData::prompt_of(const Answers& answers,
                                          const megatrain::Completion& completion) const {
  return megatrain::view_of(source_->prompts.all)[megatrain::view_of(answers.prompts)[completion.prompt]];
}

Answers PromptData::answer_batch(Index number, Engine& engine) const {
  // The first batch is always finished, since a run that has taken no step has nothing to save.
  return answer(order_.of_step(number), order_.of_step(number + 1),
                megatrain::Random(options_.seed).fork("answers").fork(number), 0, engine,
                number > 1 ? stop_ : nullptr);
}

Answers PromptData::answer_evaluation_batch(Index index, Engine& engine) const {
  const Index next = (index + 1) % evaluation_batches();
  return answer(order_.of_evaluation(index), order_.of_evaluation(next),
                megatrain::Random(options_.seed).fork("held-out answers"), index * options_.batch_size,
                engine, stop_);
}

PackedSamples PromptData::pack(const Answers& answers) const {
  megatrain::Pictures pictures;
  for (const megatrain::Completion& completion : answers.completions)
    std::ranges::copy(prompt_of(answers, completion).pictures, std::back_inserter(pictures));
  std::vector<megatrain::Image> images = image_loader().load(pictures);
  auto next_image = images.begin();

  std::vector<TokenSample> samples;
  for (const megatrain::Completion& completion : answers.completions) {
    const PromptRecord& prompt = prompt_of(answers, completion);
    TokenSample& sample = samples.emplace_back();
    sample.inputs = prompt.tokens;
    sample.inputs.insert(sample.inputs.end(), completion.tokens.begin(), completion.tokens.end() - 1);
    sample.targets.assign(prompt.tokens.size() - 1, megatrain::no_target);
    sample.targets.insert(sample.targets.end(), completion.tokens.begin(), completion.tokens.end());
    sample.images = megatrain::images_of(prompt.pictures);
    for (megatrain::Image& image : sample.images) image = std::move(*next_image++);
  }
  return {std::move(samples), options_.seq_len};
}

/// The records' other columns decide the rewards, and the stop tokens decide the answers, so both count too.
std::uint64_t PromptData::whole_fingerprint() const {
  megatrain::Random hash(order_.fingerprint());
  for (const Index number : order_.numbers())
    hash = hash.fork(megatrain::view_of(source_->prompts.all)[number].record);
  for (const Token token : source_->sampling.stop_tokens) hash = hash.fork(token);
  return hash.bits(0);
}

/// The prompts' noise is keyed by their places in the batch, counted from `first_key`. `stop` may be null.
/// `next_numbers` are the prompts of the batch that comes next, whose pictures are decoded meanwhile.
Answers PromptData::answer(std::vector<Index> numbers, const std::vector<Index>& next_numbers,
                           megatrain::Random noise, Index first_key, Engine& engine,
                           const StopRequest* stop) const {
  // This batch's pictures are announced too, so that their pixels stay until the answers have been packed.
  megatrain::Pictures announced;
  for (const std::vector<Index>& batch : {numbers, next_numbers}) {
    for (const Index number : batch)
      std::ranges::copy(megatrain::view_of(source_->prompts.all)[number].pictures,
                        std::back_inserter(announced));
  }
  image_loader().load({}, announced);

  calls::Generate call{.sampling = source_->sampling};
  call.sampling.seed = noise.bits(0);
  for (const Index number : numbers) {
    const PromptRecord& prompt = megatrain::view_of(source_->prompts.all)[number];
    call.prompts.push_back({.tokens = prompt.tokens,
                            .max_new_tokens = length_in_row(prompt) + 1 - std::ssize(prompt.tokens),
                            .samples = source_->answers_per_prompt,
                            .number = first_key + std::ssize(call.prompts),
                            .images = image_loader().load(prompt.pictures)});
  }
  const StopRequest never;
  Generated generated =
      run_generation(engine, std::move(call), *source_->tools->listener, stop != nullptr ? *stop : never);
  if (!generated.is_whole()) throw WorkAbandoned();
  return {.prompts = std::move(numbers),
          .completions = std::move(generated.completions),
          .seconds = generated.seconds};
}

Index PromptData::length_in_row(const PromptRecord& prompt) const {
  return std::min(source_->needed_length(prompt), options_.seq_len);
}

Index PromptData::most_answers() const { return options_.batch_size * source_->answers_per_prompt; }

}  // namespace command
