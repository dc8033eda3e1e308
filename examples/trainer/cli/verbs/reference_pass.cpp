#include "cli/verbs/reference_pass.hpp"

#include <exception>
#include <utility>

#include "cli/folder/save_clock.hpp"
#include "cli/process/signals.hpp"
#include "training/run/reference_file.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

/// Thrown through the loop that scores the pairs.
struct Stopped : std::exception {};

}  // namespace

bool complete_reference(CheckedRun& run, std::unique_ptr<Engine>& engine) {
  Lessons& lessons = run.lessons;
  if (run.job.options.resume) read_reference(run.folder.reference(), run.job, run.identity, lessons);
  const Stopwatch watch;
  SaveClock clock(run.job.options.save_minutes, 0);
  bool computed = false;
  // It is called before each batch that has to be scored.
  const auto starting_model = [&]() -> Engine& {
    run.job.model.require_starting_weights();
    if (!engine) engine = run.job.start();
    if (!std::exchange(computed, true)) {
      defer_signals();
      print(field("reference", "the starting model scores the pairs"));
    }
    if (stop_signal() != 0) throw Stopped{};
    if (clock.is_due()) {
      const Stopwatch saving;
      write_reference(run.folder.reference(), run.identity, lessons);
      clock.note_save(saving.seconds());
    }
    return *engine;
  };
  try {
    if (run.steps > 0) lessons.data->complete_reference(run.steps, starting_model);
    if (lessons.held_out) lessons.held_out->complete_reference(0, starting_model);
    if (stop_signal() != 0) throw Stopped{};
  } catch (const Stopped&) {
    write_reference(run.folder.reference(), run.identity, lessons);
    return false;
  }
  if (!computed) return true;
  write_reference(run.folder.reference(), run.identity, lessons);
  print(field("", "it has scored them in " + duration(watch.seconds())));
  return true;
}

}  // namespace command
