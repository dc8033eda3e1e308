// The megatrain command. See docs/command.md.
#include <exception>
#include <iostream>
#include <new>

#include "megatrain/models/presets.hpp"
#include "options.hpp"
#include "text.hpp"
#include "verbs.hpp"

namespace {

int fail(int status, const char* message) {
  std::cout.flush();
  std::cerr << "megatrain: error: " << message << '\n';
  return status;
}

void run(int argc, const char* const* argv) {
  const auto options = command::parse_options(argc, argv, megatrain::preset_names());
  if (!options) return;
  switch (options->verb) {
    case command::Verb::train:
      return command::train(*options);
    case command::Verb::eval:
      return command::eval(*options);
    case command::Verb::plan:
      return command::plan(*options);
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run(argc, argv);
    return std::cout.flush() ? 0 : fail(1, "cannot write to standard output");
  } catch (const command::UsageError& error) {
    return fail(2, error.what());
  } catch (const megatrain::OutOfMemory& error) {
    return fail(3, error.what());
  } catch (const std::bad_alloc&) {
    return fail(3, "the system refused more memory; lower --batch-size, --seq-len or --host-memory");
  } catch (const megatrain::NumericError& error) {
    return fail(4, error.what());
  } catch (const std::exception& error) {
    return fail(1, error.what());
  }
}
