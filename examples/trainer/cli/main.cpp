// The megatrain command. See docs/command.md.
#include <csignal>
#include <exception>
#include <iostream>

#include "cli/launcher/launcher.hpp"
#include "cli/process/signals.hpp"
#include "cli/reports/failure.hpp"
#include "cli/verbs/verbs.hpp"
#include "training/options/options.hpp"
#include "training/ranks/orders.hpp"
#include "training/team/team.hpp"

namespace {

int run(int argc, const char* const* argv) {
  using command::Verb;
  command::join_team();
  if (command::follows()) return command::follow_orders(argc, argv);
  const auto options = command::parse_options(argc, argv);
  if (!options) return 0;
  // The others print their result, and have no work to lose.
  if (options->verb == Verb::train || options->verb == Verb::export_checkpoint)
    command::survive_closed_pipes();
  if (command::team() == nullptr && options->gpus > 1 && options->verb != Verb::plan)
    return command::launch_ranks(*options->gpus, {argv + 1, argv + argc});
  if (options->verb == Verb::train) return command::train(*options);
  if (options->verb == Verb::eval) command::eval(*options);
  if (options->verb == Verb::plan) command::plan(*options);
  if (options->verb == Verb::export_checkpoint) command::export_checkpoint(*options);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file sizes then fails the write, and the error names the path.
  int status = 0;
  try {
    status = run(argc, argv);
    if (status == 0 && !command::follows() && !std::cout.flush() && !command::pipe_was_closed())
      throw megatrain::IoError("cannot write to standard output");
  } catch (const std::exception&) {
    if (command::follows()) command::fail_team();
    status = command::report_failure();
  }
  command::end_orders();
  command::leave_team();
  return status;
}
