// A small model with every kind of layer, batches for it, and a way to compare whole runs.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "megatrain/megatrain.hpp"
#include "support/backend.hpp"
#include "support/numbers.hpp"
#include "support/trainer.hpp"

namespace megatrain::test {

/// A `TestTrainer` with a single optimizer.
template <Scalar T>
struct MixedTrainer : TestTrainer<T> {
  MixedTrainer(TestBackend& backend, const LanguageModel& model, const AnyOptimizer& optimizer,
               const TrainerOptions& options, AnyCollective<TestBackend::Stream> collective = {})
      : TestTrainer<T>(backend, model, Optimizers{optimizer}, options, std::move(collective)) {}
};

inline constexpr Index mixed_vocabulary = 131;
inline constexpr Index mixed_tiles = 7;

/// Its tiles are the table, learnt positions, a block of GPT-2, three blocks of Llama, and the head.
inline LanguageModel mixed_model(bool tied) {
  constexpr Index width = 18;
  constexpr float deviation = 0.2F;
  const GptBlock gpt{width, 3, 25, 1e-5F, deviation, deviation};
  const LlamaBlock llama{.width = width,
                         .attention = {.heads = 4, .kv_heads = 2, .head_size = 6},
                         .mlp_width = 21,
                         .qkv_bias = true,
                         .qk_norm = tied,
                         .init_deviation = deviation,
                         .output_init_deviation = deviation};
  return {TokenEmbedding{.vocabulary = mixed_vocabulary, .width = width, .init_deviation = deviation},
          LossHead{.vocabulary = mixed_vocabulary,
                   .width = width,
                   .tied = tied,
                   .init_deviation = deviation,
                   .chunk_tokens = 16},
          repeat("positions.", PositionEmbedding{128, width, deviation}, 1),
          Stack<AnyBlock>{"layers.{}.", {gpt.block(), llama.block(), llama.block(), llama.block()}}};
}

/// Its last two layers have experts: more segments than their ring has slots, and sinks. The last has all
/// that a block can have besides.
inline LanguageModel mixture_model(bool tied) {
  LanguageModel model = mixed_model(tied);
  std::vector<AnyBlock>& blocks = blocks_of(model);
  const AnyBlock dense = blocks.back();
  const Index width = model.width();
  const Init init = Init::normal(0.2F);
  SparseBlock block{.before_mixer = dense.before_mixer,
                    .mixer = std::get<Attention>(dense.mixer),
                    .before_feed_forward = dense.before_feed_forward};
  block.mixer.sinks = "sinks";
  block.feed_forward = {.router = {width, {{"router", 6}}, true, Init::normal(1)},
                        .expert = {.up = {width, {{"gate", 5}, {"up", 5}}, true, init},
                                   .down = {5, {{"down", width}}, true, init}},
                        .segment_parameters = 1,
                        .batch_rows = 19};
  SparseBlock last = block;
  last.after_mixer = {"after_mixer", width};
  last.after_feed_forward = {"after_experts", width};
  last.feed_forward.shared = std::get<Mlp>(dense.feed_forward);
  last.feed_forward.segment_parameters = MiB;
  last.feed_forward.batch_rows = 64;
  blocks[2] = block;
  blocks[3] = last;
  return model;
}

/// The experts of block 2 or 3 of a `mixture_model`.
inline Experts& experts_of(LanguageModel& model, std::size_t block) {
  return std::get<Experts>(blocks_of(model).at(block).feed_forward);
}

/// With so large an epsilon, the size of a gradient shows in the update, and noise around zero does not.
inline constexpr AdamW test_adamw{.beta1 = 0.8, .beta2 = 0.9, .epsilon = 1e-2, .weight_decay = 0.1};
inline constexpr double test_rate = 0.02;

/// Packed samples of random lengths. A third of the tokens have no target, and most ids do not occur.
inline Batch random_batch(Index sequences, Index length, std::uint64_t seed) {
  const Index size = sequences * length;
  Batch batch{sequences, length, random_tokens(size, mixed_vocabulary, seed),
              random_tokens(size, mixed_vocabulary, seed + 1000)};
  const Random random = Random(seed).fork("samples");
  for (Index i = 0; i < size; ++i) {
    const bool starts = i % length == 0 || random.below(2 * i, 6) == 0;
    batch.positions.push_back(starts ? 0 : batch.positions.back() + 1);
    if (i > 0 && random.below(2 * i + 1, 3) == 0) view_of(batch.targets)[i] = no_target;
  }
  return batch;
}

inline std::vector<Batch> random_batches(Index sequences, Index length) {
  return {random_batch(sequences, length, 1), random_batch(sequences, length, 2),
          random_batch(sequences, length, 3)};
}

/// The sanitizers are several times slower, so CI gives them half of the random plans.
constexpr int trials(int all) {
#ifdef MEGATRAIN_TEST_HALF_THE_PLANS
  all = (all + 1) / 2;
#endif
  return all;
}

inline Plan random_plan(const Random& random, Index batch_size) {
  Index draws = 0;
  const auto below = [&](Index bound) { return random.below(draws++, bound); };
  Plan plan{.micro_batch = 1 + below(batch_size), .ring_depth = 1 + static_cast<int>(below(3))};
  plan.waves = 1 + below(detail::ceil_div(batch_size, plan.micro_batch));
  plan.holds = random.fork("holds").below(0, 3) == 0;
  plan.segment_slots = static_cast<int>(random.fork("segment slots").below(0, 8));
  plan.ample_scratch = random.fork("ample scratch").below(0, 2) == 0;
  for (Index i = 0; i < mixed_tiles; ++i) {
    plan.tiles.push_back({static_cast<Tier>(below(4) % 3), static_cast<UpdateSite>(below(3)),
                          static_cast<int>(below(5)), below(2) == 0 ? Tier::device : Tier::host});
    plan.tiles.back().resident_segments =
        static_cast<int>(random.fork("segments").below(i, 8)) / 2 * (i > 3 ? 1 : 0);
  }
  return plan;
}

using Tensors = std::map<std::string, std::vector<float>>;

inline Tensors weights_of(const ParameterStore& store) {
  Tensors tensors;
  for (const Param& tensor : store.tensors()) tensors[tensor.name] = store.read(tensor.name);
  return tensors;
}

/// What a few steps gave.
struct Run {
  std::vector<double> losses, norms;
  Tensors before, after;

  [[nodiscard]] std::vector<double> change(const std::string& name) const {
    std::vector<double> change(after.at(name).begin(), after.at(name).end());
    const std::vector<float>& start = before.at(name);
    for (std::size_t i = 0; i < change.size(); ++i) change[i] -= start[i];
    return change;
  }
};

template <Scalar T>
Run run_with(const LanguageModel& model, TrainerOptions options, const std::vector<Batch>& batches,
             const Optimizers& optimizers) {
  const auto backend = make_test_backend();
  options.batch_size = batches[0].sequences;
  options.seq_len = batches[0].length;
  if (options.threads == 0) options.threads = 2;
  if (options.plan) options.disk = std::filesystem::temp_directory_path();
  TestTrainer<T> trainer(*backend, model, optimizers, options);
  Run run{.losses = {}, .norms = {}, .before = weights_of(trainer.parameters()), .after = {}};
  for (const Batch& batch : batches) {
    const StepResult result = trainer.step(batch, test_rate);
    run.losses.push_back(result.loss);
    run.norms.push_back(result.grad_norm);
  }
  run.after = weights_of(trainer.parameters());
  return run;
}

template <Scalar T = float>
Run streamed_run(const LanguageModel& model, const TrainerOptions& options, const std::vector<Batch>& batches,
                 const AnyOptimizer& optimizer = test_adamw) {
  return run_with<T>(model, options, batches, {optimizer});
}

/// Losses and norms within `tolerance`, and each tensor's change within ten times that.
inline void check_same_run(const Run& run, const Run& expected, double tolerance = 2e-5) {
  CHECK(relative_error(run.losses, expected.losses) <= tolerance);
  CHECK(relative_error(run.norms, expected.norms) <= tolerance);
  REQUIRE(run.after.size() == expected.after.size());
  for (const auto& entry : expected.after) {
    const std::string& name = entry.first;
    CAPTURE(name);
    CHECK(relative_error(run.change(name), expected.change(name)) <= 10 * tolerance);
  }
}

}  // namespace megatrain::test
