// The one type of trainer that the tests use for language models. It is the command's own type, and it is
// compiled once for each backend and scalar type: by the command where the tests link that, and otherwise by
// trainer.cpp.
#pragma once

#include <vector>

#include "megatrain/megatrain.hpp"
#include "megatrain/models/language_model.hpp"
#include "support/test_backend.hpp"
#include "training/engine/engine_options.hpp"

namespace megatrain::test {

using AnyOptimizer = command::Optimizer;
using Optimizers = std::vector<AnyOptimizer>;

template <Scalar T>
using TestTrainer = Trainer<TestBackend, LanguageModel, Optimizers, T>;

/// The passes beneath a `TestTrainer`.
template <Scalar T>
using TestPasses = StreamedPasses<TestBackend, Optimizers, T>;

}  // namespace megatrain::test

namespace megatrain {

extern template class Trainer<test::TestBackend, LanguageModel, test::Optimizers, float>;
extern template class Trainer<test::TestBackend, LanguageModel, test::Optimizers, bf16>;

}  // namespace megatrain
