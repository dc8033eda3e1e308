// A trainer of one's own, saved and resumed as docs/checkpoints.md shows.
#include <filesystem>
#include <vector>

#include "engine/fixtures.hpp"
#include "megatrain/io/checkpoints/checkpoint_folder.hpp"
#include "support/temp_dir.hpp"

namespace megatrain::test {
namespace {

/// One process's life: it goes on from what `folder` holds, with its tiles in `tier`.
Tensors train_until(Index steps, const std::filesystem::path& folder, const AnyOptimizer& optimizer,
                    Tier tier) {
  Plan plan{.tiles = std::vector<TilePlan>(mixed_tiles, {.tier = tier})};
  plan.tiles[0].tier = Tier::device;
  const auto backend = make_test_backend();
  MixedTrainer<bf16> trainer(*backend, mixed_model(true), optimizer,
                             {.batch_size = 1, .seq_len = 6, .disk = folder.parent_path(), .plan = plan});
  const auto batch = [](Index step) { return random_batch(1, 6, static_cast<std::uint64_t>(step)); };
  const Schedule schedule{.peak = test_rate, .warmup = 5};
  constexpr Index save_every = 2;

  CheckpointFolder checkpoints(folder, {.keep = 2});
  for (Index step = checkpoints.resume(trainer.parameters()).step + 1; step <= steps; ++step) {
    trainer.step(batch(step), schedule(step));
    if (step % save_every == 0) checkpoints.save(trainer.parameters(), {.step = step});
  }
  return weights_of(trainer.parameters());
}

}  // namespace

TEST_CASE("a trainer that is stopped and resumed in another tier ends with the unbroken one's bits") {
  for (const AnyOptimizer& optimizer : std::vector<AnyOptimizer>{test_adamw, AdamWBf16{}, Adafactor{}}) {
    const TempDir dir;
    const Tensors stopped = train_until(3, dir / "broken", optimizer, Tier::disk);
    const Tensors unbroken = train_until(5, dir / "whole", optimizer, Tier::host);
    CHECK(stopped != unbroken);
    CHECK(train_until(5, dir / "broken", optimizer, Tier::host) == unbroken);
    CHECK(CheckpointFolder(dir / "broken").steps() == std::vector<Index>{2, 4});
  }
}

}  // namespace megatrain::test
