// The megatrain command, whose manual is docs/command.md. A process of it plays one of three roles:
//
//     it runs the verb        when it is alone, or is rank 0 of a team
//     it follows rank 0       when it is any other rank
//     it launches the ranks   when it is alone, and --gpus asks for several
#include <csignal>
#include <exception>
#include <filesystem>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "app/options/command_line.hpp"
#include "app/reports/failure.hpp"
#include "app/verbs/verbs.hpp"
#include "cli/launcher/launcher.hpp"
#include "cli/launcher/rank_process.hpp"
#include "cli/process/signals.hpp"
#include "training/ranks/orders.hpp"
#include "training/run/open_workload.hpp"
#include "training/support/open_files.hpp"
#include "training/support/suggested_commands.hpp"
#include "training/team/team.hpp"

namespace command {
namespace {

/// Runs the verb, or has ranks run it, and returns the exit status.
int run_command_line(int argc, const char* const* argv, StopRequest& stop) {
  const std::optional<Command> parsed = parse_command(argc, argv);
  if (!parsed) return 0;  // The parser has answered --help or --version.

  // A closed pipe must not cut short the work on files. All other work only prints its result.
  const bool writes_files = parsed->verb == Verb::train || parsed->verb == Verb::export_model ||
                            (parsed->verb == Verb::generate && !parsed->options.generated.file.empty());
  if (writes_files) survive_closed_pipes();

  // `plan` predicts what several GPUs would do, and needs no ranks for that.
  const Index gpus = parsed->options.machine.gpus.value_or(1);
  if (team() == nullptr && gpus > 1 && parsed->verb != Verb::plan)
    return launch_ranks(gpus, std::vector<std::string>(argv + 1, argv + argc));
  return run_verb(*parsed, stop);
}

/// The part of a process that is alone, or of rank 0. It reports any failure, and returns the exit status.
int act_as_leader(int argc, const char* const* argv) {
  SignalStop stop(team() == nullptr ? StopNotice::at_once : StopNotice::sigterm_when_confirmed);
  int status = 0;
  try {
    status = run_command_line(argc, argv, stop);
    if (status == 0 && !std::cout.flush() && !pipe_was_closed())
      throw megatrain::IoError("cannot write to standard output");
  } catch (const std::exception&) {
    status = report_failure();
  }
  end_orders(stop);
  return status;
}

/// The part of any other rank. A failure here ends the whole team.
void act_as_follower(int argc, const char* const* argv) {
  // A follower parses its command line only when rank 0 has found no fault in its own, so a mistake is told
  // once.
  const auto open = [&](const std::filesystem::path& checkpoint) {
    const std::optional<Command> parsed = parse_command(argc, argv);
    if (!parsed)
      throw megatrain::InvalidArgument("it was given --help or --version; give all ranks the same options");
    return open_follower(parsed->options, model_use(parsed->verb), checkpoint);
  };
  SignalStop stop(StopNotice::never);
  try {
    std::optional<FollowerSetup> setup;
    follow_orders(open, setup, stop);
  } catch (const std::exception&) {
    fail_team();
  }
}

}  // namespace
}  // namespace command

int main(int argc, char** argv) {
  command::set_program_name(argv[0]);
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file sizes then fails the write, and the error names the path.
  command::allow_many_open_files();
  try {
    command::join_as_rank();
  } catch (const std::exception&) {
    if (command::follows()) command::fail_team();
    return command::report_failure();
  }

  int status = 0;
  if (command::follows()) {
    command::act_as_follower(argc, argv);
  } else {
    status = command::act_as_leader(argc, argv);
  }
  command::leave_team();
  return status;
}
