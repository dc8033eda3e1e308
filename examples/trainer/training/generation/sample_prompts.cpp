#include "training/generation/sample_prompts.hpp"

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "training/generation/completion_line.hpp"

namespace command {
namespace {

/// A run that is to show its progress should not spend much of its time on that.
constexpr Index usual_tokens_of_sample = 256;

/// Returns the options on chats and images alone. The others say how the files of --data are laid out.
PreparationOptions chat_options_of(const PreparationOptions& all) {
  return {.chat_template = all.chat_template,
          .as_chat = all.as_chat,
          .template_date = all.template_date,
          .template_kwargs = all.template_kwargs,
          .real_markers = all.real_markers,
          .max_pixels = all.max_pixels};
}

}  // namespace

SamplePrompts::SamplePrompts(const Options& options, const SamplingOptions& sampling,
                             std::shared_ptr<const ModelSource> model, Listener& listener)
    : model_(std::move(model)),
      listener_(&listener),
      tokenizer_(*model_, chat_options_of(options.data.preparation), listener),
      settings_(answer_settings(sampling, 1, *model_, listener)) {
  Words reserved = completion_fields();
  reserved.emplace_back("step");
  prompts_ = tokenizer_.read({options.data.sample_prompts}, reserved);
  require_room(prompts_, *model_);
  if (!model_->chat().templates.empty()) tokenizer_.warn_of_skipped_template(prompts_);  // The run has chats.

  if (!sampling.max_new_tokens)
    settings_.max_new_tokens = std::min(settings_.max_new_tokens, usual_tokens_of_sample);
  settings_.sampling.seed = static_cast<std::uint64_t>(options.seed);
  settings_.sampling.stop_tokens = stop_tokens(*model_, prompts_.chat);
}

megatrain::GenerationOptions SamplePrompts::work_with(
    const std::optional<megatrain::GenerationOptions>& other) const {
  const megatrain::GenerationOptions own = generation_options(prompts_, 1, settings_.max_new_tokens, *model_);
  if (!other) return own;
  megatrain::GenerationOptions both = *other;
  both.longest = std::max({own.longest, other->longest, other->prompt_tokens + other->new_tokens});
  return with_images_of(both, prompts_);
}

std::optional<StepSamples> SamplePrompts::answer(Engine& engine, Index step, const StopRequest& stop) {
  calls::Generate call{.sampling = settings_.sampling, .callbacks = {.fetch_pixels = pixels_of(prompts_)}};
  for (const PromptRecord& prompt : prompts_.all)
    call.prompts.push_back(
        request_for(prompt, std::ssize(call.prompts), 1, settings_.max_new_tokens, *model_));
  const Generated generated = run_generation(engine, std::move(call), *listener_, stop);
  if (!generated.is_whole()) return std::nullopt;

  std::vector<TokensToDecode> tokens;
  for (std::size_t i = 0; i < prompts_.all.size(); ++i)
    tokens.push_back(text_tokens_of(prompts_.all[i], generated.completions[i]));
  const std::vector<std::string> texts = tokenizer_.decode(tokens);

  StepSamples samples{.first_text = texts.front()};
  for (std::size_t i = 0; i < texts.size(); ++i) {
    const std::string line = completion_line(prompts_.all[i], generated.completions[i], texts[i]);
    samples.lines += text(R"({"step": )", step, ", ", line.substr(1));
  }
  return samples;
}

}  // namespace command
