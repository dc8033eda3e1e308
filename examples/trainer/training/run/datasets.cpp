#include "training/run/datasets.hpp"

#include <algorithm>
#include <cstddef>
#include <optional>
#include <utility>

#include "training/data/objectives.hpp"
#include "training/data/prompt_data.hpp"
#include "training/run/batch_fitting.hpp"
#include "training/run/named_records.hpp"
#include "training/run/open_data.hpp"
#include "training/run/schedule.hpp"
#include "training/workload/images.hpp"

namespace command {
namespace {

constexpr const char* chosen_length_note = "remembered that no length was typed";
constexpr const char* whole_epochs_note = "remembered whole epochs";

/// The records of a run. They can be opened with any batch, as often as fitting the batch takes.
class RunFiles {
 public:
  /// `options` and `workload` must outlive this object.
  RunFiles(const Options& options, const Workload& workload, Listener& listener)
      : options_(&options), workload_(&workload) {
    const DataOptions& data = options.data;
    if (!data.names.empty())
      training = read_named_records(request(data.names, DataRole::training), workload, nullptr, listener);
    if (!data.eval_names.empty()) {
      held_out = read_named_records(request(data.eval_names, DataRole::held_out), workload,
                                    training ? &*training : nullptr, listener);
    }
  }

  [[nodiscard]] LengthsOfData lengths() const {
    return {
        .training = training ? training->lengths : megatrain::DataLengths(),
        .held_out = held_out ? held_out->lengths : megatrain::DataLengths(),
        .wanted = std::max(training ? training->wanted_length : 0, held_out ? held_out->wanted_length : 0)};
  }

  /// A run that counts in epochs ends each epoch with the rows that are left, so that it is exactly one pass.
  /// A run that counts in steps has only full batches. A resume keeps the run's way, whichever it is given.
  [[nodiscard]] bool has_whole_epochs() const {
    const StoredRun* resumed = workload_->resumed();
    return resumed != nullptr ? resumed->notes.contains(whole_epochs_note)
                              : choose_length(*options_).counts_epochs();
  }

  /// Opens --data, without what --eval-split holds out, and without anything that --eval-data has too.
  [[nodiscard]] std::unique_ptr<Data> open_training(const BatchSpec& batch) const {
    megatrain::DatasetOptions options = split_options(batch);
    options.shuffle = !options_->data.no_shuffle;
    options.whole_epochs = has_whole_epochs();
    DataSource source = training->source;
    if (held_out && !began_in_version_0_1(workload_->resumed())) {
      options.exclude = held_out->source.files;
      source.excluded_prompts = held_out->source.prompts;
    }
    return open_data(std::move(source), options, *workload_);
  }

  /// Opens --eval-data, or what --eval-split holds out. Returns null if there is neither.
  [[nodiscard]] std::unique_ptr<Data> open_held_out(const BatchSpec& batch) const {
    if (held_out) return open_data(held_out->source, dataset_options(*workload_, batch), *workload_);
    if (!training || !options_->data.eval_split) return nullptr;
    megatrain::DatasetOptions options = split_options(batch);
    options.takes_held_out = true;
    return open_data(training->source, options, *workload_);
  }

  std::optional<NamedRecords> training;
  std::optional<NamedRecords> held_out;  // These are the files of --eval-data.

 private:
  [[nodiscard]] DataRequest request(const Words& names, DataRole role) const {
    DataRequest result = data_request(names, role, *options_, *workload_);
    result.wanted = traits_of(workload_->objective).records;
    if (role == DataRole::training) {
      result.keeps_names_apart = !options_->data.weights.empty();
      result.held_out_names = options_->data.eval_names;
    }
    return result;
  }

  /// Returns what both sides of --eval-split must agree on.
  [[nodiscard]] megatrain::DatasetOptions split_options(const BatchSpec& batch) const {
    const DataOptions& data = options_->data;
    megatrain::DatasetOptions options = dataset_options(*workload_, batch);
    for (std::size_t i = 0; i < data.weights.size(); ++i)
      options.mix.push_back({.files = training->sizes_by_name[i], .weight = data.weights[i]});
    options.held_out = data.eval_split.value_or(0);
    options.splits_by_position = began_in_version_0_1(workload_->resumed());
    return options;
  }

  const Options* options_;
  const Workload* workload_;
};

/// Returns whether the files, opened with the stored run's `batch`, are the data that the stored run had.
bool is_stored_data(const RunFiles& files, const BatchSpec& batch, const StoredRun& stored) {
  const auto note = stored.notes.find("--data");
  if (note == stored.notes.end()) return false;
  try {
    return note->second.ends_with(text(' ', std::hex, files.open_training(batch)->fingerprint()));
  } catch (const megatrain::InvalidArgument&) {
    return false;  // The stored run could open its data with that batch, so this is other data.
  }
}

/// A resumed run keeps its stored batch, unless that would cut samples which the run did not have.
BatchSpec batch_of_resumed_run(const Workload& workload, const RunFiles& files, const BatchRules& rules,
                               bool allows_changes, Listener& listener) {
  const BatchSpec& stored_batch = workload.batch;
  const LengthsOfData lengths = files.lengths();
  const bool cuts_training = lengths.training.longest_sample > stored_batch.seq_len;
  const bool cuts_held_out = lengths.held_out.longest_sample > stored_batch.seq_len;
  if (!rules.chooses_seq_len || !(cuts_training || cuts_held_out)) return stored_batch;

  // A run that chose its own length cut nothing, so whatever that length cuts now is new.
  const bool chose_length = workload.resumed()->notes.contains(chosen_length_note);
  if (allows_changes) {
    const bool cuts_new_samples = chose_length || !is_stored_data(files, stored_batch, *workload.resumed());
    return cuts_new_samples ? lengthen_batch(stored_batch, rules, lengths, listener) : stored_batch;
  }
  // New training data is refused later, together with all other changes. New held-out data is allowed.
  if (chose_length && !cuts_training) {
    throw UsageError(text("--eval-data has a sample of ", lengths.held_out.longest_sample + 1,
                          " tokens, which the run's sequence length of ", stored_batch.seq_len,
                          " would cut. Add --allow-changes to go on with longer sequences, or --seq-len ",
                          stored_batch.seq_len, " to cut it"));
  }
  return stored_batch;
}

/// Returns the batch of a new run, and leaves the training data, opened with that batch, in `training`.
BatchSpec batch_of_new_run(const Options& options, const Workload& workload, const RunFiles& files,
                           const BatchRules& rules, std::unique_ptr<Data>& training, Listener& listener) {
  const LengthsOfData lengths = files.lengths();
  // A tiny preset goes over its text again and again, so its epochs need not be long.
  const bool repeats_text =
      is_tiny_preset(options.model) && !options.schedule.epochs && lengths.training.longest_sample == 0;
  const auto open = [&](const BatchSpec& batch) {
    training.reset();  // The earlier try is closed first, so that only one is in memory at a time.
    training = files.open_training(batch);
    return SizeOfData{.tokens = training->summary().tokens, .rows = training->summary().rows};
  };
  return fit_batch(workload.batch, rules, lengths, repeats_text ? 1 : usual_steps_per_epoch, open, listener);
}

Notes notes_to_remember(const RunFiles& files, const BatchRules& rules, const StoredRun* resumed) {
  Notes notes = files.training->remembered;
  if (files.held_out) notes.insert(files.held_out->remembered.begin(), files.held_out->remembered.end());
  if (files.has_whole_epochs()) notes[whole_epochs_note] = "on";
  const bool never_had_typed_length =
      rules.chooses_seq_len && (resumed == nullptr || resumed->notes.contains(chosen_length_note));
  if (never_had_typed_length) notes[chosen_length_note] = "yes";
  return notes;
}

/// Training decides what generating is planned for, but held-out prompts may be longer, or have larger
/// images.
megatrain::GenerationOptions generation_of(const Datasets& data, const RunFiles& files) {
  megatrain::GenerationOptions generation =
      (data.training ? data.training : data.held_out)->generation().value();
  if (data.held_out)
    generation.longest = std::max(generation.longest, data.held_out->generation().value().longest);
  return files.held_out ? with_images_of(generation, files.held_out->source.prompts->prompts) : generation;
}

void warn_of_repeated_rows(const Data& data, const BatchRules& rules, Listener& listener) {
  const Index rows = data.summary().rows;
  const Index batch_size = data.options().batch_size;
  if (data.options().whole_epochs || batch_size <= rows || rules.chooses_batch_size) return;
  const double passes = static_cast<double>(batch_size) / static_cast<double>(rows);
  listener.on_warning(text("the data has only ", counted(rows, unit_of_batch(rules.records)),
                           ", and a batch of ", batch_size,
                           " is filled by repeating them, so each step makes ", fixed(passes, 2),
                           " passes over it; --batch-size ", rows, " fits"));
}

}  // namespace

FittedRun fit_to_data(const Options& options, const Workload& workload, Listener& listener) {
  const RunFiles files(options, workload, listener);
  const BatchRules rules = batch_rules(options, *workload.model, workload.objective);
  FittedRun run{.workload = workload};
  BatchSpec& batch = run.workload.batch;
  Datasets& data = run.data;

  // 1. Settle the batch on the training data, and open the held-out data with the same batch.
  if (!files.training) {
    if (rules.chooses_seq_len) batch = lengthen_batch(batch, rules, files.lengths(), listener);
  } else if (workload.resumed() != nullptr) {
    batch = batch_of_resumed_run(workload, files, rules, options.checkpoints.allow_changes, listener);
    data.training = files.open_training(batch);
  } else {
    batch = batch_of_new_run(options, workload, files, rules, data.training, listener);
  }
  data.held_out = files.open_held_out(batch);
  if (files.held_out) data.cached_files = files.held_out->notes.cached;

  // 2. The training data decides the model's chat settings, its trained token rows and the run's length.
  if (data.training) {
    data.token_notes = files.training->notes;
    data.token_notes.chat.image_settings = changed_image_settings(data.token_notes.image_processor);
    data.cached_files.insert(data.token_notes.cached.begin(), data.token_notes.cached.end());
    data.remembered = notes_to_remember(files, rules, workload.resumed());
    warn_of_cuts(*data.training, "--data", workload, listener);
    run.workload.model = std::make_shared<ModelSource>(
        workload.model->adapted_to_data(data.token_notes.chat, data.token_notes.markers, listener));
    if (workload.trains) {
      warn_of_repeated_rows(*data.training, rules, listener);
      run.steps = count_steps(choose_length(options), *data.training);
    }
  }
  if (data.held_out) warn_of_cuts(*data.held_out, "the held-out data", workload, listener);

  // 3. The engine must hold the largest batch of either, with its images.
  if (data.training && !data.training->has_images() && workload.trains)
    require_images_for_tower(run.workload);
  if (data.training) run.workload = with_images_of(run.workload, *data.training, listener);
  if (data.held_out) run.workload = with_images_of(run.workload, *data.held_out, listener);
  if (data.training || data.held_out) {
    batch.sequences = std::max(data.training ? data.training->most_sequences(run.steps) : 0,
                               data.held_out ? data.held_out->most_sequences(0) : 0);
    batch.makeup = makeup_of(data.training ? *data.training : *data.held_out, run.workload);
    if (workload.answers) run.workload.generation = generation_of(data, files);
  }

  // 4. It must also have room to answer the sample prompts.
  if (!options.data.sample_prompts.empty()) {
    const SamplingOptions& sampling = workload.answers ? workload.answers->sampling : options.sampling;
    data.sample_prompts = std::make_unique<SamplePrompts>(options, sampling, run.workload.model, listener);
    run.workload.generation = data.sample_prompts->work_with(run.workload.generation);
    run.workload = with_images_of_prompts(run.workload, listener);
  }
  return run;
}

}  // namespace command
