#include <doctest/doctest.h>

#include <algorithm>
#include <string>
#include <variant>
#include <vector>

#include "megatrain/cpu/backend.hpp"
#include "megatrain/engine/planner.hpp"
#include "megatrain/models/presets.hpp"
#include "megatrain/optim/adafactor.hpp"
#include "megatrain/optim/adamw.hpp"
#include "megatrain/optim/frozen.hpp"

namespace megatrain::test {
namespace {

template <Optimizer O = AdamW>
Forecast plan_preset(const char* name, TrainerOptions options, const Machine& machine = {}) {
  if (options.batch_size == 0) options.batch_size = 32;
  if (options.seq_len == 0) options.seq_len = 2048;
  return plan_training(make_model(llama_preset(name)), O{}, DType::bf16, options, machine);
}

Index bytes_named(const std::vector<Allocation>& allocations, const std::string& name = "") {
  Index total = 0;
  for (const Allocation& a : allocations) total += name.empty() || a.name == name ? a.bytes : 0;
  return total;
}

bool mentions(const std::string& text, const char* part) { return text.find(part) != std::string::npos; }

}  // namespace

TEST_CASE("model FLOPs are counted without recomputation") {
  CHECK(plan_preset("qwen2.5-3b", {.batch_size = 1}).flops_per_token ==
        doctest::Approx(19.4e9).epsilon(0.002));
  CHECK(plan_preset("qwen2.5-7b", {.batch_size = 1}).flops_per_token ==
        doctest::Approx(43.7e9).epsilon(0.002));
}

/// A GPU without memory of its own, which reports little as free since the page cache holds the rest.
struct IntegratedGpu : CpuBackend {
  static DeviceInfo info() { return {"GB10", true, {}, 121, 48, true}; }
  static DeviceMemory memory() { return {.free = MiB}; }
};

TEST_CASE("memory that the host and the GPU share is counted once") {
  Machine machine = describe_machine(IntegratedGpu());
  CHECK(machine.gpu_bytes == machine.host_bytes);
  machine.gpu_bytes = machine.host_bytes = 118 * GiB;
  const Forecast f = plan_preset("qwen2.5-7b", {.batch_size = 4}, machine);
  CHECK(f.fits);
  CHECK(bytes_named(f.host_allocations, "the GPU's share") >= f.gpu_bytes);
  CHECK(f.host_bytes <= 118 * GiB);

  CHECK_FALSE(plan_preset("qwen2.5-14b", {.batch_size = 1}, machine).fits);
  machine.shares_memory = false;
  CHECK(plan_preset("qwen2.5-14b", {.batch_size = 4}, machine).fits);
}

TEST_CASE("pure streaming costs 12 bytes a parameter on the host, and 2 more for kept gradients") {
  const Forecast f = plan_preset("qwen2.5-7b", {.choices = {.pure_streaming = true}});
  CHECK(f.parameters == 7'615'616'512);
  const auto per_parameter = [&](const char* name) {
    return static_cast<double>(bytes_named(f.host_allocations, name)) / static_cast<double>(f.parameters);
  };
  CHECK(per_parameter("weights") + per_parameter("master remainders") + per_parameter("optimizer state") ==
        doctest::Approx(12).epsilon(1e-4));
  CHECK(per_parameter("gradients") <= 2);
  CHECK(bytes_named(f.gpu_allocations, "weights") == 0);
  CHECK(bytes_named(f.gpu_allocations, "optimizer staging") == 0);
  const Forecast unclipped =
      plan_preset("qwen2.5-7b", {.clip = 0, .choices = {.waves = 1, .pure_streaming = true}});
  CHECK(bytes_named(unclipped.host_allocations, "gradients") < GiB / 2);  // The table's rows alone.
}

TEST_CASE("plans keep their budgets, add up, and are no slower with more memory") {
  double slower = 1e9;
  for (const Index budget : {10, 16, 24, 40, 79}) {
    CAPTURE(budget);
    const Forecast f = plan_preset("qwen2.5-7b", {.budgets = {budget * GiB, 115 * GiB}});
    REQUIRE(f.fits);
    CHECK(f.gpu_bytes <= budget * GiB);
    CHECK(f.host_bytes <= 115 * GiB);
    CHECK(bytes_named(f.gpu_allocations) == f.gpu_bytes);
    CHECK(bytes_named(f.host_allocations) == f.host_bytes);
    CHECK(f.step_seconds <= slower * 1.001);
    slower = f.step_seconds;
  }
}

TEST_CASE("a batch whose activations fit nowhere runs in waves") {
  const Forecast f = plan_preset("qwen2.5-3b", {.batch_size = 1024, .budgets = {24 * GiB, 80 * GiB}});
  CHECK(f.fits);
  CHECK(f.plan.waves > 1);
}

TEST_CASE("state that the host cannot hold is shared with the GPU") {
  const Forecast f = plan_preset("qwen2.5-14b", {.budgets = {139 * GiB, 120 * GiB}});
  CHECK(f.fits);
  CHECK(bytes_named(f.gpu_allocations, "optimizer state") > 30 * GiB);
}

TEST_CASE("a resident layer's kept gradient lies where its saved results were") {
  const auto plan_with = [](double clip) {
    return plan_preset(
        "qwen2.5-3b",
        {.batch_size = 4, .clip = clip, .choices = {.micro_batch = 4, .waves = 1, .resident_tiles = 38}});
  };
  const Index table = Index{151'936} * 2048;
  CHECK(plan_with(1).gpu_bytes - plan_with(0).gpu_bytes <= 2 * table + MiB);
}

TEST_CASE("every choice can be overridden") {
  const Forecast f = plan_preset("qwen2.5-3b", {.choices = {.micro_batch = 3,
                                                            .waves = 2,
                                                            .resident_tiles = 4,
                                                            .ring_depth = 3,
                                                            .save_level = 2,
                                                            .activations = Tier::host,
                                                            .update = UpdateSite::device}});
  CHECK(f.plan.micro_batch == 3);
  CHECK(f.plan.waves == 2);
  CHECK(f.plan.ring_depth == 3);
  for (Index i = 1; i <= 36; ++i) {
    const TilePlan tile = view_of(f.plan.tiles)[i];
    CHECK(tile.tier == (i < 4 ? Tier::device : Tier::host));
    CHECK(tile.save_level == 2);
    CHECK(tile.activations == Tier::host);
    CHECK(tile.update == UpdateSite::device);
  }
  CHECK(plan_preset("qwen2.5-3b", {.plan = f.plan}).gpu_bytes == f.gpu_bytes);
}

TEST_CASE("a deterministic plan shares no update by timing") {
  Machine machine;
  machine.kernels.deterministic = true;
  const auto tiles = plan_preset("qwen2.5-7b", {}, machine).plan.tiles;
  CHECK(std::ranges::none_of(tiles, [](const TilePlan& tile) { return tile.update == UpdateSite::shared; }));
}

TEST_CASE("a run that cannot fit is told its need, the limit and what would fit") {
  const Forecast f = plan_preset("qwen2.5-7b", {.batch_size = 4, .budgets = {12 * GiB, 93 * GiB}});
  REQUIRE_FALSE(f.fits);
  CAPTURE(f.problem);
  CHECK(mentions(f.problem, format_bytes(f.host_bytes).c_str()));
  CHECK(mentions(f.problem, "the budget allows 93.00 GiB"));
  CHECK(mentions(f.problem, "without clipping"));
  CHECK(plan_preset("qwen2.5-7b", {.batch_size = 4, .budgets = {f.gpu_bytes, f.host_bytes}}).fits);

  const Forecast huge = plan_preset("qwen2.5-72b", {.batch_size = 4});
  CHECK(huge.gpu_bytes <= huge.gpu_budget);  // Only the host is asked to grow.
  CHECK(mentions(huge.problem, "of host memory"));

  const Forecast forced =
      plan_preset("qwen2.5-7b", {.budgets = {16 * GiB}, .choices = {.resident_tiles = 20}});
  CHECK(mentions(forced.problem, "left to the planner"));
}

TEST_CASE("a run that a cgroup has no room for is told which limit that is") {
  Machine machine;
  machine.host_bytes = 8 * GiB;
  machine.host_limited_by = "the cgroup limit in /sys/fs/cgroup/memory.max";
  const Forecast f = plan_preset("qwen2.5-14b", {.batch_size = 4}, machine);
  CAPTURE(f.problem);
  CHECK(mentions(f.problem, "where the cgroup limit in /sys/fs/cgroup/memory.max allows 8.00 GiB"));
  CHECK(mentions(f.problem, "It would fit with"));
}

TEST_CASE("impossible choices are refused") {
  for (const PlanChoices& choices :
       {PlanChoices{.micro_batch = 0}, PlanChoices{.waves = 0}, PlanChoices{.waves = 33},
        PlanChoices{.ring_depth = 0}, PlanChoices{.resident_tiles = 39}, PlanChoices{.save_level = -1},
        PlanChoices{.resident_tiles = 1, .pure_streaming = true}}) {
    CHECK_THROWS_AS(plan_preset("qwen2.5-3b", {.choices = choices}), InvalidArgument);
  }
  CHECK_THROWS_AS(plan_preset("qwen2.5-3b", {.clip = -1}), InvalidArgument);
  CHECK_THROWS_AS(plan_preset("qwen2.5-3b", {.plan = Plan{}}), InvalidArgument);
}

TEST_CASE("AdamW in bf16 costs 6 bytes a parameter") {
  const Forecast f = plan_preset<AdamWBf16>("qwen2.5-7b", {.choices = {.pure_streaming = true}});
  CHECK(bytes_named(f.host_allocations, "master remainders") == 0);
  CHECK(static_cast<double>(bytes_named(f.host_allocations, "weights") +
                            bytes_named(f.host_allocations, "optimizer state")) ==
        doctest::Approx(6.0 * static_cast<double>(f.parameters)).epsilon(1e-4));
}

TEST_CASE("gpt-120b fits an H200 with Adafactor and 122 GiB of RAM, or with AdamW and 1.5 TB") {
  const GptModel model = make_model(gpt_preset("gpt-120b"));
  TrainerOptions options{.batch_size = 2, .seq_len = 2048, .clip = 0, .budgets = {139 * GiB, 122 * GiB}};
  const Forecast f = plan_training(model, Adafactor{}, DType::bf16, options, Machine{});
  REQUIRE(f.fits);
  CHECK(f.parameters > 120'000'000'000);
  CHECK(bytes_named(f.gpu_allocations, "optimizer state") < GiB / 8);
  for (const char* name : {"gradients", "gradient transfers", "optimizer staging", "master remainders"}) {
    CHECK(bytes_named(f.gpu_allocations, name) + bytes_named(f.host_allocations, name) == 0);
  }
  const auto tiles = view_of(f.plan.tiles);
  for (Index i = 2; i < 66; ++i)
    CHECK((tiles[i].tier != tiles[i + 1].tier || tiles[i].tier != tiles[i + 2].tier));

  options.batch_size = 32;
  options.budgets.host_bytes = 1'500'000'000'000;
  CHECK(plan_training(model, AdamW{}, DType::bf16, options, Machine{}).fits);
}

TEST_CASE("a frozen model is planned without state, gradients or saved activations") {
  const Forecast f = plan_preset<Frozen>("qwen2.5-7b", {.budgets = {8 * GiB}});
  CHECK(f.fits);
  for (const char* name : {"optimizer state", "gradients", "gradient sums", "saved activations"}) {
    CHECK(bytes_named(f.gpu_allocations, name) + bytes_named(f.host_allocations, name) == 0);
  }
}

TEST_CASE("the disk takes just what fits nowhere else, spread over the layers") {
  const auto plan_with = [](Index host_bytes, Index disk_bytes, PlanChoices choices = {}) {
    choices.micro_batch = 2;
    choices.waves = 1;
    choices.save_level = 0;
    return plan_preset("qwen2.5-7b",
                       {.batch_size = 4, .budgets = {24 * GiB, host_bytes, disk_bytes}, .choices = choices});
  };
  const auto tiers = [](const Forecast& f) {
    std::string letters;
    for (const TilePlan& tile : f.plan.tiles) letters += "hGd"[static_cast<int>(tile.tier)];
    return letters;
  };
  const Forecast roomy = plan_with(115 * GiB, 500 * GiB);
  CHECK(roomy.disk_bytes == 0);

  const Forecast tight = plan_with(70 * GiB, 500 * GiB);
  REQUIRE(tight.fits);
  CHECK(tight.host_bytes > 66 * GiB);  // A layer has 3 GiB.
  CHECK(tight.disk_bytes == bytes_named(tight.disk_allocations));
  CHECK(tight.step_seconds > static_cast<double>(tight.disk_bytes) / Machine{}.disk_write_bandwidth);
  CHECK_FALSE(mentions(tiers(tight), "dd"));
  CHECK(tiers(tight).front() == 'h');

  const Forecast least = plan_with(10 * GiB, 500 * GiB, {.pure_streaming = true});
  CHECK(least.fits);
  CHECK(tiers(least) == std::string(30, 'd'));
  CHECK(std::ranges::count(tiers(plan_with(115 * GiB, 500 * GiB, {.disk_tiles = 5})), 'd') == 5);

  CHECK(mentions(plan_with(70 * GiB, 0).problem, "GiB on disk, where no folder is given"));
  CHECK(mentions(plan_with(70 * GiB, 5 * GiB).problem, " on disk, where the budget allows 5.00 GiB"));
  CHECK_THROWS_AS(plan_with(115 * GiB, 0, {.disk_tiles = 5}), InvalidArgument);
  CHECK_THROWS_AS(plan_with(115 * GiB, GiB, {.activations = Tier::disk}), InvalidArgument);
}

}  // namespace megatrain::test
