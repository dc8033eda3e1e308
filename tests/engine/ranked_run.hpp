// Runs a few steps on several ranks, which are threads.
#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "engine/fixtures.hpp"
#include "support/thread_ranks.hpp"

namespace megatrain::test {

/// One rank's trainer, for batches like `batch`.
template <Scalar T = float>
struct RankTrainer {
  RankTrainer(ThreadRanks& ranks, const LanguageModel& model, const TrainerOptions& options,
              const Batch& batch, const AnyOptimizer& optimizer = test_adamw)
      : trainer(*backend, model, optimizer, completed(options, batch), ranks) {}

  static TrainerOptions completed(TrainerOptions options, const Batch& batch) {
    options.batch_size = batch.sequences;
    options.seq_len = batch.length;
    options.threads = 1;
    options.disk = std::filesystem::temp_directory_path();
    return options;
  }

  /// Empty but on rank 0.
  Tensors weights() {
    Tensors all;
    const ParameterStore& store = trainer.parameters();
    store.on_first_rank([&] { all = weights_of(store); });
    return all;
  }

  std::unique_ptr<TestBackend> backend = make_test_backend();
  MixedTrainer<T> trainer;
};

template <Scalar T = float>
Run ranked_run(int size, const LanguageModel& model, const TrainerOptions& options,
               const std::vector<Batch>& batches, const AnyOptimizer& optimizer = test_adamw) {
  const auto runs = on_ranks(size, [&](ThreadRanks& ranks) {
    RankTrainer<T> own(ranks, model, options, batches[0], optimizer);
    Run run{.losses = {}, .norms = {}, .before = own.weights(), .after = {}};
    for (const Batch& batch : batches) {
      const StepResult result = own.trainer.step(batch, test_rate);
      run.losses.push_back(result.loss);
      run.norms.push_back(result.grad_norm);
    }
    run.after = own.weights();
    return run;
  });
  for (const Run& run : runs) CHECK((run.losses == runs[0].losses && run.norms == runs[0].norms));
  return runs[0];
}

}  // namespace megatrain::test
