// Generates text with a trainer's model. This file is the public face. In this folder:
//
//   prompts.hpp            what goes in and what comes out
//   generation_loop.hpp    the host's loop
//   scheduler.hpp          which sequences take part in each pass
//   cache_book.hpp         their places in the cache
//   pixel_source.hpp       where the pixels of their images come from
//   pass_inputs.hpp        the lists that a pass uploads
//   decoder_pass.hpp       one pass through the model, which ends in the sampling of ops/sampling.hpp
//   backend_decoder.hpp    the passes on a backend
//   generation_passes.hpp  how the weights reach them
//   decoder_profiler.hpp   the dry run from which the plan for generating is made
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "megatrain/engine/generation/generation_loop.hpp"
#include "megatrain/engine/generation/prompt_checks.hpp"

namespace megatrain {

/// Generates text with a trainer's model, as its weights are now. `Trainer::decoder` makes one.
///
///   Decoder decoder = trainer.decoder({.sequences = 64, .prompt_tokens = 200, .new_tokens = 300});
///   for (const Completion& completion : decoder.generate(prompts, {.temperature = 0.7, .top_p = 0.9}))
///     print(completion.tokens);
///
/// A decoder borrows the device memory that its trainer leaves idle between steps. It puts its cache there,
/// and as many weights as fit; the others stream from where the trainer has them. Opening it costs the upload
/// of the weights that stay, so keep it open over the turns of a chat.
///
/// While a decoder lives, its trainer refuses all other calls, so the weights cannot go stale. The trainer
/// must outlive it. With several ranks, all make the same calls, each with all prompts. They share out the
/// work, and all get all results.
class Decoder {
 public:
  /// Made by `Trainer::decoder`. `ranks` is null for a rank that is alone.
  Decoder(std::unique_ptr<detail::DecoderDevice> device, Ranks* ranks, GenerationForecast forecast,
          Index vocabulary, const detail::TowerTiles& tower)
      : device_(std::move(device)),
        ranks_(ranks),
        forecast_(std::move(forecast)),
        vocabulary_(vocabulary),
        tower_(tower) {}

  /// Returns a completion for each sample of each prompt, in that order. There may be any number of prompts:
  /// those that find no room in the cache wait, and take the places of those that end.
  ///
  /// A prompt must be shorter than `longest()`. If one is not, or any other argument is wrong, this throws
  /// InvalidArgument before it generates anything. Logits that are not finite throw NumericError.
  std::vector<Completion> generate(const std::vector<Prompt>& prompts, const Sampling& sampling = {},
                                   const GenerationCallbacks& callbacks = {}) {
    detail::require(device_ != nullptr, "this decoder has been moved from");
    detail::require(!busy_, "a decoder cannot generate from one of its own callbacks");
    if (ranks_ != nullptr) detail::require_same_prompts(*ranks_, prompts, sampling);
    detail::check_sampling(sampling, vocabulary_);
    detail::check_prompts(prompts, vocabulary_, longest());
    detail::check_prompt_images(prompts, tower_, forecast_.plan.shape.images);

    detail::GenerationLoop loop(*device_, ranks_, forecast_, vocabulary_, tower_.shape.grid, prompts,
                                sampling, callbacks);
    busy_ = true;
    try {
      std::vector<Completion> completions = loop.run();
      busy_ = false;
      return completions;
    } catch (...) {
      busy_ = false;
      device_->abandon();
      throw;
    }
  }

  /// The most tokens of a prompt and its completion together.
  [[nodiscard]] Index longest() const { return forecast_.plan.shape.longest; }

  /// The plan in use, and its cost.
  [[nodiscard]] const GenerationForecast& forecast() const { return forecast_; }

 private:
  std::unique_ptr<detail::DecoderDevice> device_;
  Ranks* ranks_;
  GenerationForecast forecast_;
  Index vocabulary_;
  detail::TowerTiles tower_;
  bool busy_ = false;
};

}  // namespace megatrain
