// What the planner makes of launches, and of mixtures of experts.
#include <doctest/doctest.h>

#include <cstddef>
#include <variant>
#include <vector>

#include "megatrain/engine/planner.hpp"
#include "megatrain/io/models/architecture.hpp"
#include "megatrain/models/mixture.hpp"
#include "megatrain/optim/adamw.hpp"

namespace megatrain::test {
namespace {

/// LoRA on three layers of Qwen3-30B-A3B, at 16,384 tokens a step.
struct AdaptedMixture {
  static constexpr Index layers = 3;

  LanguageModel model = preset_architecture("qwen3-30b-a3b").with_layers(layers).model();
  Machine machine{};
  TrainerOptions options{.batch_size = 8, .seq_len = 2048, .choices = {.micro_batch = 8, .waves = 1}};

  AdaptedMixture() {
    model.tuning.lora = Lora{};
    set_router_loss(model, 0);
  }

  /// Fixes the plan, with the layers in `tier` and the table and the head on the device.
  void place_layers(Tier tier, Index micro_batch = 8, int segment_slots = 0) {
    std::vector<TilePlan> tiles(layers + 2, TilePlan{.tier = tier});
    tiles.front().tier = Tier::device;
    tiles.back().tier = Tier::device;
    options.plan = Plan{.micro_batch = micro_batch, .tiles = tiles, .segment_slots = segment_slots};
  }

  /// Gives each layer 32 segments of 4 experts, of which the usual ring has room for only 4.
  void use_small_segments() {
    for (AnyBlock& block : blocks_of(model))
      std::get<Experts>(block.feed_forward).segment_parameters = Index{4} * 3 * 2048 * 768;
  }

  [[nodiscard]] Forecast forecast() const {
    return plan_training(model, AdamW{}, DType::bf16, options, machine);
  }
};

}  // namespace

TEST_CASE("a loop over the experts is predicted to wait for launches, and grouped products are not") {
  AdaptedMixture run;
  run.place_layers(Tier::device);
  const Forecast grouped = run.forecast();
  CHECK(grouped.launch_wait_seconds == 0);
  CHECK(grouped.compute_seconds == doctest::Approx(grouped.step_seconds));

  // Each expert has two multiplications in the forward pass, and three in the backward pass.
  run.machine.kernels.grouped_gemm = GroupedGemmPath::loop;
  run.machine.host_launch_seconds = 1e-4;
  const Forecast looped = run.forecast();
  CHECK(looped.step_seconds > run.layers * 128 * 5 * run.machine.host_launch_seconds);
  CHECK(looped.compute_seconds > grouped.compute_seconds);
  CHECK(looped.compute_seconds + looped.launch_wait_seconds == doctest::Approx(looped.step_seconds));
}

TEST_CASE("small micro-batches cost the device more, and can outrun the host") {
  AdaptedMixture run;
  run.machine.host_launch_seconds = 3e-5;
  run.place_layers(Tier::device, 8);
  const Forecast large = run.forecast();
  run.place_layers(Tier::device, 1);
  const Forecast small = run.forecast();
  CHECK(small.compute_seconds > 1.02 * large.compute_seconds);
  CHECK(small.launch_wait_seconds > large.launch_wait_seconds);
}

TEST_CASE("grouped products are predicted within 10% of the rates measured on an H200") {
  struct Measured {
    Index inputs;
    Index outputs;
    Index rows_per_expert;
    double teraflops;
  };
  const AdaptedMixture run;
  const detail::Workload workload = detail::make_workload<bf16>(
      run.model, detail::StateFormat::of(AdamW{}, DType::bf16), run.options, run.machine.kernels);
  // All of these rates are those of short bursts, in which the card keeps its clock.
  const Machine h200{.bf16_flops = 780e12, .memory_bandwidth = 3.77e12};
  const detail::ComputeTime time(workload, h200, {});
  const DeviceView<std::byte> phantom = detail::phantom_memory<Space::device>();
  constexpr Index experts = 256;

  for (const Measured& each : std::vector<Measured>{{2048, 1024, 128, 349},
                                                    {2048, 1024, 512, 636},
                                                    {2048, 1024, 2048, 723},
                                                    {512, 2048, 128, 281},
                                                    {512, 2048, 512, 520},
                                                    {512, 2048, 2048, 603},
                                                    {7168, 4096, 128, 381},
                                                    {7168, 4096, 512, 694},
                                                    {7168, 4096, 2048, 775}}) {
    INFO(each.inputs, " to ", each.outputs, " at ", each.rows_per_expert, " rows");
    const Index rows = experts * each.rows_per_expert;
    const auto matrix = [&](Index height, Index width) {
      return Matrix<bf16>(phantom.as<bf16>().data, height, width);
    };
    detail::DryStream stream(run.machine.kernels);
    stream.grouped_gemm({.groups = RowGroups(phantom.as<const Token>().first(experts + 1), rows),
                         .out = matrix(rows, each.outputs),
                         .a = matrix(rows, each.inputs),
                         .b = batched(matrix(each.inputs, each.outputs), each.inputs * each.outputs)});
    const double teraflops = stream.work().gemm_flops / time.seconds(stream.work(), {}).device / 1e12;
    CHECK(teraflops == doctest::Approx(each.teraflops).epsilon(0.1).scale(0));
  }
}

TEST_CASE("a mixture that fits the device whole is not streamed") {
  const Plan plan = AdaptedMixture().forecast().plan;
  for (Index tile = 1; tile <= AdaptedMixture::layers; ++tile)
    CHECK(view_of(plan.tiles)[tile].tier == Tier::device);
}

TEST_CASE("a deeper ring of segments keeps the link busy during attention, and is planned where that pays") {
  AdaptedMixture run;
  run.use_small_segments();
  run.place_layers(Tier::host);
  const Forecast usual = run.forecast();
  run.place_layers(Tier::host, 8, 12);
  const Forecast deep = run.forecast();
  constexpr Index segment_bytes = Index{4} * 3 * 2048 * 768 * 2;
  CHECK(deep.gpu_bytes - usual.gpu_bytes == 8 * segment_bytes);
  CHECK(deep.step_seconds < 0.98 * usual.step_seconds);

  run.options.plan.reset();
  run.options.choices.pure_streaming = true;
  run.options.choices.save_level = 0;
  CHECK(run.forecast().plan.segment_slots > 4);
  run.options.choices.ring_depth = 2;
  CHECK(run.forecast().plan.segment_slots == 0);

  run.place_layers(Tier::host, 8, -1);
  CHECK_THROWS_WITH_AS(static_cast<void>(run.forecast()), doctest::Contains("ring of segments"),
                       InvalidArgument);
}

TEST_CASE("experts get ample scratch where it saves time, and only if there is room for it") {
  AdaptedMixture run;
  // These frozen experts have one window anyway, and no gradient that reads their input.
  CHECK_FALSE(run.forecast().plan.ample_scratch);

  run.model.tuning = {};
  run.options.batch_size = 64;
  const Forecast ample = run.forecast();
  REQUIRE(ample.plan.ample_scratch);
  run.options.plan = ample.plan;
  run.options.plan->ample_scratch = false;
  const Forecast lean = run.forecast();
  CHECK(ample.step_seconds < lean.step_seconds);
  CHECK(ample.gpu_bytes - lean.gpu_bytes >
        Index{64} * 2048 * 8 * 2048 * 2);  // Each routed row has its own x.

  run.options.plan.reset();
  run.options.budgets.gpu_bytes = 14 * GiB;
  const Forecast small = run.forecast();
  CHECK(small.fits);
  CHECK_FALSE(small.plan.ample_scratch);
}

TEST_CASE("a mixture is found to fit when it needs every byte of both memories") {
  AdaptedMixture run;
  run.use_small_segments();
  run.options.choices = {.micro_batch = 8, .waves = 1, .ring_depth = 2, .save_level = 0};
  const Forecast roomy = run.forecast();
  // Budgets of exactly what a plan takes leave one number of resident segments that fits.
  for (const Index less : {1200 * MiB, 1500 * MiB, 2000 * MiB}) {
    CAPTURE(less);
    run.options.budgets = {.gpu_bytes = roomy.gpu_bytes - less};
    const Forecast first = run.forecast();
    REQUIRE(first.fits);
    CHECK(first.gpu_budget - first.gpu_bytes < 40 * MiB);  // A segment has 36 MiB.
    run.options.budgets = {.gpu_bytes = first.gpu_bytes, .host_bytes = first.host_bytes};
    CHECK(run.forecast().fits);
  }
}

}  // namespace megatrain::test
