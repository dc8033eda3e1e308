#include "training/run/datasets.hpp"

#include <algorithm>
#include <functional>
#include <optional>

#include "training/run/batch_fitting.hpp"
#include "training/run/defaults.hpp"
#include "training/run/open_data.hpp"
#include "training/stored/stored_run.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

constexpr const char* chosen_length_note = "remembered that no length was typed";

/// Whether `open`, with the stored run's batch, gives the data of that run.
bool is_stored_data(const StoredRun& stored, const std::function<std::unique_ptr<Data>()>& open) {
  const auto note = stored.notes.find("--data");
  try {
    return note != stored.notes.end() && note->second.ends_with(text(' ', std::hex, open()->fingerprint()));
  } catch (const megatrain::InvalidArgument&) {
    return false;  // The stored run could open its data with that batch.
  }
}

/// A resumed run keeps its stored batch, unless that would cut samples which the run did not have.
void fit_resumed_batch(Job& job, const LengthsOfData& lengths,
                       const std::function<std::unique_ptr<Data>()>& open) {
  Options& options = job.options;
  const bool cuts_training = lengths.training.longest_sample > job.seq_len();
  const bool cuts_held_out = lengths.held_out.longest_sample > job.seq_len();
  if (!options.chooses_seq_len || !(cuts_training || cuts_held_out)) return;
  // A run that chose its own length cut nothing, so whatever that length cuts now is new.
  const bool chose_length = options.resumed->notes.contains(chosen_length_note);
  if (options.allow_changes) {
    if (chose_length || !is_stored_data(*options.resumed, open)) lengthen_batch(options, job.model, lengths);
  } else if (chose_length && !cuts_training) {  // Other training data is refused with all other changes.
    throw UsageError(text("--eval-data has a sample of ", lengths.held_out.longest_sample + 1,
                          " tokens, which the run's sequence length of ", job.seq_len(),
                          " would cut. Add --allow-changes to go on with longer sequences, or --seq-len ",
                          job.seq_len(), " to cut it"));
  }
}

/// Whether the run has never been given a --seq-len.
bool has_chosen_length(const Options& options) {
  return options.chooses_seq_len && (!options.resumed || options.resumed->notes.contains(chosen_length_note));
}

}  // namespace

Lessons::Lessons(Job& job) {
  Options& options = job.options;
  std::optional<DataFiles> files;
  std::optional<DataFiles> eval_files;
  if (!options.data.empty()) files.emplace(options.data, DataFiles::Role::training, options, job.model);
  if (!options.eval_data.empty())
    eval_files.emplace(options.eval_data, DataFiles::Role::held_out, options, job.model);
  const FileList eval_paths = eval_files ? all_paths(*eval_files) : FileList();
  if (files && job.trains()) choose_length(options);

  // The batch is settled on the training data, and the held-out data is then opened with it.
  const LengthsOfData lengths{.training = megatrain::measure_lengths(files ? all_paths(*files) : FileList()),
                              .held_out = megatrain::measure_lengths(eval_paths)};
  const auto open_training = [&] { return open_for_training(*files, eval_paths, job); };
  if (files && options.resumed) {
    fit_resumed_batch(job, lengths, open_training);
    data = open_training();
  } else if (files) {
    fit_batch(options, job.model, lengths, [&] {
      data.reset();
      data = open_training();
      return SizeOfData{.tokens = data->summary().tokens, .rows = data->summary().rows};
    });
  } else if (options.chooses_seq_len) {
    lengthen_batch(options, job.model, lengths);
  }
  if (files && options.eval_split) held_out = open_split(*files, job);
  if (eval_files) {
    held_out = open_for_evaluation(eval_paths, options.keep_tail, job);
    held_out->notes = eval_files->notes();
    held_out->remembered = eval_files->remembered();
  }
  if (data && has_chosen_length(options)) data->remembered[chosen_length_note] = "yes";

  if (data) {
    warn_of_cuts(*data, "--data", job);
    if (held_out) data->remembered.insert(held_out->remembered.begin(), held_out->remembered.end());
    job.model.chat = data->notes.chat;
    job.model.train_markers(data->notes.markers, options);
    if (job.trains()) steps = count_steps(options, data->summary().rows, data->options().whole_epochs);
  }
  if (held_out) warn_of_cuts(*held_out, "the held-out data", job);
  if (!data && !held_out) return;
  job.expect((data ? data : held_out)->makeup(),
             std::max(data ? data->most_sequences(steps) : 0, held_out ? held_out->most_sequences(0) : 0));
}

std::string Lessons::describe() const {
  return (data ? data->describe("data") + describe_chat(data->notes) : "") +
         (held_out ? held_out->describe("eval data") : "");
}

}  // namespace command
