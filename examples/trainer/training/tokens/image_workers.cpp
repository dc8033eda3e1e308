#include "training/tokens/image_workers.hpp"

#include <algorithm>
#include <cstddef>
#include <exception>
#include <iomanip>
#include <nlohmann/json.hpp>

#include "megatrain/core/system.hpp"
#include "training/support/python_programs.hpp"

namespace command {
namespace {

constexpr Index most_image_workers = 8;
constexpr const char* image_worker_program = "megatrain-prepare";

/// The worker answers this with a line of JSON, behind which come the bytes of all views.
nlohmann::json request_for_pixels(const PictureJob& job) {
  nlohmann::json request = source_of_picture(job.picture);
  for (const megatrain::Picture::View& view : job.picture.views)
    request["views"].push_back(nlohmann::json::array({view.height, view.width}));
  request["processor"] = nlohmann::json::parse(job.processor);
  return request;
}

}  // namespace

nlohmann::json source_of_picture(const megatrain::Picture& picture) {
  const std::string& path = picture.file.native();  // It need not be the UTF-8 that JSON demands.
  return {{"path", std::vector<unsigned char>(path.begin(), path.end())},
          {"reference", picture.reference},
          {"digest", text(std::hex, std::setfill('0'), std::setw(16), picture.digest)}};
}

std::shared_ptr<ImageWorkers> ImageWorkers::shared() {
  thread_local std::weak_ptr<ImageWorkers> in_use;
  std::shared_ptr<ImageWorkers> workers = in_use.lock();
  if (!workers) workers = std::make_shared<ImageWorkers>();
  in_use = workers;
  return workers;
}

ImageWorkers::~ImageWorkers() {
  {
    const std::scoped_lock lock(mutex_);
    is_ending_ = true;
    for (const Worker& worker : workers_) {
      if (worker.process) worker.process->kill();
    }
  }
  has_changed_.notify_all();
  for (Worker& worker : workers_) {
    if (worker.thread.joinable()) worker.thread.join();
  }
}

void ImageWorkers::submit(const std::shared_ptr<PictureJob>& job) {
  const std::scoped_lock lock(mutex_);
  if (workers_.empty()) start_worker();
  queue_.push_back(job);
  has_changed_.notify_one();
}

void ImageWorkers::add_workers() {
  const std::scoped_lock lock(mutex_);
  const Index wanted =
      std::min<Index>({2 * std::ssize(workers_), megatrain::available_threads() / 2, most_image_workers});
  while (std::ssize(workers_) < wanted) start_worker();
}

void ImageWorkers::start_worker() {
  Worker& worker = workers_.emplace_back();
  worker.thread = std::thread([this, &worker] { work(worker); });
}

void ImageWorkers::work(Worker& worker) {
  while (const std::shared_ptr<PictureJob> job = await_job()) {
    try {
      job->pixels.set_value(decode(worker, *job));
    } catch (const std::exception& error) {
      job->pixels.set_exception(std::make_exception_ptr(ImageFailure(printable(error.what()))));
      // The process may have died. A caller that goes on after the failure gets a new one.
      const std::scoped_lock lock(mutex_);
      worker.process.reset();
    }
  }
}

/// Returns null if the workers are to end.
std::shared_ptr<PictureJob> ImageWorkers::await_job() {
  std::unique_lock lock(mutex_);
  for (;;) {
    has_changed_.wait(lock, [this] { return is_ending_ || !queue_.empty(); });
    if (is_ending_) return nullptr;
    std::shared_ptr<PictureJob> job = queue_.front().lock();
    queue_.pop_front();
    if (job) return job;
  }
}

PicturePixels ImageWorkers::decode(Worker& worker, const PictureJob& job) {
  if (!worker.process) {
    Words words = python_program(image_worker_program, "decodes the images");
    words.emplace_back("--serve-images");
    const std::scoped_lock lock(mutex_);
    if (is_ending_) return {};  // Nothing would kill a process that started now.
    worker.process.emplace(image_worker_program, words);
  }

  const std::string task = "load an image of " + job.picture.file.string();
  worker.process->ask(request_for_pixels(job), task);
  PicturePixels pixels;
  for (const megatrain::Picture::View& view : job.picture.views) {
    pixels.emplace_back(static_cast<std::size_t>(view.height * view.width * megatrain::Image::colours));
    worker.process->receive_bytes(pixels.back(), task);
  }
  return pixels;
}

}  // namespace command
