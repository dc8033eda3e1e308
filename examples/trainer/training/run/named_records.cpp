#include "training/run/named_records.hpp"

#include <algorithm>
#include <iterator>
#include <memory>
#include <utility>

#include "megatrain/io/data/labelled_dataset.hpp"
#include "megatrain/io/data/token_format.hpp"
#include "training/data/prompt_data.hpp"
#include "training/generation/sampling.hpp"
#include "training/tokens/data_files.hpp"
#include "training/tokens/data_names.hpp"

namespace command {
namespace {

NamedRecords read_token_records(const DataRequest& request, const Workload& workload, Listener& listener) {
  const DataFiles files(request, *workload.model, listener);
  const Paths paths = files.all_paths();
  NamedRecords records{.source = DataSource{.files = paths, .image_processor = files.notes().image_processor},
                       .lengths = megatrain::measure_lengths(paths),
                       .notes = files.notes(),
                       .remembered = files.remembered()};
  for (const Paths& of_name : files.paths_by_name()) records.sizes_by_name.push_back(std::ssize(of_name));
  if (request.wanted == RecordKind::labelled)
    records.wanted_length = megatrain::LabelledDataset::length_for_mismatches(paths);
  return records;
}

void add_prompts(Prompts& all, Prompts more) {
  std::ranges::move(more.all, std::back_inserter(all.all));
  if (all.image_processor.empty()) all.image_processor = std::move(more.image_processor);
  all.markers.merge(more.markers);
  all.chat.stop_tokens.merge(more.chat.stop_tokens);
  if (all.chat.templates.empty()) all.chat.templates = std::move(more.chat.templates);
}

void refuse_token_files(const Paths& files) {
  for (const std::filesystem::path& file : files) {
    if (megatrain::data_format(file) == megatrain::DataFormat::text) continue;
    throw UsageError(
        file.string() +
        " is a token file, and this objective needs prompts; give it the records themselves, each with "
        "`prompt`, `messages` or `input_ids`");
  }
}

NamedRecords read_prompt_records(const DataRequest& request, const Workload& workload,
                                 std::shared_ptr<PromptTools> tools, Listener& listener) {
  if (!tools) tools = std::make_shared<PromptTools>(workload.model, request.preparation, listener);
  const AnswerSpec& answers = *workload.answers;
  PromptSource source{.option = request.role == DataRole::training ? "--data" : "--eval-data",
                      .answers_per_prompt = answers.per_prompt,
                      .max_new_tokens = *answers.sampling.max_new_tokens,
                      .sampling = sampling_with(answers.sampling, {}),
                      .tools = tools};
  NamedRecords records;
  for (const Paths& files : find_named_files(request, listener)) {
    refuse_token_files(files);
    // A reward function gets a record's fields beside arguments of these names.
    const Words reserved{"prompts",       "completions", "completion_ids",
                         "trainer_state", "log_metric",  "log_extra"};
    Prompts of_name = files.empty() ? Prompts() : tools->tokenizer.read(files, reserved);
    records.sizes_by_name.push_back(std::ssize(of_name.all));
    add_prompts(source.prompts, std::move(of_name));
  }
  require_room(source.prompts, *workload.model);

  // A teacher has no rows for the ids by which its student's table is padded further.
  if (workload.vocabulary() < workload.model->shape().vocabulary)
    source.sampling.vocabulary = workload.vocabulary();
  source.sampling.stop_tokens = stop_tokens(*workload.model, source.prompts.chat);
  for (const PromptRecord& prompt : source.prompts.all)
    records.lengths.longest_sample = std::max(records.lengths.longest_sample, source.needed_length(prompt));
  records.notes = {.chat = source.prompts.chat,
                   .markers = source.prompts.markers,
                   .image_processor = source.prompts.image_processor};
  records.source.image_processor = source.prompts.image_processor;
  records.source.prompts = std::make_shared<const PromptSource>(std::move(source));
  return records;
}

}  // namespace

NamedRecords read_named_records(const DataRequest& request, const Workload& workload,
                                const NamedRecords* others, Listener& listener) {
  if (request.wanted != RecordKind::prompts) return read_token_records(request, workload, listener);
  return read_prompt_records(request, workload, others != nullptr ? others->source.prompts->tools : nullptr,
                             listener);
}

}  // namespace command
