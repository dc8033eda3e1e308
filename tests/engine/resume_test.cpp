// A trainer of one's own, saved and resumed as docs/library.md shows.
#include <filesystem>
#include <string>
#include <vector>

#include "engine/fixtures.hpp"
#include "megatrain/io/checkpoints/checkpoint_folder.hpp"
#include "support/temp_dir.hpp"

namespace megatrain::test {
namespace {

/// One process's life: it goes on from what `folder` holds, with its tiles in `tier`.
Tensors train_until(Index steps, const std::filesystem::path& folder, const AnyOptimizer& optimizer,
                    Tier tier, const Tuning& tuning = {}) {
  Plan plan{.tiles = std::vector<TilePlan>(mixed_tiles, {.tier = tier})};
  plan.tiles[0].tier = Tier::device;
  LanguageModel model = mixed_model(true);
  model.tuning = tuning;
  const auto backend = make_test_backend();
  MixedTrainer<bf16> trainer(*backend, model, optimizer,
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

TEST_CASE("trained token rows resume with the unbroken run's bits") {
  const Tuning tuning{.lora = Lora{2, 4, {"v_proj"}}, .token_rows = {.embedding = {130, 5}}};
  const std::string rows = trained_rows_name("model.embed_tokens.weight");
  for (const AnyOptimizer& optimizer : std::vector<AnyOptimizer>{test_adamw, AdamWBf16{}, Adafactor{}}) {
    const TempDir dir;
    const Tensors stopped = train_until(2, dir / "broken", optimizer, Tier::host, tuning);
    const Tensors unbroken = train_until(3, dir / "whole", optimizer, Tier::host, tuning);
    CHECK(stopped.at(rows) != unbroken.at(rows));
    CHECK(train_until(3, dir / "broken", optimizer, Tier::host, tuning) == unbroken);
  }
}

}  // namespace megatrain::test
