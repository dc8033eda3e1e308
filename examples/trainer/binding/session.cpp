#include "binding/session.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <exception>
#include <filesystem>
#include <optional>
#include <string_view>
#include <utility>

#include "app/folder/export_lock.hpp"
#include "app/folder/ownership.hpp"
#include "app/options/command_line.hpp"
#include "app/reports/failure.hpp"
#include "app/reports/metrics.hpp"
#include "app/reports/run_report.hpp"
#include "app/verbs/verbs.hpp"
#include "binding/host_console.hpp"
#include "binding/requests.hpp"
#include "training/generation/completion_line.hpp"
#include "training/ranks/orders.hpp"
#include "training/run/open_workload.hpp"
#include "training/run/sample_trainer.hpp"
#include "training/support/files.hpp"
#include "training/support/open_files.hpp"
#include "training/support/python_programs.hpp"
#include "training/team/team.hpp"

namespace command {
namespace {

Command parse_keywords(const char* verb, const Words& options) {
  std::vector<const char*> words{"megatrain", verb};
  for (const std::string& option : options) words.push_back(option.c_str());
  const std::optional<Command> parsed = parse_command(static_cast<int>(words.size()), words.data());
  if (!parsed) throw UsageError("--help is not an option in Python");
  return *parsed;
}

/// The command starts itself again for each GPU, which an interpreter cannot do with its user's program.
void require_started_ranks(const Options& options) {
  const Index gpus = options.machine.gpus.value_or(1);
  if (gpus == 1 || team() != nullptr) return;
  throw UsageError(text("--gpus ", gpus, " needs a process for each GPU; start this program with mpirun -np ",
                        gpus, " python PROGRAM.py"));
}

bool is_option_of_trainer(const Option& option) {
  constexpr std::array<std::string_view, 4> loop_headings{"Data", "Training", "Output", "Checkpoints"};
  constexpr std::array<std::string_view, 11> taken_from_those{
      "seq-len", "batch-size",   "lr",   "optimizer",   "beta1", "beta2",
      "eps",     "weight-decay", "clip", "router-loss", "export"};
  constexpr std::array<std::string_view, 10> for_files_and_plans{
      "no-merge", "format", "encoding", "delimiter",    "quotes",
      "show",     "gpu",    "machines", "interconnect", "network"};
  if (std::ranges::count(taken_from_those, option.name) > 0) return true;
  return std::ranges::count(loop_headings, option.heading) == 0 &&
         std::ranges::count(for_files_and_plans, option.name) == 0;
}

/// A trainer's options are among those of `plan`, which needs no data either. Any that would have no effect
/// is refused.
Options parse_trainer_options(const Words& words) {
  Command given = parse_keywords("plan", words);
  Command usual{.verb = Verb::plan};
  // A trainer asks its teacher itself. All other objectives are in what the loop brings.
  const ObjectiveOptions& objective = given.options.objective;
  if (objective.distill.on_policy) {
    throw UsageError(
        "a Trainer takes no --on-policy; call its generate, and take a step on those answers, or call "
        "megatrain.train");
  }
  if (objective.kind == ObjectiveKind::distill) usual.options.objective.kind = objective.kind;
  const OptionSet given_set = declare_options(given);
  const OptionSet usual_set = declare_options(usual);
  for (std::size_t number = 0; number < given_set.all().size(); ++number) {
    const Option& option = given_set.all()[number];
    if (is_option_of_trainer(option) || option.values() == usual_set.all()[number].values()) continue;
    throw UsageError(
        text("a Trainer takes no --", option.name,
             ", since your own loop brings the records and decides what to do with them; leave it out, "
             "or call megatrain.train"));
  }
  require_started_ranks(given.options);
  return given.options;
}

Words names_of_options(bool (*is_wanted)(const Option&)) {
  Words names;
  for (const Verb verb : {Verb::plan, Verb::generate}) {
    Command command{.verb = verb, .options = {.only_generates = verb == Verb::generate}};
    const OptionSet set = declare_options(command);
    for (const Option& option : set.all()) {
      if (is_wanted(option)) names.push_back(option.name);
    }
  }
  return names;
}

Redirection::Sink sink_of(Host& host) {
  return [&host](Output output, const std::string& lines) { host.write(lines, output == Output::errors); };
}

}  // namespace

void open_session(const Words& python_launcher) {
  set_python_launcher(python_launcher);
  allow_many_open_files();
  join_team(report_failure);
}

void close_session() { leave_team(); }

int own_rank() { return team() == nullptr ? 0 : team()->rank(); }

int number_of_ranks() { return team() == nullptr ? 1 : team()->size(); }

std::vector<std::string> gather_from_ranks(const std::string& message) {
  return team() == nullptr ? std::vector{message} : team()->exchange(message);
}

Words flag_names() {
  return names_of_options([](const Option& option) { return option.flag != nullptr; });
}

Words list_names() {
  return names_of_options([](const Option& option) { return option.is_list; });
}

std::string train_for_host(const Words& options, Host& host) {
  const Redirection redirection(sink_of(host));
  Command command = parse_keywords("train", options);
  ObjectiveOptions& objective = command.options.objective;
  const auto is_hosts_own = [](const std::string& reward) { return reward.starts_with(reward_of_caller); };
  if (std::ranges::any_of(objective.grpo.rewards, is_hosts_own))
    objective.ask_caller = [&host](const std::string& request) { return host.ask_rewards(request); };
  require_started_ranks(command.options);
  HostStop stop(host);
  HostConsole console(host, stop);
  return train(command.options, console, stop).folder;
}

std::string plan_for_host(const Words& options, Host& host) {
  const Redirection redirection(sink_of(host));
  HostStop stop(host);
  HostConsole console(host, stop);
  return plan_as_json(parse_keywords("plan", options).options, console, stop);
}

std::string generate_for_host(const Words& options, Host& host) {
  std::string answers;
  const Redirection redirection([&](Output output, const std::string& lines) {
    if (output == Output::standard) {
      answers += lines;
    } else {
      host.write(lines, /*is_aside=*/lines.starts_with("megatrain: "));
    }
  });
  const Command command = parse_keywords("generate", options);
  require_started_ranks(command.options);
  HostStop stop(host);
  HostConsole console(host, stop);
  if (generate(command.options, console, stop) != 0) throw Interrupted();
  return answers;
}

struct HostTrainer::State {
  State(const Words& words, Host& host)
      : sink(sink_of(host)),
        options(parse_trainer_options(words)),
        stop(host),
        console(host, stop),
        trainer(options, console, stop) {}

  Redirection::Sink sink;
  Options options;
  HostStop stop;
  HostConsole console;
  SampleTrainer trainer;
};

HostTrainer::HostTrainer(const Words& options, Host& host) {
  const Redirection redirection(sink_of(host));
  state_ = std::make_unique<State>(options, host);
  print(describe_workload(state_->trainer.workload()) + describe_batch(state_->trainer.workload()));
}

HostTrainer::~HostTrainer() = default;

TrainerFacts HostTrainer::facts() const {
  const Options& options = state_->options;
  const Workload& workload = state_->trainer.workload();
  const ModelSource& model = *workload.model;
  // A model whose tokens are bytes may have a tokenizer too, which records other than plain texts need.
  const bool has_tokenizer =
      model.tokenizes() ||
      (!model.folder().empty() && std::filesystem::exists(model.folder() / "tokenizer.json"));
  return {.name = last_name(std::filesystem::absolute(options.model.name + options.model.preset)),
          .tokenizer_folder = has_tokenizer ? std::filesystem::absolute(model.folder()).string() : "",
          .prepare_arguments = prepare_arguments(options.data.preparation).deciding,
          .vocabulary = model.shape().vocabulary,
          .seq_len = workload.batch.seq_len,
          .batch_size = workload.batch.batch_size,
          .cuts_samples = options.batch.seq_len.has_value(),
          .has_adapters = model.has_adapters(),
          .exports = options.exports.type != ExportType::none,
          .learning_rate = state_->trainer.usual_learning_rate()};
}

std::string HostTrainer::step(const std::vector<TokenSample>& samples, const std::string& notes,
                              double learning_rate, const SampleObjective& objective) {
  const Redirection redirection(state_->sink);
  const StepRecord record = state_->trainer.step(samples, read_sample_notes(notes), learning_rate, objective);
  warn_if_incomplete(record);
  return metrics_json(record);
}

std::vector<float> HostTrainer::log_probabilities(const std::vector<TokenSample>& samples,
                                                  const std::string& notes) {
  const Redirection redirection(state_->sink);
  std::optional<std::vector<float>> values =
      state_->trainer.log_probabilities(samples, read_sample_notes(notes));
  if (!values) throw Interrupted();
  return std::move(*values);
}

std::string HostTrainer::generate(const std::string& request, PromptImages images) {
  const Redirection redirection(state_->sink);
  const GenerateRequest given = read_generate_request(request, images);
  const Generated generated = state_->trainer.generate(given.prompts, given.answers, std::move(images));
  if (!generated.is_whole()) throw Interrupted();
  Words objects;
  for (const megatrain::Completion& completion : generated.completions)
    objects.push_back(text(R"({"prompt": )", completion.prompt, ", ", token_fields_of(completion), '}'));
  return '[' + join(objects, ", ") + ']';
}

void HostTrainer::export_to(const std::string& folder, bool merges, bool overwrites) {
  const Redirection redirection(state_->sink);
  const std::filesystem::path out = expand_home(folder);
  const Export format = state_->trainer.prepare_export(merges ? ExportKind::model : ExportKind::adapter);
  refuse_folder_in_checkpoint(out);
  refuse_replacing_base(*state_->trainer.workload().model, out);

  const ExportLock lock(out);
  if (lock.held())
    Export::remove_leftovers(out);  // This may put an earlier model back, so the checks follow it.
  refuse_foreign_model(out, format.files());
  if (!overwrites)
    refuse_earlier_export(out, format.form().kind, "choose another folder, or add overwrite=True");
  state_->trainer.export_to(format, out);
}

void release_followers(Host& host) {
  HostStop stop(host);
  end_orders(stop);
}

struct Follower::State {
  State(Words words, std::string name, Host& host)
      : options(std::move(words)), verb(std::move(name)), stop(host) {}

  Words options;
  std::string verb;
  HostStop stop;
  std::optional<FollowerSetup> setup;
};

Follower::Follower(Words options, std::string verb, Host& host)
    : state_(std::make_unique<State>(std::move(options), std::move(verb), host)) {}

Follower::~Follower() = default;

void Follower::follow() {
  // The options are parsed only when rank 0 has found no fault in its own. Those of `plan` include all
  // that a run or a trainer takes.
  const auto open = [this](const std::filesystem::path& checkpoint) {
    if (state_->verb == "generate")
      return open_follower(parse_keywords("generate", state_->options).options, ModelUse::inference,
                           checkpoint);
    const ModelUse use = state_->verb == "plan" ? ModelUse::planning : ModelUse::training;
    return open_follower(parse_keywords("plan", state_->options).options, use, checkpoint);
  };
  try {
    follow_orders(open, state_->setup, state_->stop);
  } catch (const std::exception&) {
    fail_team();
  }
}

}  // namespace command
