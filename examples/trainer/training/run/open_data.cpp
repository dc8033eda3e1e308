#include "training/run/open_data.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "megatrain/io/data/token_format.hpp"
#include "training/data/objectives.hpp"
#include "training/stored/stored_run.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

constexpr const char* whole_epochs_note = "remembered whole epochs";

/// A run that counts in epochs ends each with the rows that are left, so that it is one pass. One that counts
/// in steps has only full batches. A resume keeps the run's way, whichever of the two it is given.
bool has_whole_epochs(const Options& options) {
  if (!options.resumed) return options.epochs.has_value();
  return options.resumed->notes.contains(whole_epochs_note);
}

megatrain::DatasetOptions batch_options(const Job& job) {
  return {.seq_len = job.seq_len(),
          .batch_size = job.batch_size(),
          .vocabulary = job.model.shape().vocabulary,
          .shuffle = true,  // It changes no evaluation batch, but allows the tighter packing.
          .seed = static_cast<std::uint64_t>(job.options.seed.value_or(0)),
          .keeps_tail = job.options.keep_tail};
}

/// What both sides of --eval-split must agree on.
megatrain::DatasetOptions split_options(const DataFiles& files, const Job& job) {
  const Options& options = job.options;
  megatrain::DatasetOptions set = batch_options(job);
  for (std::size_t i = 0; i < options.data_weights.size(); ++i)
    set.mix.push_back({.files = std::ssize(files.paths_by_name()[i]), .weight = options.data_weights[i]});
  set.held_out = options.eval_split.value_or(0);
  set.splits_by_position = began_in_version_0_1(options);
  return set;
}

std::unique_ptr<Data> open_paths(const FileList& paths, const megatrain::DatasetOptions& set,
                                 const Options& options) {
  std::unique_ptr<Data> data = chosen_objective(options).open(paths, set, options);
  data->byte_level = std::ranges::all_of(paths, [](const std::filesystem::path& path) {
    return megatrain::data_format(path) == megatrain::DataFormat::text;
  });
  data->has_old_fingerprint = began_in_version_0_1(options);
  return data;
}

std::unique_ptr<Data> open_files(const DataFiles& files, const megatrain::DatasetOptions& set,
                                 const Options& options) {
  std::unique_ptr<Data> data = open_paths(all_paths(files), set, options);
  data->notes = files.notes();
  data->remembered = files.remembered();
  return data;
}

}  // namespace

FileList all_paths(const DataFiles& files) {
  FileList paths;
  for (const FileList& group : files.paths_by_name()) paths.insert(paths.end(), group.begin(), group.end());
  return paths;
}

std::unique_ptr<Data> open_for_training(const DataFiles& files, const FileList& held_out, const Job& job) {
  megatrain::DatasetOptions set = split_options(files, job);
  set.shuffle = !job.options.no_shuffle;
  set.whole_epochs = has_whole_epochs(job.options);
  if (!began_in_version_0_1(job.options)) set.exclude = held_out;
  std::unique_ptr<Data> data = open_files(files, set, job.options);
  if (set.whole_epochs) data->remembered[whole_epochs_note] = "on";
  return data;
}

std::unique_ptr<Data> open_split(const DataFiles& files, const Job& job) {
  megatrain::DatasetOptions set = split_options(files, job);
  set.takes_held_out = true;
  return open_files(files, set, job.options);
}

std::unique_ptr<Data> open_for_evaluation(const FileList& paths, bool keeps_tail, const Job& job) {
  megatrain::DatasetOptions set = batch_options(job);
  set.keeps_tail = keeps_tail;
  return open_paths(paths, set, job.options);
}

void warn_of_cuts(const Data& data, std::string_view name, const Job& job) {
  const megatrain::DatasetSummary& summary = data.summary();
  if (summary.truncated + summary.dropped_for_length == 0) return;
  const char* noun = chosen_objective(job.options).takes_pairs ? "pair" : "sample";
  const Index positions = job.model.shape().positions;
  warn(text("--seq-len ", job.seq_len(), " truncates ", counted(summary.truncated, noun), " of ", name,
            " and drops ", grouped(summary.dropped_for_length), ", which loses ",
            counted(summary.cut_targets, "target"), "; the longest has ", summary.needed_length + 1,
            " tokens and needs --seq-len ", summary.needed_length,
            summary.needed_length > positions ? text(", beyond the model's ", positions, " positions") : ""));
}

}  // namespace command
