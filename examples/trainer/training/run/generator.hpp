// A model that is opened only to generate: its tokenizer, its way to sample, and its engine.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "training/generation/generate.hpp"
#include "training/generation/prompt_tokenizer.hpp"
#include "training/generation/sampling.hpp"
#include "training/support/notes.hpp"
#include "training/workload/workload.hpp"

namespace command {

/// Making one costs nothing. `start` plans, allocates the memory, and loads the weights.
///
///     Generator generator(options, open_workload(...), listener);
///     const Prompts prompts = generator.tokenizer().read(files);
///     generator.accept(prompts);
///     const megatrain::GenerationOptions work = generator.work_for(prompts, completions);
///     generator.start(work);
///     generator.run({.prompts = requests, .work = work}, listener, stop);
///
/// Among several ranks, only rank 0 has this object.
class Generator {
 public:
  /// `opened` comes from `open_workload`, with the same options. `options` and `listener` must outlive this.
  Generator(const Options& options, Workload opened, Listener& listener);

  [[nodiscard]] const Workload& workload() const { return workload_; }
  [[nodiscard]] const ModelSource& model() const { return *workload_.model; }
  [[nodiscard]] const AnswerSettings& settings() const { return settings_; }
  [[nodiscard]] PromptTokenizer& tokenizer() { return tokenizer_; }

  /// Refuses prompts that leave no room, and takes from the others where their completions end.
  void accept(const Prompts& prompts);
  /// Returns the notes on all that decides the completions, apart from the prompts' records. It reads all
  /// weights. `checkpoint` is the folder that they come from, and may be empty.
  [[nodiscard]] Notes identity(const std::filesystem::path& checkpoint) const;

  /// Returns the work of drawing so many `completions` of these prompts, with the user's own choices.
  [[nodiscard]] megatrain::GenerationOptions work_for(const Prompts& prompts, Index completions) const;
  /// Makes `workload` that of an engine for this work.
  void plan_for(const megatrain::GenerationOptions& work);
  /// Plans, allocates and loads. Throws `OutOfMemory` if that work does not fit.
  void start(const megatrain::GenerationOptions& work);

  // These need `start`.

  [[nodiscard]] Engine& engine() { return *engine_; }
  /// Gives `call` the way to sample, and runs it as `run_generation` does.
  Generated run(calls::Generate call, Listener& listener, const StopRequest& stop);

 private:
  const Options* options_;
  Listener* listener_;
  Workload workload_;
  std::shared_ptr<const ModelSource> opened_model_;  // `tokenizer_` refers to it, also once a tower is added.
  AnswerSettings settings_;
  PromptTokenizer tokenizer_;
  std::string image_processor_;
  megatrain::Pictures first_pictures_;  // Those of the first prompt that has any.
  Notes image_notes_;                   // They stand for the pictures of the prompts.
  std::unique_ptr<Engine> engine_;      // It comes after `workload_`, whose device must outlive it.
};

}  // namespace command
