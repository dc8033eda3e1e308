// The processes that decode and resize pictures.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <future>
#include <list>
#include <memory>
#include <mutex>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "megatrain/io/data/picture.hpp"
#include "training/support/image_failure.hpp"
#include "training/support/json_process.hpp"

namespace command {

/// The bytes of each view of one picture.
using PicturePixels = std::vector<std::vector<std::uint8_t>>;

/// Returns the JSON by which a Python program finds a picture, and checks that it is still the same.
nlohmann::json source_of_picture(const megatrain::Picture& picture);

struct PictureJob {
  megatrain::Picture picture{};
  std::string processor{};               ///< The settings of the image processor, as JSON.
  std::promise<PicturePixels> pixels{};  ///< It gets an `ImageFailure` if there are none.
};

/// A queue of jobs, and the workers that take them in order. A worker is a process of `megatrain-prepare
/// --serve-images`, with a thread here that receives its bytes. Each process costs memory, so the first
/// starts only with the first job, and more only if `add_workers` asks for them.
class ImageWorkers {
 public:
  /// Returns the calling thread's workers. They end when nothing refers to them any more.
  static std::shared_ptr<ImageWorkers> shared();

  ImageWorkers() = default;
  ImageWorkers(const ImageWorkers&) = delete;
  ImageWorkers& operator=(const ImageWorkers&) = delete;
  ~ImageWorkers();

  /// Returns at once. A job is left out if its owner destroys it before its turn.
  void submit(const std::shared_ptr<PictureJob>& job);
  /// Doubles the number of workers, up to one for two cores.
  void add_workers();

 private:
  struct Worker {
    std::optional<JsonProcess> process{};  ///< Only its own thread makes or destroys it, under `mutex_`.
    std::thread thread{};
  };

  void start_worker();
  void work(Worker& worker);
  std::shared_ptr<PictureJob> await_job();
  PicturePixels decode(Worker& worker, const PictureJob& job);

  std::mutex mutex_;
  std::condition_variable has_changed_;
  std::deque<std::weak_ptr<PictureJob>> queue_;
  std::list<Worker> workers_;
  bool is_ending_ = false;
};

}  // namespace command
