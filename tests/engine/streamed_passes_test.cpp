// The passes on their own, with gradients that the test dictates.
#include <cmath>
#include <limits>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "engine/fixtures.hpp"
#include "support/backend.hpp"

namespace megatrain::test {
namespace {

struct FillGradient {
  Matrix<float> grads;
  float value;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const { grads.data[i] += value; }
};

template <Scalar T>
struct Dictated {
  static constexpr Index tiles = 6;
  static constexpr Index size = 37;

  std::unique_ptr<TestBackend> backend = make_test_backend();
  TestPasses<T> passes;

  Dictated(double clip, Placement placement)
      : passes(*backend, layouts(), {AdamW{.weight_decay = 0}},
               {.clip = clip, .placements = std::vector<Placement>(tiles, placement), .threads = 2}) {}

  static std::vector<Layout> layouts() {
    std::vector<Layout> all;
    for (Index i = 0; i < tiles; ++i)
      all.emplace_back(std::vector<Param>{{std::to_string(i), {size}, Init::ones()}});
    return all;
  }

  /// Every gradient is 0.01, but that of `bad_tile`.
  StepOutcome step(double rate, Index bad_tile = -1) {
    passes.begin_step(rate);
    passes.backward(0, tiles, [&](const BoundTile<T>& tile) {
      const float value = tile.index == bad_tile ? std::numeric_limits<float>::infinity() : 0.01F;
      passes.stream().for_each(size, FillGradient{tile.grads[0], value});
    });
    return passes.end_step();
  }

  /// A tile's last weight and its two moments.
  std::vector<float> state(Index tile) {
    const ParameterStore& store = passes.parameters();
    std::vector<float> values(3, store.read(std::to_string(tile)).back());
    for (const int k : {0, 1})
      store.read_moment(std::to_string(tile), k, size - 1, view_of(values).slice(k + 1, 1));
    return values;
  }
};

constexpr Placement every_placement[] = {
    {Tier::host, UpdateSite::host}, {Tier::host, UpdateSite::device}, {Tier::device, UpdateSite::host}};

TEST_CASE("other rows of a table cannot be selected between the waves of a step") {
  const auto backend = make_test_backend();
  TestPasses<float> passes(*backend, {Layout({{"table", {9, 4}}})}, {AdamW{.weight_decay = 0}},
                           {.waves = 2, .table = TableOptions{2}, .threads = 1});
  const std::vector<Token> first{3}, second{5};
  const auto wave = [&] {
    passes.backward(0, 1, [&](const BoundTile<float>& tile) {
      passes.stream().for_each(4, FillGradient{tile.grads[0], 1});
    });
  };
  passes.begin_step(0.5, 2);
  passes.select_rows(view_of(first));
  wave();
  CHECK_THROWS_WITH_AS(passes.select_rows(view_of(second)), doctest::Contains("all its waves at once"),
                       InvalidArgument);
  wave();
  passes.end_step();
  passes.select_rows(view_of(second));
  const std::vector<float> table = passes.parameters().read("table");
  for (Index i = 0; i < 36; ++i) CHECK(view_of(table)[i] == doctest::Approx(i / 4 == 3 ? -0.5 : 0));
}

}  // namespace

TEST_CASE("with clipping, one Inf changes no state, and later steps are as if it had not been") {
  for (const Placement placement : every_placement) {
    Dictated<bf16> run(1, placement);
    Dictated<bf16> clean(1, placement);
    CHECK(run.step(0.1).grad_norm == doctest::Approx(0.01 * std::sqrt(6 * 37)));
    const StepOutcome outcome = run.step(0.1, 3);
    CHECK(outcome.updated_tiles == 0);
    CHECK(std::isinf(outcome.grad_norm));
    run.step(0.1);
    clean.step(0.1);
    clean.step(0.1);
    for (Index i = 0; i < 6; ++i) CHECK(run.state(i) == clean.state(i));
  }
}

TEST_CASE("without clipping, an Inf is never written, and the outcome says how far the step got") {
  for (const Placement placement : every_placement) {
    Dictated<bf16> run(0, placement);
    Dictated<bf16> clean(0, placement);
    CHECK(run.step(0.1, 3).updated_tiles == 2);
    CHECK_FALSE(run.step(0.1).skipped());
    clean.step(0.1);
    for (Index i = 0; i <= 3; ++i) CHECK(run.state(i) == clean.state(i));
    clean.step(0.1);
    for (Index i = 4; i < 6; ++i) CHECK(run.state(i) == clean.state(i));
  }
}

TEST_CASE("an exception in a pass reaches the caller, and the passes then refuse work") {
  Dictated<bf16> run(0, {});
  run.passes.begin_step(0.1);
  CHECK_THROWS_WITH(run.passes.backward(0, 6,
                                        [](const BoundTile<bf16>& tile) {
                                          if (tile.index == 2) throw std::runtime_error("from a layer");
                                        }),
                    "from a layer");
  CHECK_THROWS_AS(run.passes.end_step(), InvalidArgument);
  CHECK_THROWS_AS(run.step(0.1), InvalidArgument);
  CHECK_THROWS_AS(run.passes.parameters(), InvalidArgument);
}

TEST_CASE("passes used out of order say what is wrong") {
  Dictated<bf16> run(1, {});
  const auto nothing = [](const BoundTile<bf16>& /*tile*/) {};
  CHECK_THROWS_WITH(run.passes.backward(0, 6, nothing), "tile 5: backward needs begin_step");
  CHECK_THROWS_WITH(run.passes.forward(6, 7, nothing), "there is no tile 6 among 6");
  CHECK_THROWS_WITH(run.passes.begin_step(0.1, 2), "a step can have 1 to 1 waves, not 2");
  run.passes.begin_step(0.1);
  run.passes.backward(1, 6, nothing);
  CHECK_THROWS_WITH(run.passes.end_step(), "end_step: tile 0 had 0 of its 1 backward calls");
  CHECK_THROWS_WITH(run.passes.forward(1, 2, nothing), "tile 1 has had its last backward call of this step");
}

}  // namespace megatrain::test
