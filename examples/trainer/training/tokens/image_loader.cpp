#include "training/tokens/image_loader.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

namespace command {

std::vector<megatrain::Image> ImageLoader::load(const megatrain::Pictures& pictures,
                                                const megatrain::Pictures& upcoming) {
  if (is_behind(pictures)) workers_->add_workers();
  upcoming_.clear();
  for (const megatrain::Picture& picture : upcoming) upcoming_.insert(picture.key());
  submit(pictures);
  submit(upcoming);
  return collect(pictures);
}

std::vector<megatrain::Image> ImageLoader::load(const megatrain::Pictures& pictures) {
  submit(pictures);
  return collect(pictures);
}

/// Whether one of the pictures was announced, and is still not ready.
bool ImageLoader::is_behind(const megatrain::Pictures& pictures) const {
  return std::ranges::any_of(pictures, [this](const megatrain::Picture& picture) {
    const auto found = entries_.find(picture.key());
    if (found == entries_.end() || !found->second.awaited.valid()) return false;
    return found->second.awaited.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  });
}

void ImageLoader::submit(const megatrain::Pictures& pictures) {
  for (const megatrain::Picture& picture : pictures) {
    if (entries_.contains(picture.key())) continue;
    auto job = std::make_shared<PictureJob>(PictureJob{.picture = picture, .processor = processor_});
    std::future<PicturePixels> awaited = job->pixels.get_future();
    workers_->submit(job);
    entries_.emplace(picture.key(), Entry{.job = std::move(job), .awaited = std::move(awaited)});
  }
}

std::vector<megatrain::Image> ImageLoader::collect(const megatrain::Pictures& pictures) {
  std::map<std::uint64_t, Index> uses_left;
  for (const megatrain::Picture& picture : pictures) ++uses_left[picture.key()];

  std::vector<megatrain::Image> images = megatrain::images_of(pictures);
  auto image = images.begin();
  for (const megatrain::Picture& picture : pictures) {
    const std::uint64_t key = picture.key();
    Entry& entry = entries_.at(key);
    try {
      if (entry.awaited.valid()) entry.pixels = entry.awaited.get();
    } catch (const ImageFailure&) {
      entries_.clear();  // A caller that tries again starts afresh.
      throw;
    }
    // The last use takes the bytes, and only the others copy them.
    const bool is_last_use = --uses_left[key] == 0 && !upcoming_.contains(key);
    PicturePixels pixels = is_last_use ? std::exchange(entry.pixels, {}) : entry.pixels;
    for (auto& of_view : pixels) (image++)->pixels = std::move(of_view);
  }
  std::erase_if(entries_, [this](const auto& entry) { return !upcoming_.contains(entry.first); });
  return images;
}

}  // namespace command
