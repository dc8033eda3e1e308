// The values of options that depend on the model or on the length of the run.
#pragma once

#include "megatrain/optim/schedule.hpp"
#include "training/model/model_source.hpp"
#include "training/options/options.hpp"

namespace command {

struct BatchShape {
  Index seq_len = 0;
  Index batch_size = 0;
};

/// Whether the model is one of the presets for trying things out, which take a fixed number of steps.
bool is_tiny(const Options& options);

/// The batch for plenty of data whose samples are short.
BatchShape usual_batch(const Options& options, const Shape& shape);

/// The ranks that share each batch, or that `plan` is to assume.
Index count_ranks(const Options& options);

/// The batch size at which a step has about the tokens of `usual` although its sequences have `seq_len`. It
/// is never above the usual one, except to give each rank a row.
Index batch_size_at(Index seq_len, BatchShape usual, const Options& options);

/// Before the data is known: sets `seq_len` and `batch_size` unless they were given, to the values of the
/// resumed run or else the usual ones, and calls `check_batch_shape`. Returns the most sequences that a step
/// could have.
Index choose_batch(Options& options, const ModelSource& model);

/// Refuses a step that is too large, and sequences that are longer than the model can take.
void check_batch_shape(const Options& options, const ModelSource& model);

/// Sets `steps` or `epochs` unless one was given.
void choose_length(Options& options);

/// The steps of the run that `choose_length` has set, over data of so many `rows`. `whole_epochs` is as in
/// `megatrain::DatasetOptions`.
Index count_steps(const Options& options, Index rows, bool whole_epochs);

/// Sets `lr` and `warmup` unless they were given, and returns the schedule of a run of `steps`.
megatrain::Schedule choose_schedule(Options& options, const ModelSource& model, Index steps);

}  // namespace command
