// The megatrain command. See docs/command.md.
#include <csignal>
#include <exception>
#include <iostream>
#include <new>
#include <system_error>

#include "options/options.hpp"
#include "reports/text.hpp"
#include "run/signals.hpp"
#include "verbs/verbs.hpp"

namespace {

int fail(int status, const char* message) {
  std::cout.flush();
  std::cerr << "megatrain: error: " << message << '\n';
  return status;
}

int run(int argc, const char* const* argv) {
  const auto options = command::parse_options(argc, argv);
  if (!options) return 0;
  // The others print their result, and have no work to lose.
  if (options->verb == command::Verb::train || options->verb == command::Verb::export_checkpoint)
    command::survive_closed_pipes();
  if (options->verb == command::Verb::train) return command::train(*options);
  if (options->verb == command::Verb::eval) command::eval(*options);
  if (options->verb == command::Verb::plan) command::plan(*options);
  if (options->verb == command::Verb::export_checkpoint) command::export_checkpoint(*options);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file sizes then fails the write, and the error names the path.
  try {
    const int status = run(argc, argv);
    return status != 0 || std::cout.flush() || command::pipe_was_closed()
               ? status
               : fail(1, "cannot write to standard output");
  } catch (const command::UsageError& error) {
    return fail(2, error.what());
  } catch (const megatrain::OutOfMemory& error) {
    return fail(3, error.what());
  } catch (const std::bad_alloc&) {
    return fail(3, "the system refused more memory; lower --batch-size, --seq-len or --host-memory");
  } catch (const megatrain::NumericError& error) {
    return fail(4, error.what());
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::resource_unavailable_try_again) return fail(1, error.what());
    return fail(1,
                "the system refuses to start more threads; lower --threads, or raise its limits (ulimit -u "
                "and -v, or a container's pids limit)");
  } catch (const std::exception& error) {
    return fail(1, error.what());
  }
}
