#include "training/run/open_data.hpp"

#include "training/data/objectives.hpp"

namespace command {

DataRequest data_request(const Words& names, DataRole role, const Options& options,
                         const Workload& workload) {
  return {.names = names,
          .role = role,
          .outputs = {options.output.folder, options.output.trace},
          .preparation = options.data.preparation,
          .resumed = workload.resumed()};
}

megatrain::DatasetOptions dataset_options(const Workload& workload, const BatchSpec& batch) {
  return {.seq_len = batch.seq_len,
          .batch_size = batch.batch_size,
          .vocabulary = workload.vocabulary(),
          .shuffle = true,  // Shuffling changes no batch of an evaluation, but it allows the tighter packing.
          .seed = workload.seed,
          .keeps_tail = batch.keeps_tail};
}

std::unique_ptr<Data> open_data(DataSource source, const megatrain::DatasetOptions& options,
                                const Workload& workload) {
  source.options = options;
  source.has_old_fingerprint = began_in_version_0_1(workload.resumed());
  return traits_of(workload.objective).open(source, workload.objective);
}

void warn_of_cuts(const Data& data, std::string_view name, const Workload& workload, Listener& listener) {
  const megatrain::DatasetSummary& summary = data.summary();
  if (summary.truncated + summary.dropped_for_length == 0) return;
  const char* noun = traits_of(workload.objective).records == RecordKind::pairs ? "pair" : "sample";
  const Index positions = workload.model->shape().positions;
  listener.on_warning(
      text("--seq-len ", data.options().seq_len, " truncates ", counted(summary.truncated, noun), " of ",
           name, " and drops ", grouped(summary.dropped_for_length), ", which loses ",
           counted(summary.cut_targets, "target"), "; the longest has ", summary.needed_length + 1,
           " tokens and needs --seq-len ", summary.needed_length,
           summary.needed_length > positions ? text(", beyond the model's ", positions, " positions") : ""));
}

}  // namespace command
