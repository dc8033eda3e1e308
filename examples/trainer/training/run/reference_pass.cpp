#include "training/run/reference_pass.hpp"

#include <exception>

#include "training/events/batch_loop.hpp"
#include "training/run/reference_file.hpp"
#include "training/saving/save_clock.hpp"

namespace command {
namespace {

/// This is thrown through the objective's loop over its batches, to end it.
struct ReferencePassStopped : std::exception {};

}  // namespace

bool run_reference_pass(const ReferencePass& pass, const RunSpec& spec, Datasets& data, RunListener& listener,
                        StopRequest& stop) {
  if (spec.resume.is_asked) read_reference(pass.locate_file(), spec, data, listener);
  const auto save_scores = [&] { write_reference(pass.locate_file(), spec.identity, data, listener); };
  const Stopwatch whole_pass;
  SaveClock clock(spec.checkpoints.minutes, 0);
  bool has_begun = false;

  // The data calls this before each batch that it has to score. Under most objectives, it never does.
  const auto before_batch = [&]() -> Engine& {
    Engine& engine = pass.starting_model();
    if (!has_begun) {
      has_begun = true;
      stop.expect_unsaved_work();
      listener.on_reference_begun();
    }
    if (stop.is_requested()) throw ReferencePassStopped();
    if (clock.is_due()) {
      const Stopwatch saving;
      save_scores();
      clock.note_save(saving.seconds());
    }
    return engine;
  };

  const BatchLoop loop(listener, stop);
  try {
    if (spec.steps > 0) data.training->complete_reference(spec.steps, before_batch, loop);
    if (data.held_out) data.held_out->complete_reference(0, before_batch, loop);
    if (stop.is_requested()) throw ReferencePassStopped();
  } catch (const ReferencePassStopped&) {
    save_scores();
    return false;
  }
  if (has_begun) {
    save_scores();
    listener.on_reference_complete(whole_pass.seconds());
  }
  return true;
}

}  // namespace command
