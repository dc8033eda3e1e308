#include "training/saving/checkpoint_store.hpp"

#include <cstddef>
#include <limits>
#include <utility>
#include <vector>

#include "megatrain/io/checkpoints/checkpoint_folder.hpp"
#include "training/support/files.hpp"
#include "training/support/stopwatch.hpp"

namespace command {
namespace {

constexpr const char* timed_note = "remembered as saved by the clock";

}  // namespace

CheckpointStore::CheckpointStore(std::function<std::filesystem::path()> locate, const CheckpointSpec& spec,
                                 int threads)
    : locate_(std::move(locate)), spec_(&spec), threads_(threads) {}

void CheckpointStore::use_newest(const std::function<void(const megatrain::Checkpoint&)>& use) {
  folder().use_newest(use);
}

CheckpointSaved CheckpointStore::save(Engine& engine, Index step, Notes notes,
                                      std::map<std::string, std::string> files, SaveCause cause) {
  const Stopwatch clock;
  if (cause == SaveCause::clock) notes[timed_note] = "yes";
  files.insert(spec_->files.begin(), spec_->files.end());
  const megatrain::RunState state{.step = step, .notes = std::move(notes), .files = std::move(files)};
  std::set<Index>& timed = timed_steps();
  std::filesystem::path saved;
  engine.run(calls::ReadParameters{
      [&](const megatrain::ParameterStore& store) { saved = folder().save(store, state); }});

  if (cause == SaveCause::clock) {
    timed.insert(step);
  } else {
    timed.erase(step);
  }
  remove_timed(step);
  remove_beyond_keep();
  return {.folder = saved, .bytes = bytes_in(saved), .seconds = clock.seconds()};
}

void CheckpointStore::remove_timed(std::optional<Index> spared_step) {
  const std::set<Index> steps = timed_steps();
  for (const Index step : steps) {
    if (step == spared_step) continue;
    folder().remove(step);
    timed_steps().erase(step);
  }
}

void CheckpointStore::clear() {
  folder().clear(spec_->files);
  timed_steps_.emplace();
}

Index CheckpointStore::count() { return std::ssize(folder().steps()); }

megatrain::CheckpointFolder& CheckpointStore::folder() {
  const std::filesystem::path now = locate_();
  if (now != path_) {
    // The library's folder is told to keep all. This class removes them, since not all count towards --keep.
    const megatrain::CheckpointOptions options{.keep = std::numeric_limits<Index>::max(),
                                               .threads = threads_};
    folder_ = std::make_shared<megatrain::CheckpointFolder>(now, options);
    path_ = now;
  }
  return *folder_;
}

/// Returns the steps of the checkpoints that the clock saved.
std::set<Index>& CheckpointStore::timed_steps() {
  if (timed_steps_) return *timed_steps_;
  std::set<Index> timed;
  for (const std::filesystem::path& path : folder().newest_first()) {
    try {
      const megatrain::Checkpoint checkpoint(path);
      if (checkpoint.state().notes.contains(timed_note)) timed.insert(checkpoint.state().step);
    } catch (const megatrain::Error&) {
      continue;  // A checkpoint that cannot be read counts as a requested one, since those stay longer.
    }
  }
  return timed_steps_.emplace(std::move(timed));
}

void CheckpointStore::remove_beyond_keep() {
  std::vector<Index> steps = folder().steps();
  // The clock never costs the user a checkpoint of --save-every. It does supersede those of earlier stops.
  if (spec_->every > 0) std::erase_if(steps, [&](Index step) { return timed_steps().contains(step); });
  const Index surplus = std::ssize(steps) - spec_->keep;
  for (Index i = 0; i < surplus; ++i) folder().remove(steps[static_cast<std::size_t>(i)]);
}

}  // namespace command
