// Several ranks give one rank's results, each with a share of the state and of the work.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <limits>
#include <string>
#include <vector>

#include "engine/plain_loop.hpp"
#include "engine/tower_fixtures.hpp"
#include "megatrain/io/checkpoints/checkpoint_folder.hpp"
#include "support/temp_dir.hpp"
#include "support/thread_ranks.hpp"

namespace megatrain::test {
namespace {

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

TEST_CASE("ranks give one rank's result on images, although some have none") {
  const std::vector<Batch> batches = batches_with_images();
  for (const int ranks : {2, 3}) {
    CAPTURE(ranks);
    const LanguageModel model =
        with_tuning(with_tower(mixed_model(true)), tower_tunings().at(ranks == 2 ? 0 : 1));
    const TrainerOptions options{.plan = random_plan_with_tower(Random(0).fork(ranks), 2)};
    check_same_run(ranked_run(ranks, model, options, batches), streamed_run(model, {}, batches));
  }
}

TEST_CASE("2, 3 and 4 ranks give the plain loop's result in every random placement") {
  const std::vector<Tuning> tunings{
      {},
      {.freeze = {"*c_attn.bias"}},
      {.lora = Lora{2, 4, {"gate_up_proj", "q_proj"}}, .unfreeze = {"*.3.down.*"}}};
  const std::vector<Batch> batches{random_batch(5, 7, 1), random_batch(2, 7, 2), random_batch(4, 7, 3)};
  std::uint64_t seed = 500;
  for (const Tuning& tuning : tunings) {
    for (const double clip : {0.0, 0.05}) {
      const bool per_tensor = &tuning == &tunings[1];
      LanguageModel model = mixture_model((clip > 0) != per_tensor);
      model.tuning = tuning;
      const AnyOptimizer optimizer = per_tensor ? AnyOptimizer(Adafactor{.weight_decay = 0.1}) : test_adamw;
      const Run expected = plain_run(model, clip, batches, optimizer);
      for (int size = 2; size <= 4; ++size, ++seed) {
        INFO("seed ", seed, " on ", size, " ranks");
        Plan plan = random_plan(Random(seed), detail::ceil_div(5, size));
        if (size == 3) plan.waves = 1;
        if (per_tensor) plan.tiles[0].tier = Tier::device;
        check_same_run(ranked_run(size, model, {.clip = clip, .plan = plan}, batches, optimizer), expected,
                       per_tensor ? 1e-4 : 2e-5);
      }
    }
  }
}

TEST_CASE("ranks train token rows as the plain loop does") {
  const auto batches = random_batches(3, 7);
  const std::vector<Token> ids{batches[0].tokens[20], batches[0].targets[0]};
  std::uint64_t seed = 600;
  for (const bool tied : {false, true}) {
    LanguageModel model = mixed_model(tied);
    model.tuning = {.lora = Lora{2, 4, {"q_proj"}}, .token_rows = {.embedding = ids, .head = ids}};
    for (const bool per_tensor : {false, true}) {
      ++seed;
      CAPTURE(seed);
      const double clip = tied == per_tensor ? 0 : 0.05;
      const AnyOptimizer optimizer = per_tensor ? AnyOptimizer(Adafactor{.weight_decay = 0.1}) : test_adamw;
      Plan plan = random_plan(Random(seed), 2);
      plan.tiles[0].tier = per_tensor ? Tier::device : Tier::host;
      check_same_run(ranked_run(2, model, {.clip = clip, .plan = plan}, batches, optimizer),
                     plain_run(model, clip, batches, optimizer), per_tensor ? 1e-4 : 2e-5);
    }
  }
}

TEST_CASE("ranks add up their correct tokens") {
  const auto counts = on_ranks(2, [&](ThreadRanks& ranks) {
    // Each of the three rows has one target, which is right. The second rank has a row of filler too.
    Batch batch{3, 2, {7, 7, 8, 8, 9, 9}, std::vector(6, no_target)};
    RankTrainer<> own(ranks, mixed_model(false), {}, batch);
    for (std::size_t i = 0; i < 6; i += 2) {
      const std::vector<float> logits = own.trainer.predict({batch.tokens[i]});
      batch.targets[i] = static_cast<Token>(std::ranges::max_element(logits) - logits.begin());
    }
    return own.trainer.evaluate(batch).correct;
  });
  CHECK(counts == std::vector<Index>{3, 3});
}

TEST_CASE("ranks balance their experts by the load of all, in which filler does not count") {
  LanguageModel model = mixture_model(false);
  experts_of(model, 2).balance_weight = experts_of(model, 3).balance_weight = 0.5F;
  const auto batches = random_batches(3, 7);
  check_same_run(ranked_run(2, model, {}, batches), streamed_run(model, {}, batches));
}

TEST_CASE("ranks round stochastically as one rank does") {
  const auto batches = random_batches(1, 7);  // So that no sum has another order.
  const TrainerOptions options{.clip = 0, .choices = {.save_level = 0, .pure_streaming = true}};
  const LanguageModel model = mixed_model(false);
  CHECK(ranked_run<bf16>(3, model, options, batches, AdamWBf16{}).after ==
        streamed_run<bf16>(model, options, batches, AdamWBf16{}).after);
}

TEST_CASE("ranks evaluate each sample once, and predict as one does") {
  const Batch batch = random_batch(5, 7, 1);
  const auto results = [&](int size) {
    return on_ranks(size, [&](ThreadRanks& ranks) {
      RankTrainer<> own(ranks, mixed_model(true), {}, batch);
      const Evaluation evaluation = own.trainer.evaluate(batch);
      std::vector<double> numbers = own.trainer.log_probabilities(batch);
      numbers.insert(numbers.end(), {evaluation.loss_sum, static_cast<double>(evaluation.targets)});
      for (const float logit : own.trainer.predict({3, 4})) numbers.push_back(logit);
      return numbers;
    });
  };
  const auto alone = results(1).front();
  for (const auto& numbers : results(4)) CHECK(relative_error(numbers, alone) < 1e-6);
}

TEST_CASE("if one rank's gradient is not finite, all skip the step") {
  Batch spoilt = random_batch(3, 7, 1);
  spoilt.weights.assign(spoilt.tokens.size(), 1);
  std::fill_n(spoilt.weights.end() - 7, 7, std::numeric_limits<float>::max());
  for (const double clip : {0.0, 1.0}) {
    const auto unchanged = on_ranks(3, [&](ThreadRanks& ranks) {
      RankTrainer<> own(ranks, mixed_model(false), {.clip = clip}, spoilt);
      const Tensors before = own.weights();
      const bool skipped = own.trainer.step(spoilt, test_rate).updated_tiles == 0;
      const bool same = own.weights() == before;
      return !own.trainer.step(random_batch(3, 7, 2), test_rate).skipped() && skipped && same;
    });
    CHECK(unchanged == std::vector(3, true));
  }
}

TEST_CASE("what one rank refuses, all refuse") {
  on_ranks(2, [](ThreadRanks& ranks) {
    const Batch batch = random_batch(2, 7, 1);
    const TrainerOptions poor{.budgets = {.gpu_bytes = ranks.rank() == 1 ? KiB : 0}};
    CHECK_THROWS_AS(RankTrainer<>(ranks, mixed_model(false), poor, batch), OutOfMemory);
    RankTrainer<> own(ranks, mixed_model(false), {}, batch);
    CHECK_THROWS_WITH(own.trainer.step(random_batch(2, 7, static_cast<std::uint64_t>(ranks.rank())), 0.1),
                      doctest::Contains("different batches"));
    Batch weighted = batch;
    weighted.weights.assign(batch.tokens.size(), 1);
    weighted.weights.back() += static_cast<float>(ranks.rank());
    CHECK_THROWS_WITH(own.trainer.step(weighted, 0.1), doctest::Contains("different batches"));
    const ParameterStore& store = own.trainer.parameters();
    CHECK_THROWS_WITH(weights_of(store), doctest::Contains("within on_first_rank"));
    CHECK_THROWS_AS(store.on_first_rank([] { throw IoError("the disk is full"); }), IoError);
    CHECK_FALSE(own.trainer.step(batch, 0.1).skipped());
    return 0;
  });
}

TEST_CASE("a checkpoint of 2 ranks resumes bit-exact on 2, and within rounding on 1 and 3") {
  const auto batches = random_batches(3, 7);
  for (const AnyOptimizer& optimizer : std::vector<AnyOptimizer>{test_adamw, Adafactor{}}) {
    const TempDir dir;
    LanguageModel model = mixed_model(true);
    model.tuning.freeze = {"*c_attn.bias"};
    const auto train_until = [&](Index steps, int size, const char* folder) {
      return on_ranks(size,
                      [&](ThreadRanks& ranks) {
                        RankTrainer<> own(ranks, model, {.choices = {.micro_batch = 1}}, batches[0],
                                          optimizer);
                        CheckpointFolder checkpoints(dir / folder, {.threads = 1});
                        for (Index step = checkpoints.resume(own.trainer.parameters()).step; step < steps;) {
                          own.trainer.step(view_of(batches)[step], test_rate);
                          if (++step < 3) checkpoints.save(own.trainer.parameters(), {.step = step});
                        }
                        return own.weights();
                      })
          .front();
    };
    const Tensors unbroken = train_until(3, 2, "run");
    CHECK(train_until(3, 2, "run") == unbroken);
    for (const int size : {1, 3}) {
      for (const auto& tensor : train_until(3, size, "run"))
        CHECK(relative_error(tensor.second, unbroken.at(tensor.first)) < 1e-5);
    }
  }
}

TEST_CASE("damage that one rank finds in a checkpoint is damage to all") {
  const TempDir dir;
  std::filesystem::create_directory(dir / "saved");
  on_ranks(2, [&](ThreadRanks& ranks) {
    RankTrainer<> own(ranks, mixed_model(true), {}, random_batch(2, 7, 1));
    ParameterStore& store = own.trainer.parameters();
    store.on_first_rank([&] {
      const RunState state;
      detail::CheckpointWriter(store, state, {.chunk_bytes = 4 * KiB}).write(dir / "saved");
      // The end of the token table, which is rank 1's.
      std::fstream file(dir / "saved/state-00001.safetensors", std::ios::in | std::ios::out);
      Index header = 0;
      file.read(reinterpret_cast<char*>(&header), 8);
      file.seekp(8 + header + 4 * 130 * 18).write("damage", 6);
    });
    CHECK_THROWS_AS(Checkpoint(dir / "saved").load(store, 1), DamagedCheckpoint);
    return 0;
  });
}

/// Counts the bytes that leave pinned memory.
class UploadCounter : public CpuBackend {
 public:
  struct Stream : CpuStream {
    UploadCounter* counter;

    void copy_bytes(void* to, const void* from, Index bytes) {
      for (const HostView<const char> block : counter->pinned_)
        counter->uploaded +=
            std::less_equal<const void*>()(block.begin(), from) && std::less<const void*>()(from, block.end())
                ? bytes
                : 0;
      CpuStream::copy_bytes(to, from, bytes);
    }
  };

  Stream make_stream(StreamKind kind = StreamKind::compute) { return {CpuBackend::make_stream(kind), this}; }
  bool pin(void* memory, Index bytes) {
    pinned_.emplace_back(static_cast<const char*>(memory), bytes);
    return true;
  }

  Index uploaded = 0;

 private:
  std::vector<HostView<const char>> pinned_;
};

TEST_CASE("each of 4 ranks keeps, uploads and updates a quarter") {
  const std::vector<Layout> layouts{Layout({{"a", {100, 300}}, {"b", {300}}}), Layout({{"c", {77, 200}}})};
  struct Load {
    double kept = 0, uploaded = 0, updated = 0;
  };
  const auto loads = [&](int size) {
    return on_ranks(size, [&](ThreadRanks& ranks) {
      UploadCounter backend;
      StreamedPasses<UploadCounter, AdamW, float> passes(backend, layouts, {.weight_decay = 1},
                                                         {.threads = 1}, ranks);
      ParameterStore& store = passes.parameters();
      for (Index tile = 0; tile < 2; ++tile) {
        const auto weights = store.storage(tile).weights.as<float>();
        std::fill_n(weights.data, weights.size, 1.0F);
      }
      passes.begin_step(0.5);
      passes.forward(0, 2, [](const auto&) {});
      passes.backward(0, 2, [](const auto&) {});
      passes.end_step();
      Load load{.uploaded = static_cast<double>(backend.uploaded)};
      for (Index tile = 0; tile < 2; ++tile) {
        const TileStorage& storage = passes.parameters().storage(tile);
        const auto weights = storage.weights.as<float>();
        load.kept += static_cast<double>(storage.weights.bytes() + storage.moments.bytes());
        load.updated += static_cast<double>(std::count(weights.data, weights.data + weights.size, 0.5F));
      }
      return load;
    });
  };
  const Load whole = loads(1).front();
  REQUIRE(whole.updated == 100 * 300 + 77 * 200);
  REQUIRE(whole.uploaded >= 2 * 4 * whole.updated);
  for (const Load& load : loads(4)) {
    CHECK(load.kept / whole.kept == doctest::Approx(0.25).epsilon(0.01));
    CHECK(load.uploaded / whole.uploaded == doctest::Approx(0.25).epsilon(0.01));
    CHECK(load.updated / whole.updated == doctest::Approx(0.25).epsilon(0.01));
  }
}

TEST_CASE("ranks on one machine share its memory, and measure their links") {
  const auto machines = on_ranks(2, [](ThreadRanks& ranks) {
    CpuBackend backend;
    CHECK(detail::measure_peers(backend, ranks, 64 * KiB) > 0);
    return join_machines(backend, ranks, {.gpu_bytes = (9 - ranks.rank()) * GiB, .host_bytes = 20 * GiB});
  });
  for (const Machine& machine : machines) {
    CHECK(machine.gpu_bytes == 8 * GiB);
    const Forecast forecast =
        plan_training(mixed_model(true), AdamW{}, DType::fp32, {.batch_size = 4, .seq_len = 8}, machine);
    CHECK(forecast.host_budget == 20 * GiB);
    CHECK(forecast.host_bytes >= 2 * machine.host_runtime_bytes);
  }
}

}  // namespace
}  // namespace megatrain::test
