// How weights reach the layers during generation, and how a trainer lends its idle memory.
#include "megatrain/engine/generation/generation_passes.hpp"

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "engine/fixtures.hpp"
#include "support/backend.hpp"

#ifndef MEGATRAIN_TEST_CUDA
#include "support/thread_ranks.hpp"
#endif

namespace megatrain::test {
namespace {

using TestGenerationPasses = detail::GenerationPasses<TestBackend, float>;

/// It has adapters, encoded and plain matrices, and layers with and without segments.
LanguageModel partly_encoded_mixture(bool tied) {
  LanguageModel model = mixture_model(tied);
  model.tuning.lora = Lora{2, 4, {"gate_up_proj", "q_proj"}};
  model.tuning.encoding = block_matrices_in(Int4Encoding{.group = 8});
  model.tuning.expanders = expanders_for<TestBackend, float, Int4Encoding>();
  return model;
}

/// Random placements for training and for generating, and the passes that follow the first.
class PlacedModel {
 public:
  PlacedModel(const LanguageModel& model, std::uint64_t seed, AnyCollective<TestBackend::Stream> ranks = {})
      : workload_{.layouts = model.layouts(),
                  .traits = {},
                  .groups = detail::Groups(model.layouts(), detail::StateFormat::of(test_adamw, DType::fp32),
                                           ranks.size()),
                  .tied = model.head.tied,
                  .options = {.seq_len = 4,
                              .clip = 0,
                              .threads = 1,
                              .disk = std::filesystem::temp_directory_path()},
                  .global_batch_size = 1},
        passes_(*backend_, workload_.layouts, {test_adamw},
                workload_.streaming_options(random_plan(Random(seed), 1)), std::move(ranks)) {
    const Random random = Random(seed).fork("generation");
    GenerationPlan& plan = forecast_.plan;
    plan = {.shape = {.sequences = 2, .pass_tokens = 3, .longest = 3},
            .ring_depth = 1 + static_cast<int>(random.below(0, 3)),
            .segment_slots = 1 + static_cast<int>(random.below(1, 8))};
    // Every third plan streams all that it can.
    for (Index i = 0; i < detail::count(detail::segments_in_order(workload_.groups)); ++i)
      plan.segments.push_back(seed % 3 == 0 ? Stay::streamed : static_cast<Stay>(random.below(2 + i, 4) % 3));
    forecast_.gpu_bytes = MiB;
  }

  [[nodiscard]] TestPasses<float>& passes() { return passes_; }
  [[nodiscard]] TestGenerationPasses generate() { return {*backend_, passes_, workload_, forecast_, {}}; }

 private:
  std::unique_ptr<TestBackend> backend_ = make_test_backend();
  detail::Workload workload_;
  TestPasses<float> passes_;
  GenerationForecast forecast_;
};

/// Makes one pass, and returns every tensor as its layer saw it. Layers ask for these of their later
/// segments. Of the table, the result has the rows of `tokens`, and the whole as "tied" if the head got that.
Tensors weights_seen(TestGenerationPasses& generation, const std::vector<Token>& tokens,
                     const std::vector<int>& later_segments) {
  Tensors seen;
  const auto download = [&](std::vector<float>& to, DeviceView<const float> from) {
    to.resize(static_cast<std::size_t>(from.size));
    copy(generation.stream(), view_of(to), from);
  };
  const auto download_segment = [&](const Tile<const float>& weights, int segment) {
    const std::vector<Param>& params = weights.layout().params();
    for (std::size_t i = 0; i < params.size(); ++i) {
      if (params[i].group.segment == segment && params[i].size() > 0)
        download(seen[params[i].name], weights[i].flat());
    }
  };

  std::vector<Token> rows = tokens;
  if (generation.needs_host_tokens()) {
    copy(generation.stream(), view_of(rows), generation.select_rows(view_of(tokens)));
    generation.stream().synchronize();
  }
  generation.forward([&](const BoundTile<float>& tile) {
    if (tile.index == 0) {
      for (std::size_t i = 0; i < rows.size(); ++i)
        download(seen["row " + std::to_string(tokens[i])], tile.weights[0].slice_rows(rows[i], 1).flat());
      return;
    }
    for (const int segment : later_segments) {
      if (segment < tile.weights.layout().segments())
        download_segment(tile.weights.segment(segment), segment);
    }
    download_segment(tile.weights, 0);  // Segment 0 must have outlasted the others.
    if (!tile.table.empty()) download(seen["tied"], tile.table.flat());
  });
  generation.stream().synchronize();
  return seen;
}

/// The stored weights, under the names that `weights_seen` gives them.
Tensors weights_to_see(const LanguageModel& model) {
  PlacedModel placed(model, 1);
  const ParameterStore& store = placed.passes().parameters();
  Tensors stored = weights_of(store);
  const std::vector<float> table = stored.at(store.layout(0).params()[0].name);
  for (Index row = 0; row < mixed_vocabulary; ++row) {
    const auto values = view_of(table).slice(row * model.width(), model.width());
    stored["row " + std::to_string(row)].assign(values.begin(), values.end());
  }
  stored["tied"] = table;
  return stored;
}

/// Returns the names of the tensors that three passes saw with other values than the stored ones.
std::vector<std::string> misplaced_weights(PlacedModel& placed, const Tensors& stored, Token first_token,
                                           Index& tensors_seen) {
  std::vector<std::string> wrong;
  TestGenerationPasses generation = placed.generate();
  // The second pass skips segments, and goes through them twice.
  for (const std::vector<int>& segments : {std::vector{1, 2, 3, 4, 5, 6}, {2, 5, 1, 4}, {1, 2, 3, 4, 5, 6}}) {
    const Tensors seen = weights_seen(generation, {first_token++, 130, 0, 77, 78}, segments);
    for (const auto& [name, values] : seen) {
      if (values != stored.at(name)) wrong.push_back(name);
    }
    tensors_seen = detail::count(seen);
  }
  return wrong;
}

TEST_CASE("generation binds the stored weights, wherever they lie and whichever of them stay") {
  std::uint64_t seed = 3000;
  for (const bool tied : {false, true}) {
    const LanguageModel model = partly_encoded_mixture(tied);
    const Tensors stored = weights_to_see(model);
    for (int trial = 0; trial < trials(12); ++trial, ++seed) {
      CAPTURE(seed);
      PlacedModel placed(model, seed);
      Index tensors_seen = 0;
      CHECK(misplaced_weights(placed, stored, 1, tensors_seen) == std::vector<std::string>{});
      // In place of the table, a pass sees five of its rows, and perhaps the whole as "tied".
      CHECK(tensors_seen == detail::count(stored) - mixed_vocabulary - 2 + 5 + (tied ? 1 : 0));
    }
  }
}

TEST_CASE("the passes refuse work during generation, and take no harm from a layer that throws in it") {
  PlacedModel placed(partly_encoded_mixture(false), 3);
  const Tensors before = weights_of(placed.passes().parameters());
  {
    TestGenerationPasses generation = placed.generate();
    CHECK_THROWS_WITH(placed.passes().parameters(), doctest::Contains("memory is lent"));
    CHECK_THROWS_WITH(placed.passes().begin_step(0.1), doctest::Contains("memory is lent"));
    CHECK_THROWS_WITH(static_cast<void>(placed.generate()), doctest::Contains("memory is lent"));
    const auto fail = [](const BoundTile<float>& tile) {
      if (tile.index == 4) throw std::runtime_error("a layer has failed");
    };
    CHECK_THROWS_WITH(generation.forward(fail), "a layer has failed");
    CHECK_THROWS_WITH(generation.forward(fail), doctest::Contains("an earlier one has failed"));
  }
  CHECK(weights_of(placed.passes().parameters()) == before);
}

/// Fills device memory with NaN, as a borrower might leave it.
void spoil(TestBackend& backend, DeviceView<std::byte> memory) {
  const std::vector<std::byte> nans(static_cast<std::size_t>(memory.size), std::byte{0xFF});
  auto stream = backend.make_stream(StreamKind::transfer);
  copy(stream, memory, view_of(nans));
  stream.synchronize();
}

TEST_CASE("a run is the same bit for bit if its idle memory is overwritten between the steps") {
  const auto batches = random_batches(2, 5);
  for (std::uint64_t seed = 3100; seed < 3100 + trials(8); ++seed) {
    CAPTURE(seed);
    const bool tied = seed % 2 == 0;
    const bool per_tensor = seed % 4 >= 2;
    const LanguageModel model = seed % 3 == 0 ? partly_encoded_mixture(tied) : mixed_model(tied);
    const AnyOptimizer optimizer = per_tensor ? AnyOptimizer(Adafactor{}) : test_adamw;
    Plan plan = random_plan(Random(seed), 2);
    if (per_tensor) plan.tiles[0].tier = Tier::device;
    // The two sides round differently, and would share an update in another way each time.
    for (TilePlan& tile : plan.tiles) tile.update = seed % 5 < 2 ? UpdateSite::host : UpdateSite::device;
    const TrainerOptions options{.batch_size = 2,
                                 .seq_len = 5,
                                 .clip = seed % 8 < 6 ? 0.05 : 0,
                                 .threads = 2,
                                 .disk = std::filesystem::temp_directory_path(),
                                 .plan = plan};
    const Run expected = streamed_run(model, options, batches, optimizer);

    const auto backend = make_test_backend();
    MixedTrainer<float> trainer(*backend, model, optimizer, options);
    CHECK(trainer.idle_memory().size == trainer.forecast().idle_bytes);
    std::vector<double> losses;
    for (const Batch& batch : batches) {
      {
        const IdleMemoryLoan loan = trainer.lend_idle_memory();
        CHECK_THROWS_WITH(trainer.evaluate(batch), doctest::Contains("memory is lent"));
        spoil(*backend, trainer.idle_memory());
      }
      losses.push_back(trainer.step(batch, test_rate).loss);
    }
    CHECK(losses == expected.losses);
    CHECK(weights_of(trainer.parameters()) == expected.after);
  }
}

TEST_CASE("a frozen trainer works in another's idle memory, and allocates only its resident weights") {
  const Batch batch = random_batch(2, 5, 1);
  const LanguageModel model = partly_encoded_mixture(false);
  const auto backend = make_test_backend();
  TrainerOptions options{.batch_size = 2, .seq_len = 5, .threads = 1, .choices = {.resident_tiles = 1}};
  MixedTrainer<float> alone(*backend, model, Frozen{}, options);

  const Index needed = alone.forecast().idle_bytes;
  MixedTrainer<float> lender(*backend, mixed_model(true), test_adamw,
                             {.batch_size = 1, .seq_len = 5, .threads = 1, .idle_bytes = 4 * needed});
  CHECK(lender.forecast().idle_bytes >= 4 * needed);
  options.plan = alone.forecast().plan;
  options.borrowed_memory = lender.idle_memory().first(needed);
  MixedTrainer<float> borrower(*backend, model, Frozen{}, options);
  CHECK(borrower.forecast().gpu_bytes < alone.forecast().gpu_bytes - needed + 1);

  for (int round = 0; round < 2; ++round) {
    const IdleMemoryLoan loan = lender.lend_idle_memory();
    spoil(*backend, lender.idle_memory());
    CHECK(borrower.token_log_probabilities(batch) == alone.token_log_probabilities(batch));
  }

  CHECK_THROWS_WITH(MixedTrainer<float>(*backend, model, test_adamw, options),
                    doctest::Contains("trains nothing"));
  options.borrowed_memory = lender.idle_memory().first(needed - 256);
  CHECK_THROWS_WITH_AS(MixedTrainer<float>(*backend, model, Frozen{}, options),
                       doctest::Contains("are borrowed"), OutOfMemory);
}

// Ranks that are threads need the CPU backend.
#ifndef MEGATRAIN_TEST_CUDA

TEST_CASE("ranks gather the weights that they generate with, and look up tokens of their own") {
  std::uint64_t seed = 3200;
  for (const bool tied : {false, true}) {
    const LanguageModel model = partly_encoded_mixture(tied);
    const Tensors stored = weights_to_see(model);
    for (const int size : {2, 3}) {
      ++seed;
      CAPTURE(seed);
      const auto wrong = on_ranks(size, [&](ThreadRanks& ranks) {
        PlacedModel placed(model, seed, ranks);
        Index tensors_seen = 0;
        return misplaced_weights(placed, stored, 10 * (ranks.rank() + 1), tensors_seen);
      });
      for (const std::vector<std::string>& names : wrong) CHECK(names == std::vector<std::string>{});
    }
  }
}

#endif

}  // namespace
}  // namespace megatrain::test
