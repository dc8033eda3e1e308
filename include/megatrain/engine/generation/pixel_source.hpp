// Gets the pixels of the prompts that are about to be prefilled. They are held only as long as their pass is.
#pragma once

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "megatrain/engine/generation/prompt_checks.hpp"
#include "megatrain/engine/generation/scheduled_pass.hpp"

namespace megatrain::detail {

/// Takes the pixels from a prompt that has them all, and otherwise from `GenerationCallbacks::fetch_pixels`.
/// All ranks make the same calls, and all throw if one does.
class PixelSource {
 public:
  /// The prompts must have passed `check_prompt_images`. All arguments must outlive it, and `ranks` is null
  /// for a rank that is alone. It throws InvalidArgument if some pixels are nowhere to be had.
  PixelSource(const std::vector<Prompt>& prompts, const GenerationCallbacks& callbacks, Ranks* ranks)
      : prompts_(&prompts), callbacks_(&callbacks), ranks_(ranks) {
    const auto lacking = std::ranges::find_if(prompts, lacks_pixels);
    if (lacking == prompts.end()) return;
    on_first_rank([&] {
      require(static_cast<bool>(callbacks.fetch_pixels), "an image of prompt ", lacking - prompts.begin(),
              " has no pixels; give it some, or set GenerationCallbacks::fetch_pixels");
    });
  }

  /// `passes` has one for each rank. Each prefill of this rank's own gets its `Prefill::images`.
  void fill(std::vector<ScheduledPass>& passes) const {
    for (Index rank = 0; rank < count(passes); ++rank) {
      const bool is_own = ranks_ == nullptr || rank == ranks_->rank();
      for (PrefillRow& row : view_of(passes)[rank].rows) {
        for (Prefill& prefill : row.prefills) fill(prefill, is_own);
      }
    }
  }

 private:
  static bool lacks_pixels(const Prompt& prompt) {
    return std::ranges::any_of(prompt.images, [](const Image& image) { return image.pixels.empty(); });
  }

  void on_first_rank(const std::function<void()>& work) const {
    if (ranks_ == nullptr) return work();
    ranks_->together([&, this] {
      if (ranks_->rank() == 0) work();
    });
  }

  void fill(Prefill& prefill, bool is_own) const {
    const Prompt& prompt = view_of(*prompts_)[prefill.prompt];
    if (!lacks_pixels(prompt)) {
      if (is_own) prefill.images = prompt.images;
      return;
    }
    std::vector<Image> images = prompt.images;
    on_first_rank([&, this] { fetch(prefill.prompt, images); });
    if (ranks_ != nullptr) broadcast_pixels(images);
    if (is_own) prefill.images = std::move(images);
  }

  void fetch(Index place, std::vector<Image>& images) const {
    callbacks_->fetch_pixels(place, images);
    const auto is_same = [](const Image& a, const Image& b) {
      return a.height == b.height && a.width == b.width && a.first_token == b.first_token;
    };
    require(std::ranges::equal(images, view_of(*prompts_)[place].images, is_same),
            "fetch_pixels has changed the number, the sizes or the places of the images of prompt ", place);
    for (Index number = 0; number < count(images); ++number)
      check_pixels(view_of(images)[number], name_of_image(number, place));
  }

  /// A message to just the rank that needs them could mix with those that a stream's gathers are sending.
  void broadcast_pixels(std::vector<Image>& images) const {
    for (Image& image : images) {
      if (ranks_->rank() > 0) image.pixels.clear();
      image.pixels = std::move(ranks_->exchange(image.pixels).front());
    }
  }

  const std::vector<Prompt>* prompts_;
  const GenerationCallbacks* callbacks_;
  Ranks* ranks_;
};

}  // namespace megatrain::detail
