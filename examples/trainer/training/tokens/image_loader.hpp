// Gives the images of a batch their pixels, which are decoded while the batch before it is computed.
#pragma once

#include <cstdint>
#include <future>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "training/tokens/image_workers.hpp"

namespace command {

/// Holds the pixels of the pictures that were last announced as upcoming, and of no others. A picture that is
/// used several times meanwhile, as by both sides of a pair, is decoded once.
///
///     ImageLoader loader(notes.image_processor);
///     batch.images = loader.load(dataset.pictures(step), dataset.pictures(step + 1));
class ImageLoader {
 public:
  /// `processor` is the JSON that megatrain-prepare has noted with the pictures. No process starts yet.
  explicit ImageLoader(std::string processor) : processor_(std::move(processor)) {}

  [[nodiscard]] const std::string& processor() const { return processor_; }

  /// Returns the views of `pictures` with their pixels, for which it waits if they are not ready. The workers
  /// then go on with `upcoming`. Throws `ImageFailure`, but not yet for an upcoming picture.
  std::vector<megatrain::Image> load(const megatrain::Pictures& pictures,
                                     const megatrain::Pictures& upcoming);
  /// Does the same, and leaves the upcoming pictures as they are.
  std::vector<megatrain::Image> load(const megatrain::Pictures& pictures);

 private:
  struct Entry {
    std::shared_ptr<PictureJob> job{};
    std::future<PicturePixels> awaited{};  ///< It is no longer valid once `pixels` are set.
    PicturePixels pixels{};
  };

  [[nodiscard]] bool is_behind(const megatrain::Pictures& pictures) const;
  void submit(const megatrain::Pictures& pictures);
  std::vector<megatrain::Image> collect(const megatrain::Pictures& pictures);

  std::string processor_;
  std::shared_ptr<ImageWorkers> workers_ = ImageWorkers::shared();
  std::map<std::uint64_t, Entry> entries_;  // They go by `Picture::key`, as the next member does.
  std::set<std::uint64_t> upcoming_;
};

}  // namespace command
