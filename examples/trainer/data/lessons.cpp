#include "data/lessons.hpp"

#include <algorithm>
#include <functional>
#include <optional>

#include "data/open_data.hpp"
#include "job/stored_run.hpp"
#include "options/batch_fitting.hpp"
#include "options/defaults.hpp"
#include "reports/text.hpp"

namespace command {
namespace {

/// Whether `open`, with the stored run's batch, gives the data of that run.
bool is_stored_data(const StoredRun& stored, const std::function<std::unique_ptr<Data>()>& open) {
  const auto note = stored.notes.find("--data");
  try {
    return note != stored.notes.end() && note->second.ends_with(text(' ', std::hex, open()->fingerprint()));
  } catch (const megatrain::InvalidArgument&) {
    return false;  // The stored run could open its data with that batch.
  }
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
  if (options.resumed) {
    const bool may_lengthen =
        files && options.allow_changes && options.chooses_seq_len &&
        std::max(lengths.training.longest_sample, lengths.held_out.longest_sample) > job.seq_len();
    if (may_lengthen && !is_stored_data(*options.resumed, open_training))
      lengthen_batch(options, job.model, lengths);
    if (files) data = open_training();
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
  if (eval_files) held_out = open_for_evaluation(*eval_files, eval_paths, options.keep_tail, job);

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
