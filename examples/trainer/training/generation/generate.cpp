#include "training/generation/generate.hpp"

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <memory>
#include <numeric>
#include <span>
#include <utility>

#include "training/support/stopwatch.hpp"
#include "training/tokens/image_loader.hpp"

namespace command {
namespace {

/// Returns the pictures of the first few of the prompts at these `places`.
megatrain::Pictures pictures_ahead(const Prompts& prompts, std::span<const Index> places) {
  constexpr std::size_t most_prompts = 64;
  constexpr Index most_bytes = 256 * megatrain::MiB;
  megatrain::Pictures pictures;
  Index bytes = 0;
  for (const Index place : places.first(std::min(places.size(), most_prompts))) {
    const megatrain::Pictures& own = megatrain::view_of(prompts.all)[place].pictures;
    std::ranges::copy(own, std::back_inserter(pictures));
    for (const megatrain::Image& image : megatrain::images_of(own))
      bytes += image.height * image.width * megatrain::Image::colours;
    if (bytes >= most_bytes) break;
  }
  return pictures;
}

}  // namespace

megatrain::GenerationOptions generation_options(const Prompts& prompts, Index samples, Index max_new_tokens,
                                                const ModelSource& model) {
  const Index count = std::max<Index>(std::ssize(prompts.all), 1);
  Index tokens = 0;
  for (const PromptRecord& prompt : prompts.all) tokens += std::ssize(prompt.tokens);
  const Index mean_length = std::max<Index>((tokens + count - 1) / count, 1);
  const Index longest = std::min(prompts.longest() + max_new_tokens, model.shape().longest_sequence());
  const megatrain::GenerationOptions work{
      .sequences = count * samples,
      .prompt_tokens = mean_length,
      .new_tokens = std::min(max_new_tokens, std::max<Index>(longest - mean_length, 1)),
      .longest = longest,
      .samples_per_prompt = samples};
  return with_images_of(work, prompts);
}

megatrain::GenerationOptions with_images_of(megatrain::GenerationOptions work, const Prompts& prompts) {
  const megatrain::ImageSummary images = prompts.images();
  if (images.pictures == 0) return work;
  if (!work.images) work.image_tokens = std::min(images.tokens / std::ssize(prompts.all), work.prompt_tokens);
  const megatrain::ImageLimits before = work.images.value_or(images.limits);
  work.images = {
      .tokens_per_sequence = std::max(before.tokens_per_sequence, images.limits.tokens_per_sequence),
      .tokens_per_image = std::max(before.tokens_per_image, images.limits.tokens_per_image)};
  return work;
}

megatrain::Prompt request_for(const PromptRecord& prompt, Index number, Index samples, Index max_new_tokens,
                              const ModelSource& model) {
  const Index room = model.shape().longest_sequence() - std::ssize(prompt.tokens);
  return {.tokens = prompt.tokens,
          .max_new_tokens = std::min(max_new_tokens, room),
          .samples = samples,
          .number = number,
          .images = megatrain::images_of(prompt.pictures)};
}

std::function<void(Index, std::vector<megatrain::Image>&)> pixels_of(const Prompts& prompts,
                                                                     std::vector<Index> places) {
  if (prompts.image_processor.empty()) return {};
  if (places.empty()) {
    places.resize(prompts.all.size());
    std::iota(places.begin(), places.end(), Index{0});
  }
  return
      [&prompts, order = std::move(places), loader = std::make_shared<ImageLoader>(prompts.image_processor)](
          Index number, std::vector<megatrain::Image>& images) {
        const auto from_here = std::span(order).subspan(static_cast<std::size_t>(number));
        images = loader->load(megatrain::view_of(prompts.all)[from_here.front()].pictures,
                              pictures_ahead(prompts, from_here.subspan(1)));
      };
}

bool Generated::is_whole() const {
  return std::ranges::none_of(completions, [](const megatrain::Completion& completion) {
    return completion.finish_reason == megatrain::FinishReason::unfinished;
  });
}

Generated run_generation(Engine& engine, calls::Generate call, Listener& listener, const StopRequest& stop) {
  const ScopedTask reports_end(listener, "");
  const Stopwatch clock;
  Generated generated;
  call.callbacks.on_progress = [&](const megatrain::GenerationProgress& progress) {
    generated.progress = progress;
    listener.on_generation_progress(progress, clock.seconds());
    return !stop.is_requested();
  };
  generated.completions = engine.run(std::move(call));
  generated.seconds = clock.seconds();
  return generated;
}

}  // namespace command
