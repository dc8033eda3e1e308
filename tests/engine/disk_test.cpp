// Tiles on disk give the bits of tiles in RAM.
#include <string>
#include <variant>
#include <vector>

#include "engine/fixtures.hpp"
#include "support/backend.hpp"
#include "support/file_faults.hpp"
#include "support/temp_dir.hpp"

namespace megatrain::test {
namespace {

/// Adafactor keeps the table on the device.
Plan plan_in(Tier tier, const AnyOptimizer& optimizer, Index waves = 1) {
  Plan plan{.micro_batch = 1, .waves = waves, .tiles = std::vector<TilePlan>(mixed_tiles, {.tier = tier})};
  if (std::holds_alternative<Adafactor>(optimizer)) plan.tiles[0].tier = Tier::device;
  return plan;
}

}  // namespace

TEST_CASE("a run on disk gives the very weights of one in RAM, for every optimizer and schedule") {
  const auto batches = random_batches(2, 6);
  for (const AnyOptimizer& optimizer : std::vector<AnyOptimizer>{test_adamw, AdamWBf16{}, Adafactor{}}) {
    for (const double clip : {0.0, 0.5}) {
      for (const Index waves : {1, 2}) {
        INFO("optimizer ", optimizer.index(), ", clip ", clip, ", waves ", waves);
        const auto run = [&](Tier tier) {
          return streamed_run<bf16>(mixed_model((clip > 0) == (waves == 1)),
                                    {.clip = clip, .plan = plan_in(tier, optimizer, waves)}, batches,
                                    optimizer);
        };
        const Run on_disk = run(Tier::disk);
        CHECK(on_disk.after != on_disk.before);
        CHECK(on_disk.after == run(Tier::host).after);
      }
    }
  }
}

TEST_CASE("weights written to a store on disk are those of the next pass") {
  const auto backend = make_test_backend();
  const TempDir folder;
  const Batch batch = random_batch(2, 6, 1);
  const TrainerOptions options{
      .batch_size = 2, .seq_len = 6, .disk = folder.path(), .plan = plan_in(Tier::disk, test_adamw)};
  MixedTrainer<float> trainer(*backend, mixed_model(false), test_adamw, options);
  const double first = trainer.evaluate(batch).loss_sum;
  trainer.step(batch, test_rate);
  CHECK(trainer.evaluate(batch).loss_sum < first);
  trainer.parameters().initialize(0);
  CHECK(trainer.evaluate(batch).loss_sum == first);
  CHECK(trainer.forecast().disk_bytes > 0);
}

TEST_CASE("a failed read or write of the disk tier is an error that names the folder") {
  const auto backend = make_test_backend();
  const TempDir folder;
  for (const FileCall call : {FileCall::read, FileCall::write}) {
    const TrainerOptions options{
        .batch_size = 2, .seq_len = 6, .disk = folder.path(), .plan = plan_in(Tier::disk, test_adamw)};
    MixedTrainer<float> trainer(*backend, mixed_model(true), test_adamw, options);
    const FileFault fault({.calls = {call}, .nth = 12, .error = call == FileCall::read ? EIO : ENOSPC});
    const auto train = [&] {
      trainer.step(random_batch(2, 6, 1), test_rate);
      trainer.parameters();
    };
    CHECK_THROWS_WITH_AS(train(), doctest::Contains(folder.path().c_str()), IoError);
  }
}

}  // namespace megatrain::test
