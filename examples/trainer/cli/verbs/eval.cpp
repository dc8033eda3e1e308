// megatrain eval: standard output gets the lines of JSON, and standard error all else.
#include <algorithm>
#include <cstddef>
#include <iostream>
#include <memory>
#include <vector>

#include "cli/reports/reports.hpp"
#include "cli/verbs/verbs.hpp"
#include "training/run/batch_fitting.hpp"
#include "training/run/open_data.hpp"
#include "training/support/text.hpp"
#include "training/team/team.hpp"
#include "training/workload/workload.hpp"

namespace command {

namespace {

/// One for each name of --data.
using DataByName = std::vector<std::unique_ptr<Data>>;

/// Whether the files hold preference pairs. Either all do or none.
bool holds_pairs(const DataFiles& files) {
  const auto has_pairs = [&](const std::filesystem::path& path) {
    return files.notes().with_pairs.contains(path);
  };
  const FileList paths = all_paths(files);
  if (std::ranges::none_of(paths, has_pairs)) return false;
  if (std::ranges::all_of(paths, has_pairs)) return true;
  throw UsageError(
      "--data has preference pairs and other data, whose scores do not add up; evaluate them one after the "
      "other");
}

/// Fits one batch to all the data, and has `job` expect it.
DataByName open_each_name(const DataFiles& files, Job& job) {
  DataByName sets;
  const auto open = [&] {
    sets.clear();
    SizeOfData largest;
    for (const FileList& paths : files.paths_by_name()) {
      // One text among several that is shorter than a typed length is no reason to refuse them all.
      const bool is_short = files.paths_by_name().size() > 1 &&
                            megatrain::measure_lengths(paths).stream_tokens <= job.seq_len();
      sets.push_back(open_for_evaluation(paths, job.options.keep_tail || is_short, job));
      largest.tokens = std::max(largest.tokens, sets.back()->summary().tokens);
      largest.rows = std::max(largest.rows, sets.back()->summary().rows);
    }
    return largest;
  };
  fit_batch(job.options, job.model, {.held_out = megatrain::measure_lengths(all_paths(files))}, open);

  Index sequences = 0;
  for (const auto& data : sets) sequences = std::max(sequences, data->most_sequences(0));
  job.expect({}, sequences);
  return sets;
}

void evaluate_model(const Options& options, const megatrain::Checkpoint* checkpoint) {
  Job job(options, checkpoint);
  std::cerr << describe_job(job);
  const DataFiles files(options.data, DataFiles::Role::held_out, job.options, job.model);
  const bool has_pairs = holds_pairs(files);
  const bool compares_with_base = has_pairs && !job.options.adapter.empty();
  if (compares_with_base && team() != nullptr)
    throw UsageError("pairs are compared with an adapter's base on one rank only; leave out --gpus");
  if (has_pairs) job.options.objective = "dpo";

  const DataByName sets = open_each_name(files, job);
  const bool several = sets.size() > 1;
  std::cerr << describe_batch(job);
  for (std::size_t i = 0; i < sets.size(); ++i) {
    if (several) std::cerr << field("file", printable(options.data[i]));
    std::cerr << sets[i]->describe("data");
    warn_of_cuts(*sets[i], printable(options.data[i]), job);
  }
  job.require_fit();
  Index batches = 0;
  for (const auto& data : sets) batches += (data->summary().rows + job.batch_size() - 1) / job.batch_size();
  job.require_suitable_backend(compares_with_base ? 2 * batches : batches);

  std::unique_ptr<Engine> engine;
  if (compares_with_base) {
    engine = job.allocate();
    engine->fill(job.model.base_weights());
    for (const auto& data : sets) data->complete_reference(0, [&]() -> Engine& { return *engine; });
    engine->fill(job.model.weights());
  } else {
    engine = job.start();
  }
  Tally all;
  for (std::size_t i = 0; i < sets.size(); ++i) {
    const Tally own = sets[i]->tally(*engine);
    if (several) std::cout << tally_json(own, options.data[i]) << std::flush;
    all += own;
  }
  std::cout << tally_json(all, "");
}

}  // namespace

void eval(const Options& options) {
  const auto evaluate_saved = [&](const megatrain::Checkpoint& checkpoint) {
    evaluate_model(options, &checkpoint);
  };
  if (options.from_scratch || !use_checkpoint(options.model, evaluate_saved))
    evaluate_model(options, nullptr);
}

}  // namespace command
