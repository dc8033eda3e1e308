// The one type of trainer that the tests use for language models. It is the command's own type, and it is
// compiled once for each backend and scalar type: by the command where the tests link that, and otherwise by
// trainer.cpp.
#pragma once

#include <utility>
#include <variant>
#include <vector>

#include "megatrain/megatrain.hpp"
#include "megatrain/models/language_model.hpp"
#include "support/test_backend.hpp"

namespace megatrain::test {

using AnyOptimizer = std::variant<Frozen, AdamW, AdamWBf16, Adafactor, Muon>;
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
