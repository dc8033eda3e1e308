// megatrain generate answers a prompt, the records of files, or a user in a chat. Standard output gets only
// the answers, as text or as lines of JSON, and standard error all else.
#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "app/folder/generated_file.hpp"
#include "app/reports/generation_report.hpp"
#include "app/reports/plan_report.hpp"
#include "app/reports/run_report.hpp"
#include "app/reports/streamed_text.hpp"
#include "app/verbs/chat.hpp"
#include "app/verbs/given_prompts.hpp"
#include "app/verbs/verbs.hpp"
#include "megatrain/io/checkpoints/checkpoint.hpp"
#include "training/generation/completion_line.hpp"
#include "training/run/generator.hpp"
#include "training/run/open_workload.hpp"

namespace command {
namespace {

void refuse_writing_over_data(const Options& options) {
  const GeneratedFileOptions& outputs = options.generated;
  for (const std::string& name : options.data.names) {
    if (is_same_file(name, outputs.file) || is_same_file(name, outputs.summary))
      throw UsageError("the output would replace the prompts in " + name + "; choose another file for it");
  }
  if (outputs.summary.empty()) return;
  namespace fs = std::filesystem;
  if (!outputs.file.empty() && fs::weakly_canonical(outputs.file) == fs::weakly_canonical(outputs.summary))
    throw UsageError("--out and --summary name the same file; choose another for one of them");
  if (!fs::exists(outputs.summary))
    require_writable(fs::absolute(outputs.summary).parent_path(), "--summary");
}

void show_first_prompts(const Prompts& prompts, Index count, PromptTokenizer& tokenizer) {
  for (Index i = 0; i < std::min(count, std::ssize(prompts.all)); ++i) {
    const PromptRecord& prompt = prompts.all[static_cast<std::size_t>(i)];
    print_aside(text("--- ", printable(prompt.place), '\n',
                     printable(tokenizer.decode({{.tokens = prompt.tokens}}).front()), '\n'));
  }
}

/// Returns the requests for the lines that `file` lacks. A line's number is that of its prompt times
/// `samples`, plus that of its sample. Neighbouring samples of a prompt make one request.
std::vector<megatrain::Prompt> requests_for_missing_lines(const Prompts& prompts, Index samples,
                                                          const GeneratedFile& file,
                                                          const Generator& generator) {
  std::vector<megatrain::Prompt> requests;
  for (Index line = 0; line < std::ssize(prompts.all) * samples; ++line) {
    if (file.has(line)) continue;
    const Index number = line / samples;
    const Index sample = line % samples;
    if (sample > 0 && !file.has(line - 1)) {
      ++requests.back().samples;
      continue;
    }
    requests.push_back(request_for(prompts.all[static_cast<std::size_t>(number)], number, 1,
                                   generator.settings().max_new_tokens, generator.model()));
    requests.back().first_sample = sample;
  }
  return requests;
}

/// Writes a line of JSON for each completion that `file` lacks.
Generated write_lines(Generator& generator, const Prompts& prompts, Index samples, GeneratedFile& file,
                      Console& console, StopRequest& stop) {
  calls::Generate call{.prompts = requests_for_missing_lines(prompts, samples, file, generator)};
  std::vector<Index> numbers;
  for (const megatrain::Prompt& request : call.prompts) numbers.push_back(*request.number);
  call.callbacks.fetch_pixels = pixels_of(prompts, numbers);
  call.callbacks.on_finish = [&](const megatrain::Completion& completion) {
    const Index number = numbers[static_cast<std::size_t>(completion.prompt)];
    const PromptRecord& prompt = prompts.all[static_cast<std::size_t>(number)];
    const std::string decoded = generator.tokenizer().decode({text_tokens_of(prompt, completion)}).front();
    if (!file.is_resumable()) console.clear_task();  // The line may be going to the same terminal.
    file.add(number * samples + completion.sample, completion_line(prompt, completion, decoded));
  };

  file.begin();
  if (file.is_resumable()) stop.expect_unsaved_work();
  Generated generated = generator.run(std::move(call), console, stop);
  file.finish();
  return generated;
}

/// Prints the first completion of one prompt while it grows, and any others once all have ended.
Generated print_texts(Generator& generator, const Prompts& prompts, Index samples, StopRequest& stop) {
  const PromptRecord& prompt = prompts.all.front();
  const auto print_heading = [&](Index sample) {
    if (samples > 1) print(text("--- sample ", sample + 1, '\n'));
  };
  StreamedText first(generator.tokenizer(), prompt, generator.settings().sampling.stop_tokens);
  calls::Generate call{
      .prompts = {request_for(prompt, 0, samples, generator.settings().max_new_tokens, generator.model())}};
  call.callbacks.fetch_pixels = pixels_of(prompts);
  call.callbacks.on_token = [&](const megatrain::Completion& growing) {
    if (growing.sample == 0) first.add(growing.tokens.back());
  };

  print_aside("\n");
  print_heading(0);
  Listener silent;  // The text is its own sign of progress.
  Generated generated = generator.run(std::move(call), silent, stop);
  first.finish();
  for (const megatrain::Completion& completion : generated.completions) {
    if (completion.sample == 0) continue;
    print_heading(completion.sample);
    print(as_shown(generator.tokenizer().decode({text_tokens_of(prompt, completion)}).front()) + '\n');
  }
  print_aside("\n");
  return generated;
}

void write_summary(const std::filesystem::path& path, Generator& generator, const Prompts& prompts,
                   const Generated& generated, double start_up_seconds) {
  GenerationCosts costs{.prompts = std::ssize(prompts.all),
                        .start_up_seconds = start_up_seconds,
                        .usage = generator.engine().run(calls::GetUsage{})};
  for (const PromptRecord& prompt : prompts.all) costs.prompt_tokens += std::ssize(prompt.tokens);
  std::filesystem::create_directories(std::filesystem::absolute(path).parent_path());
  OutputFile(path).write(generation_summary_json(generated, costs, generator.engine().forecast()));
}

/// Returns the exit status. `checkpoint` is the folder that the weights come from, and may be empty.
int answer_prompts(const Options& options, Generator& generator, const std::filesystem::path& checkpoint,
                   const Stopwatch& start_up, Console& console, StopRequest& stop) {
  // 1. Read all prompts, so that a bad one is refused before anything is generated.
  GeneratedFile file(options);
  PromptTokenizer& tokenizer = generator.tokenizer();
  const bool has_files = !options.data.names.empty();
  const Prompts prompts = read_given_prompts(options, tokenizer, console);
  generator.accept(prompts);
  const Index samples = options.prompt.samples;
  const PreparationOptions& preparation = options.data.preparation;
  if (preparation.show) show_first_prompts(prompts, preparation.show_count.value_or(3), tokenizer);
  print_aside(describe_prompts(prompts, std::ssize(prompts.all), samples) +
              describe_sampling(generator.settings()));
  if (has_files) tokenizer.warn_of_skipped_template(prompts);

  // 2. Find out how many lines are there already.
  const Index lines = std::ssize(prompts.all) * samples;
  const std::string& out = options.generated.file;
  file.expect(
      {.count = lines,
       .start_of =
           [&](Index line) { return start_of_line(prompts.all[static_cast<std::size_t>(line / samples)]); },
       .identity = [&] { return generator.identity(checkpoint); }});
  if (file.lines() == lines) {
    file.begin();
    file.finish();
    print_aside(field("finished", out + " is complete, so nothing is left to do"));
    return 0;
  }
  if (file.lines() > 0)
    print_aside(field("resume", text(grouped(file.lines()), " of ", counted(lines, "line"), " are there")));

  // 3. Plan, and load the weights.
  generator.start(generator.work_for(prompts, lines - file.lines()));
  const megatrain::Forecast& forecast = generator.engine().forecast();
  const double start_up_seconds = start_up.seconds();
  print_aside(describe_plan(generator.workload(), forecast, MemoryDetail::totals) +
              field("start-up", duration(start_up_seconds)));

  // 4. Generate.
  const bool prints_text = !has_files && out.empty() && !options.output.json;
  const Generated generated = prints_text ? print_texts(generator, prompts, samples, stop)
                                          : write_lines(generator, prompts, samples, file, console, stop);
  print_aside(describe_generated(generated) + describe_cuts(generated, generator.settings().max_new_tokens));
  if (!generated.is_whole()) {
    print_aside(
        field("stopped", text("with ", grouped(file.lines()), " of ", counted(lines, "line"),
                              file.is_resumable() ? "; the same command with --resume goes on" : "")));
    return 128 + stop.cause();  // As in a shell, a signal gives 128 plus its number.
  }
  if (!out.empty()) print_aside(field("output", text(out, ", ", counted(lines, "line"))));
  if (!options.generated.summary.empty())
    write_summary(options.generated.summary, generator, prompts, generated, start_up_seconds);
  return 0;
}

}  // namespace

int generate(const Options& options, Console& console, StopRequest& stop) {
  const Stopwatch start_up;
  refuse_writing_over_data(options);
  const ModelRequest request = request_model(options, ModelUse::inference);
  int status = 0;
  const auto generate_with = [&](const megatrain::Checkpoint* checkpoint) {
    Generator generator(options, open_workload(options, request, checkpoint, console, stop), console);
    print_aside(describe_workload(generator.workload()));
    if (!has_given_prompts(options)) {
      hold_chat(generator, options.prompt, stop);
    } else {
      const std::filesystem::path saved =
          checkpoint != nullptr ? checkpoint->path() : std::filesystem::path();
      status = answer_prompts(options, generator, saved, start_up, console, stop);
    }
  };
  const auto with_checkpoint = [&](const megatrain::Checkpoint& checkpoint) { generate_with(&checkpoint); };
  const bool was_checkpoint =
      !request.source.from_scratch && use_checkpoint(request.source.name, with_checkpoint);
  if (!was_checkpoint) generate_with(nullptr);
  return status;
}

}  // namespace command
