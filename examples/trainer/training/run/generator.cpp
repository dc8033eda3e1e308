#include "training/run/generator.hpp"

#include <algorithm>
#include <utility>

#include "training/model/model_identity.hpp"
#include "training/ranks/agreement.hpp"
#include "training/run/open_data.hpp"
#include "training/tokens/image_loader.hpp"
#include "training/workload/allocation.hpp"
#include "training/workload/fit.hpp"

namespace command {

Generator::Generator(const Options& options, Workload opened, Listener& listener)
    : options_(&options),
      listener_(&listener),
      workload_(std::move(opened)),
      opened_model_(workload_.model),
      settings_(answer_settings(options.sampling, options.prompt.samples, model(), listener)),
      tokenizer_(model(), options.data.preparation, listener) {
  settings_.sampling.seed = workload_.seed;
  // The engine takes no batch, so it gets the smallest one.
  const Index ranks = count_ranks(options.machine);
  workload_.batch = {.seq_len = 1, .batch_size = ranks, .sequences = ranks};
}

void Generator::accept(const Prompts& prompts) {
  require_room(prompts, model());
  if (!options_->prompt.ignore_eos) settings_.sampling.stop_tokens = stop_tokens(model(), prompts.chat);
  if (prompts.image_processor.empty()) return;
  image_processor_ = prompts.image_processor;
  megatrain::Random hash = megatrain::Random(0).fork(prompts.image_processor);
  for (const PromptRecord& prompt : prompts.all) {
    if (first_pictures_.empty()) first_pictures_ = prompt.pictures;
    for (const megatrain::Picture& picture : prompt.pictures)
      hash = hash.fork(static_cast<Index>(picture.key()));
  }
  image_notes_["the fingerprint of the images"] = text(std::hex, hash.bits(0));
}

Notes Generator::identity(const std::filesystem::path& checkpoint) const {
  Notes notes = checkpoint.empty() ? note_model(model(), *listener_) : checkpoint_traits(checkpoint);
  const megatrain::Sampling& sampling = settings_.sampling;
  notes["the weights"] = checkpoint.empty() ? "those of a model's folder" : "those of a checkpoint";
  notes["--max-new-tokens"] = text(settings_.max_new_tokens);
  notes["--temperature"] = exact(sampling.temperature);
  notes["--top-k"] = text(sampling.top_k);
  notes["--top-p"] = exact(sampling.top_p);
  notes["--min-p"] = exact(sampling.min_p);
  notes["--repetition-penalty"] = exact(sampling.repetition_penalty);
  notes["--samples"] = text(options_->prompt.samples);
  notes["--seed"] = text(sampling.seed);
  notes["--ignore-eos"] = options_->prompt.ignore_eos ? "on" : "off";
  notes["--raw"] = options_->prompt.raw ? "on" : "off";
  notes["--dtype"] = dtype_name(workload_.precision.dtype);
  notes["--matmul"] = name_among(matmul_choices, workload_.precision.matmul);
  notes["--frozen-format"] = name_of(options_->model.frozen_format);
  notes["the tokenizing"] = printable(join(prepare_arguments(options_->data.preparation).deciding, " "));
  notes.insert(image_notes_.begin(), image_notes_.end());
  return notes;
}

megatrain::GenerationOptions Generator::work_for(const Prompts& prompts, Index completions) const {
  megatrain::GenerationOptions work =
      generation_options(prompts, options_->prompt.samples, settings_.max_new_tokens, model());
  work.sequences = completions;
  work.samples_per_prompt = std::min(work.samples_per_prompt, completions);

  const DecoderOptions& typed = options_->decoder;
  if (typed.batch_size) work.choices.sequences = std::min(*typed.batch_size, completions);
  if (typed.cache_tokens && *typed.cache_tokens < work.longest) {
    throw UsageError(text("--cache-tokens ", *typed.cache_tokens,
                          " has no room for the longest prompt with its completion; give ", work.longest,
                          " or more, or lower --max-new-tokens"));
  }
  work.choices.cache_tokens = typed.cache_tokens;
  work.choices.pass_tokens = typed.pass_tokens;
  if (typed.stream_weights) work.choices.segments = {megatrain::Stay::streamed};
  work.choices.graphs = !typed.no_graphs;
  return work;
}

void Generator::plan_for(const megatrain::GenerationOptions& work) {
  workload_.generation = work;
  workload_ = with_images_of_prompts(workload_, *listener_);
  if (options_->decoder.stream_weights) workload_.placement.choices.resident_tiles = 0;
}

void Generator::start(const megatrain::GenerationOptions& work) {
  plan_for(work);
  require_fit(workload_);
  require_suitable_backend(workload_, 1);
  // A worker takes a second or more for its first picture, which so passes while the weights load.
  ImageLoader loader(image_processor_);
  loader.load({}, first_pictures_);
  std::unique_ptr<Engine> engine = allocate_engine(workload_, std::nullopt, *listener_);
  load_starting_weights(*engine, model(), *listener_);
  loader.load(first_pictures_);
  engine_ = std::move(engine);
}

Generated Generator::run(calls::Generate call, Listener& listener, const StopRequest& stop) {
  call.sampling = settings_.sampling;
  return run_generation(*engine_, std::move(call), listener, stop);
}

}  // namespace command
