#include "training/run/evaluation.hpp"

#include <algorithm>

#include "training/events/batch_loop.hpp"
#include "training/run/batch_fitting.hpp"
#include "training/run/open_data.hpp"
#include "training/team/team.hpp"
#include "training/workload/allocation.hpp"
#include "training/workload/fit.hpp"

namespace command {
namespace {

/// Returns whether the files hold preference pairs. Throws if only some of them do.
bool holds_pairs(const DataFiles& files) {
  const auto has_pairs = [&](const std::filesystem::path& path) {
    return files.notes().with_pairs.contains(path);
  };
  const Paths paths = files.all_paths();
  if (std::ranges::none_of(paths, has_pairs)) return false;
  if (std::ranges::all_of(paths, has_pairs)) return true;
  throw UsageError(
      "--data has preference pairs and other data, whose scores do not add up; evaluate them one after the "
      "other");
}

std::vector<std::unique_ptr<Data>> open_each_name(const DataFiles& files, const Workload& workload,
                                                  const BatchSpec& batch) {
  const bool has_several = files.paths_by_name().size() > 1;
  std::vector<std::unique_ptr<Data>> sets;
  for (const Paths& paths : files.paths_by_name()) {
    megatrain::DatasetOptions options = dataset_options(workload, batch);
    // One text among several that is shorter than a typed length is no reason to refuse them all.
    if (has_several && megatrain::measure_lengths(paths).stream_tokens <= batch.seq_len)
      options.keeps_tail = true;
    sets.push_back(
        open_data({.files = paths, .image_processor = files.notes().image_processor}, options, workload));
  }
  return sets;
}

SizeOfData size_of_largest(const std::vector<std::unique_ptr<Data>>& sets) {
  SizeOfData largest;
  for (const auto& data : sets) {
    largest.tokens = std::max(largest.tokens, data->summary().tokens);
    largest.rows = std::max(largest.rows, data->summary().rows);
  }
  return largest;
}

Index count_batches(const ResolvedEvaluation& evaluation) {
  const Index batch_size = evaluation.workload.batch.batch_size;
  Index batches = 0;
  for (const auto& data : evaluation.sets) batches += (data->summary().rows + batch_size - 1) / batch_size;
  return evaluation.compares_with_base ? 2 * batches : batches;
}

}  // namespace

ResolvedEvaluation resolve_evaluation(const Options& options, const Workload& opened, Listener& listener) {
  DataRequest request = data_request(options.data.names, DataRole::held_out, options, opened);
  request.keeps_names_apart = true;
  const DataFiles files(request, *opened.model, listener);

  // 1. The data decides the objective.
  const bool has_pairs = holds_pairs(files);
  if (has_pairs && opened.has_teacher())
    throw UsageError(
        "--data has preference pairs, which are not compared with a teacher; leave out --teacher");
  const bool names_adapter = !opened.model->request().source.adapter.empty();
  ResolvedEvaluation evaluation{.workload = opened, .compares_with_base = has_pairs && names_adapter};
  if (evaluation.compares_with_base && team() != nullptr)
    throw UsageError("pairs are compared with an adapter's base on one rank only; leave out --gpus");
  Workload& workload = evaluation.workload;
  if (has_pairs) workload.objective.kind = ObjectiveKind::dpo;

  // 2. Fit the batch. An evaluation gains nothing from many steps, so one step may take all of the data.
  const auto open = [&](const BatchSpec& batch) {
    evaluation.sets.clear();
    evaluation.sets = open_each_name(files, workload, batch);
    return size_of_largest(evaluation.sets);
  };
  const BatchRules rules = batch_rules(options, *workload.model, workload.objective);
  const LengthsOfData lengths{.held_out = megatrain::measure_lengths(files.all_paths())};
  constexpr Index steps_per_epoch = 1;
  workload.batch = fit_batch(opened.batch, rules, lengths, steps_per_epoch, open, listener);

  // 3. The engine must hold the largest batch of any set, with its images.
  workload.batch.sequences = 0;
  for (const auto& data : evaluation.sets) {
    workload.batch.sequences = std::max(workload.batch.sequences, data->most_sequences(0));
    workload = with_images_of(workload, *data, listener);
  }
  return evaluation;
}

void run_evaluation(ResolvedEvaluation& evaluation,
                    const std::function<void(std::size_t, const Tally&)>& on_tally, Listener& listener,
                    const StopRequest& stop) {
  const Workload& workload = evaluation.workload;
  require_fit(workload);
  require_suitable_backend(workload, count_batches(evaluation));

  const BatchLoop loop(listener, stop);
  const std::unique_ptr<Engine> engine = allocate_engine(workload, std::nullopt, listener);
  if (evaluation.compares_with_base) {
    load_base_weights(*engine, *workload.model, listener);
    const auto base = [&]() -> Engine& { return *engine; };
    for (const auto& data : evaluation.sets) data->complete_reference(0, base, loop);
  }
  load_starting_weights(*engine, *workload.model, listener);
  for (std::size_t i = 0; i < evaluation.sets.size(); ++i) {
    Tally tally = evaluation.sets[i]->tally(*engine, loop);
    tally.is_divergence = workload.has_teacher();
    on_tally(i, tally);
  }
}

}  // namespace command
