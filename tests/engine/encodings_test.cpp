// Frozen groups that are stored in an encoding, and expanded on the device when they are bound.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "engine/plain_loop.hpp"
#include "support/backend.hpp"
#include "support/temp_dir.hpp"

#ifndef MEGATRAIN_TEST_CUDA
#include "megatrain/io/checkpoints/checkpoint_folder.hpp"
#include "support/thread_ranks.hpp"
#endif

namespace megatrain::test {
namespace {

/// An encoding as a user would write it. A row has one fp32 scale, and then a signed byte for each weight.
struct ScaledBytes {
  static std::string name() { return "scaled-bytes"; }
  static Index row_bytes(Index cols) { return 4 + detail::round_up(cols, pack_size); }

  MEGATRAIN_HOST_DEVICE static Pack<> decode(const std::byte* row, Index /*cols*/, Index col) {
    const auto scale = read_at<float>(row, 0);
    Pack<> values;
    for (int i = 0; i < pack_size; ++i)
      values[i] = scale * static_cast<float>(read_at<std::int8_t>(row, 4 + col + i));
    return values;
  }

  static bool encode(HostView<const float> values, Index cols, std::byte* row) {
    float largest = 1e-20F;
    for (const float value : values) largest = std::max(largest, std::abs(value));
    const float scale = largest / 127;
    write_at(row, 0, scale);
    for (Index i = 0; i < cols; ++i)
      write_at(row, 4 + i, static_cast<std::int8_t>(std::lround(values[i] / scale)));
    return true;
  }
};

Expanders fp32_expanders() { return expanders_for<TestBackend, float, Int4Encoding, ScaledBytes>(); }
Expanders bf16_expanders() { return expanders_for<TestBackend, bf16, Int4Encoding, LosslessEncoding>(); }

/// The first layer with experts has no biases, so the slots of its segments hold nothing but encoded bytes.
LanguageModel lora_mixture(bool tied) {
  LanguageModel model = mixture_model(tied);
  Mlp& expert = experts_of(model, 2).expert;
  expert.up.bias = false;
  expert.down.bias = false;
  model.tuning.lora = Lora{2, 4, {"gate_up_proj", "q_proj"}};
  return model;
}

LanguageModel lora_dense(bool tied) {
  LanguageModel model = mixed_model(tied);
  model.tuning.lora = Lora{2, 4, {"c_fc", "v_proj"}};
  model.tuning.unfreeze = {"layers.2.*down_proj*"};
  return model;
}

/// The experts and the head get the user's encoding, and all other matrices int4.
LanguageModel in_two_encodings(LanguageModel model) {
  model.tuning.expanders = fp32_expanders();
  model.tuning.encoding = [](const Param& matrix) {
    if (!matrix.projection) return AnyEncoding();
    if (matrix.group.segment > 0 || matrix.name == "lm_head.weight") return AnyEncoding(ScaledBytes{});
    return AnyEncoding(Int4Encoding{.group = 8});
  };
  return model;
}

/// What the unstreamed loop gives for the plain model, if that starts from the encoded model's decoded
/// weights.
Run run_on_decoded_weights(const LanguageModel& plain, double clip, const std::vector<Batch>& batches,
                           const AnyOptimizer& optimizer) {
  const Tensors decoded = streamed_run(in_two_encodings(plain), {}, {batches[0]}).before;
  REQUIRE(decoded != streamed_run(plain, {}, {batches[0]}).before);
  return PlainLoop(plain, decoded, clip, {optimizer}).run(batches);
}

Index bytes_allocated_as(const std::vector<Allocation>& allocations, const std::string& name) {
  const auto found = std::ranges::find(allocations, name, &Allocation::name);
  return found == allocations.end() ? 0 : found->bytes;
}

TEST_CASE("every random placement of encoded weights gives the result of their decoded values") {
  const auto batches = random_batches(3, 5);
  std::uint64_t seed = 900;
  for (const bool has_experts : {false, true}) {
    for (const bool tied : {false, true}) {
      const LanguageModel plain = has_experts ? lora_mixture(tied) : lora_dense(tied);
      const double clip = tied ? 0.05 : 0;
      const bool per_tensor = has_experts == tied;
      const AnyOptimizer optimizer = per_tensor ? AnyOptimizer(Adafactor{.weight_decay = 0.1}) : test_adamw;
      const Run expected = run_on_decoded_weights(plain, clip, batches, optimizer);
      for (int trial = 0; trial < trials(4); ++trial, ++seed) {
        CAPTURE(seed);
        Plan plan = random_plan(Random(seed), 3);
        for (Index i = 0; i < mixed_tiles; ++i) {
          TilePlan& tile = view_of(plan.tiles)[i];
          tile.small_tier = static_cast<Tier>(Random(seed).fork("adapters").below(i, 3));
          if (trial == 0) tile.tier = Tier::disk;
        }
        if (trial < 2) plan.holds = trial == 1;
        if (per_tensor) plan.tiles[0].tier = Tier::device;
        const Run run =
            streamed_run(in_two_encodings(plain), {.clip = clip, .plan = plan}, batches, optimizer);
        check_same_run(run, expected, per_tensor ? 1e-4 : 2e-5);
      }
    }
  }
}

TEST_CASE("lossless weights change no bit of a run, even where the optimizer rounds at random") {
  const auto batches = random_batches(2, 5);
  const LanguageModel plain = lora_mixture(false);
  LanguageModel encoded = plain;
  encoded.tuning.encoding = frozen_format("lossless");
  encoded.tuning.expanders = bf16_expanders();
  for (const AnyOptimizer& optimizer : std::vector<AnyOptimizer>{AdamWBf16{}, Adafactor{}}) {
    Plan plan{.tiles = std::vector<TilePlan>(mixed_tiles)};
    plan.tiles[0].tier = Tier::device;
    const Run expected = streamed_run<bf16>(plain, {.plan = plan}, batches, optimizer);
    const Run run = streamed_run<bf16>(encoded, {.plan = plan}, batches, optimizer);
    CHECK(expected.after != expected.before);
    CHECK(run.losses == expected.losses);
    CHECK(run.norms == expected.norms);
    CHECK(run.after == expected.after);
  }
}

/// A tile whose segment s has one encoded 8 x 64 matrix, all of whose elements are `first` + s.
Layout encoded_tile(int first, int segments) {
  std::vector<Param> params;
  for (int segment = 0; segment < segments; ++segment) {
    params.push_back({.name = "w" + std::to_string(first + segment),
                      .shape = {8, 64},
                      .init = {.mean = static_cast<float>(first + segment)},
                      .group = {.frozen = true, .segment = segment},
                      .projection = Projection{}});
  }
  return Layout(params);
}

std::vector<Layout> in_scaled_bytes(const std::vector<Layout>& layouts) {
  return tune(layouts, {.encoding = [](const Param&) { return AnyEncoding(ScaledBytes{}); },
                        .expanders = fp32_expanders()});
}

/// Queues the download of the last weight of one of those matrices.
void download_last_weight(TestPasses<float>& passes, const BoundTile<float>& tile, int segment,
                          float& result) {
  const Tile<const float> weights = segment == 0 ? tile.weights : tile.weights.segment(segment);
  const auto matrix = weights[static_cast<std::size_t>(segment)].flat();
  copy(passes.stream(), HostView<float>(&result, 1), matrix.slice(matrix.size - 1, 1));
}

TEST_CASE("a segment is expanded only if a layer asks for it, and the buffer does not have it") {
  const auto backend = make_test_backend();
  std::vector<float> seen;
  TestPasses<float> passes(*backend, in_scaled_bytes({encoded_tile(10, 4), encoded_tile(20, 1)}), {AdamW{}},
                           {.ring_depth = 1, .threads = 1, .trace = true});
  // Visits a tile, reads these of its segments, and returns the number of expansions.
  const auto visit = [&](Index index, const std::vector<int>& segments) {
    seen.assign(segments.size(), 0);
    passes.forward(index, index + 1, [&](const BoundTile<float>& tile) {
      for (std::size_t i = 0; i < segments.size(); ++i)
        download_last_weight(passes, tile, segments[i], seen[i]);
    });
    passes.synchronize();
    for (float& value : seen) value = std::round(value);
    return std::ranges::count(passes.take_timeline(), "expand " + std::to_string(index), &TimelineSpan::name);
  };

  CHECK(visit(0, {2, 2, 0}) == 2);
  CHECK(seen == std::vector<float>{12, 12, 10});
  CHECK(visit(0, {0, 2}) == 0);
  CHECK(seen == std::vector<float>{10, 12});
  CHECK(visit(0, {3, 1, 0}) == 2);
  CHECK(seen == std::vector<float>{13, 11, 10});
  CHECK(visit(1, {0}) == 1);
  CHECK(seen == std::vector<float>{20});
  CHECK(visit(0, {0, 1}) == 2);
  CHECK(seen == std::vector<float>{10, 11});

  passes.parameters().fill(
      [](const Param&, Index, HostView<float> values) { std::ranges::fill(values, 7.0F); });
  CHECK(visit(0, {0, 1}) == 2);
  CHECK(seen == std::vector<float>{7, 7});
}

TEST_CASE("the rings and the tiers hold encoded bytes, and one segment of each kind is expanded") {
  constexpr Index width = 256;
  constexpr Index matrix_bytes = width * (4 + width + 4);  // A row is padded to a multiple of 8 bytes.
  const auto matrix = [](const std::string& name, int segment) {
    return Param{.name = name,
                 .shape = {width, width},
                 .group = {.frozen = true, .segment = segment},
                 .projection = Projection{}};
  };
  const Param norm{.name = "norm", .shape = {width}, .group = {.frozen = true}};
  const detail::Groups groups(
      in_scaled_bytes({Layout({norm, matrix("a", 0), matrix("b", 1), matrix("c", 1), matrix("d", 2)}),
                       Layout({matrix("e", 0), matrix("f", 0)})}),
      detail::StateFormat::of(AdamW{}, DType::fp32), 1, /*has_table=*/false);
  detail::Sizers sizers;
  const detail::PassBuffers buffers(sizers, groups,
                                    {.placements = {{.tier = Tier::disk}, {.tier = Tier::host}}});

  CHECK(bytes_allocated_as(sizers.device.allocations(), "expanded weights") == 3 * width * width * 4);
  CHECK(bytes_allocated_as(sizers.device.allocations(), "weight ring") == (2 + 4) * 2 * matrix_bytes);
  // The norm stays on the host, where it takes a page. Each group on disk fills whole blocks.
  CHECK(bytes_allocated_as(sizers.host.allocations(), "weights") == 4096 + 2 * matrix_bytes);
  CHECK(bytes_allocated_as(sizers.disk.allocations(), "weights") ==
        2 * detail::round_up(matrix_bytes, 4096) + 2 * matrix_bytes);
}

TEST_CASE("passes refuse an encoding that has no kernel, and an encoded table") {
  const auto backend = make_test_backend();
  const auto without_kernel = tune({encoded_tile(1, 1)}, {.encoding = block_matrices_in(ScaledBytes{})});
  CHECK_THROWS_WITH(TestPasses<float>(*backend, without_kernel, {AdamW{}}),
                    doctest::Contains("Tuning::expanders"));
  const StreamingOptions with_table{.table = TableOptions{.most_rows = 2}};
  CHECK_THROWS_WITH(TestPasses<float>(*backend, in_scaled_bytes({encoded_tile(1, 1)}), {AdamW{}}, with_table),
                    doctest::Contains("cannot be held in scaled-bytes"));
}

// Ranks that are threads need the CPU backend.
#ifndef MEGATRAIN_TEST_CUDA

// The comparisons with PEFT resume such runs on the GPU. Here, nvcc would take long over checkpoints' JSON.
TEST_CASE("a run on encoded weights resumes in another tier with the unbroken run's bits") {
  LanguageModel model = lora_mixture(true);
  model.tuning.encoding = block_matrices_in(Int4Encoding{.group = 8});
  model.tuning.expanders = bf16_expanders();
  const TempDir dir;
  const auto train_until = [&](Index steps, const std::string& folder, Tier tier) {
    const Plan plan{.tiles = std::vector<TilePlan>(mixed_tiles, {.tier = tier})};
    const auto backend = make_test_backend();
    MixedTrainer<bf16> trainer(
        *backend, model, AdamWBf16{},
        {.batch_size = 1, .seq_len = 6, .threads = 2, .disk = dir.path(), .plan = plan});
    CheckpointFolder checkpoints(dir / folder);
    for (Index step = checkpoints.resume(trainer.parameters()).step + 1; step <= steps; ++step)
      trainer.step(random_batch(1, 6, static_cast<std::uint64_t>(step)), test_rate);
    checkpoints.save(trainer.parameters(), {.step = steps});
    return weights_of(trainer.parameters());
  };
  const Tensors stopped = train_until(2, "broken", Tier::disk);
  const Tensors unbroken = train_until(4, "whole", Tier::host);
  CHECK(stopped != unbroken);
  CHECK(train_until(4, "broken", Tier::device) == unbroken);
}

TEST_CASE("ranks that each store a shard of the encoded bytes give the result of the decoded values") {
  const auto batches = random_batches(3, 5);
  std::uint64_t seed = 950;
  for (const bool tied : {false, true}) {
    const LanguageModel plain = lora_mixture(tied);
    const LanguageModel encoded = in_two_encodings(plain);
    const double clip = tied ? 0 : 0.05;
    const Run expected = run_on_decoded_weights(plain, clip, batches, test_adamw);
    for (const int size : {2, 3}) {
      ++seed;
      CAPTURE(seed);
      const TrainerOptions options{.batch_size = 3,
                                   .seq_len = 5,
                                   .clip = clip,
                                   .threads = 1,
                                   .disk = std::filesystem::temp_directory_path(),
                                   .plan = random_plan(Random(seed), detail::ceil_div(3, size))};
      const auto runs = on_ranks(size, [&](ThreadRanks& ranks) {
        const auto backend = make_test_backend();
        MixedTrainer<float> trainer(*backend, encoded, test_adamw, options, ranks);
        const auto read_on_first_rank = [&](Tensors& tensors) {
          const ParameterStore& store = trainer.parameters();
          store.on_first_rank([&] { tensors = weights_of(store); });
        };
        Run run;
        read_on_first_rank(run.before);
        for (const Batch& batch : batches) {
          const StepResult result = trainer.step(batch, test_rate);
          run.losses.push_back(result.loss);
          run.norms.push_back(result.grad_norm);
        }
        read_on_first_rank(run.after);
        return run;
      });
      CHECK(runs[0].before == expected.before);
      check_same_run(runs[0], expected);
    }
  }
}

TEST_CASE("ranks that use different encoded segments call their collectives in the same order") {
  // The odd segments are trained too, so the sums of their gradients come between the gathers.
  std::vector<Param> params = encoded_tile(10, 10).params();
  for (int segment = 1; segment < 10; segment += 2)
    params.push_back({.name = "b" + std::to_string(segment), .shape = {40}, .group = {.segment = segment}});
  const std::vector<Layout> layouts = in_scaled_bytes({Layout(params)});
  const auto orders = on_ranks(2, [&](ThreadRanks& ranks) {
    const auto backend = make_test_backend();
    const int segment = ranks.rank() == 0 ? 2 : 6;
    float seen = 0;
    TestPasses<float> passes(*backend, layouts, {AdamW{}}, {.threads = 1}, ranks);
    passes.begin_step(0.1);
    passes.backward(0, 1,
                    [&](const BoundTile<float>& tile) { download_last_weight(passes, tile, segment, seen); });
    passes.end_step();
    CHECK(seen == doctest::Approx(10 + segment));
    return ranks.calls;
  });
  CHECK(orders[0] == orders[1]);
}

#endif

}  // namespace
}  // namespace megatrain::test
