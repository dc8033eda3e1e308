// Compiles the tests' trainers, in a build that does not take them from the command.
#include "support/trainer.hpp"

namespace megatrain {

template class Trainer<test::TestBackend, LanguageModel, test::Optimizers, float>;
template class Trainer<test::TestBackend, LanguageModel, test::Optimizers, bf16>;

}  // namespace megatrain
