#include "training/run/open_data.hpp"

#include <utility>

#include "training/data/objectives.hpp"
#include "training/workload/images.hpp"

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

Workload with_images_of(Workload workload, const Data& data, Listener& listener) {
  if (!data.has_images()) return workload;
  return with_images(std::move(workload), data.summary().images.limits, listener);
}

Workload with_images_of_prompts(Workload workload, Listener& listener) {
  if (workload.images || !workload.generation || !workload.generation->images) return workload;
  workload.batch.makeup.image_share = 0;
  return with_images(std::move(workload), {.tokens_per_sequence = 1, .tokens_per_image = 1}, listener);
}

megatrain::BatchMakeup makeup_of(const Data& data, const Workload& workload) {
  megatrain::BatchMakeup makeup = data.makeup();
  if (!workload.images) return makeup;
  const megatrain::DatasetSummary& summary = data.summary();
  const auto image_tokens = static_cast<double>(summary.images.tokens);
  makeup.image_share = image_tokens / static_cast<double>(summary.tokens + summary.padding);
  if (data.has_images()) makeup.image_tokens = image_tokens / static_cast<double>(summary.images.views);
  return makeup;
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
