#include "app/verbs/verbs.hpp"

namespace command {

int run_verb(const Command& command, StopRequest& stop) {
  switch (command.verb) {
    case Verb::train: {
      Console console;
      return train(command.options, console, stop).status;
    }
    case Verb::eval:
      eval(command.options, stop);
      break;
    case Verb::generate: {
      Console console;
      return generate(command.options, console, stop);
    }
    case Verb::plan:
      plan(command.options, stop);
      break;
    case Verb::export_model:
      export_model(command.options);
      break;
  }
  return 0;
}

}  // namespace command
