#include "megatrain/optim/offloaded_optimizer.hpp"

#include <cmath>
#include <cstddef>
#include <memory>
#include <stdexcept>
#include <vector>

#include "megatrain/memory/host_arena.hpp"
#include "megatrain/optim/adamw.hpp"
#include "support/backend.hpp"
#include "support/numbers.hpp"

namespace megatrain::test {
namespace {

/// One tensor on the host, with a gradient that stays the same.
struct HostTensor {
  std::unique_ptr<TestBackend> backend = make_test_backend();
  HostArena<TestBackend> arena{*backend, 16 * MiB};
  ParameterStore store;
  HostView<float> gradient;

  HostTensor(Index size, DType type, Init init)
      : store(*backend, {layout(size, init)},
              {TileStorage::allocate(arena, layout(size, init).size(), type, 2)}),
        gradient(arena.allocate<float>("gradient", size)) {
    store.initialize(1, 1);
    for (Index i = 0; i < size; ++i) gradient[i] = Random(2).normal_pair(i).first;
  }

  static Layout layout(Index size, Init init) { return Layout({{"w", {1, size}, init}}); }

  [[nodiscard]] Update update(Index step, double rate, UpdateSite site) const {
    return {.tile = store.storage(0),
            .spans = spans_of(store.layout(0)),
            .gradient = gradient.as<const std::byte>(),
            .gradient_type = DType::fp32,
            .gradient_scale = 0.5F,
            .learning_rate = rate,
            .step = step,
            .site = site};
  }

  std::vector<float> train(AdamW rule, OffloadOptions options, Index steps, double rate,
                           UpdateSite site = {}) {
    options.type = store.storage(0).type;
    OffloadedOptimizer optimizer(*backend, rule, options);
    for (Index step = 1; step <= steps; ++step) optimizer.wait(optimizer.submit(update(step, rate, site)));
    return store.read("w");
  }
};

/// A rule whose workers fail from the second step on.
struct Failing : AdamW {
  [[nodiscard]] Rule rule(const UpdateContext& context) const {
    if (context.step > 1) throw std::runtime_error("from a worker");
    return AdamW::rule(context);
  }
};

}  // namespace

TEST_CASE("every instruction set and every site gives AdamW on the fp32 master") {
  constexpr Index size = 300'001;
  const AdamW rule{.epsilon = 0.1, .weight_decay = 0.3};
  for (const DType type : {DType::bf16, DType::fp32}) {
    const HostTensor start(size, type, Init::normal(1));
    const std::vector<float> first = start.store.read("w");
    std::vector<double> expected(first.begin(), first.end());
    for (Index i = 0; i < size; ++i) {
      // With a constant gradient, the corrected moments are it and its square.
      const double g = 0.5 * start.gradient[i];
      double& w = view_of(expected)[i];
      for (int step = 0; step < 2; ++step) w -= 0.1 * (0.3 * w + g / (std::abs(g) + 0.1));
    }
    const auto error = [&](const OffloadOptions& options, UpdateSite site) {
      return relative_error(HostTensor(size, type, Init::normal(1)).train(rule, options, 2, 0.1, site),
                            expected);
    };
    for (const Simd simd : {Simd::portable, Simd::avx2, Simd::avx512}) {
      if (simd <= best_simd()) CHECK(error({.threads = 3, .simd = simd}, UpdateSite::host) < 2e-7);
    }
    for (const UpdateSite site : {UpdateSite::device, UpdateSite::shared}) {
      CHECK(error({.threads = 1, .device_lanes = 3, .device_piece = 16384}, site) < 2e-7);
    }
  }
}

TEST_CASE("where spans end changes no bit") {
  const auto run = [](Index span_size) {
    const HostTensor tensor(1280, DType::bf16, Init::normal(1));
    OffloadedOptimizer optimizer(*tensor.backend, AdamW{}, {.threads = 1});
    for (Index step = 1; step <= 3; ++step) {
      Update update = tensor.update(step, 0.1, UpdateSite::host);
      update.spans.clear();
      for (Index at = 0; at < 1280; at += span_size) update.spans.push_back({at, span_size, at, true});
      optimizer.wait(optimizer.submit(update));
    }
    return tensor.store.read("w");
  };
  CHECK(run(5) == run(1280));
}

TEST_CASE("1,000 steps at 1e-6 move a bf16 weight of 1.0 exactly as far as an fp32 one") {
  const auto run = [](DType type) {
    return HostTensor(33, type, Init::ones()).train({.weight_decay = 0}, {.threads = 1}, 1000, 1e-6);
  };
  const std::vector<float> weights = run(DType::bf16);
  CHECK(weights == run(DType::fp32));
  for (const float weight : weights)
    CHECK(std::abs(weight - 1) == doctest::Approx(1e-3).epsilon(0.05).scale(0));
}

TEST_CASE("moments that decay away become zero, not subnormal") {
  HostTensor tensor(5, DType::bf16, Init::ones());
  std::vector<float> moments(5, 2e-38F);
  tensor.store.write_moment("w", 0, 0, view_of(moments));
  for (float& g : tensor.gradient) g = 0;
  tensor.train({.beta1 = 0.5}, {.threads = 1}, 1, 0.1);
  tensor.store.read_moment("w", 0, 0, view_of(moments));
  CHECK(moments == std::vector<float>(5, 0));
}

TEST_CASE("a gate decides whether an update runs") {
  HostTensor tensor(5, DType::bf16, Init::ones());
  OffloadedOptimizer optimizer(*tensor.backend, AdamW{}, {.threads = 1});
  optimizer.wait(optimizer.submit(tensor.update(1, 0.1, {}), [] { return false; }));
  CHECK(tensor.store.read("w") == std::vector<float>(5, 1));
  optimizer.wait(optimizer.submit(tensor.update(1, 0.1, {}), [] { return true; }));
  CHECK(tensor.store.read("w")[4] != 1);
  const auto failing =
      optimizer.submit(tensor.update(2, 0.1, {}), []() -> bool { throw std::runtime_error("gate"); });
  CHECK_THROWS_WITH(optimizer.wait(failing), "gate");
}

TEST_CASE("a worker's error reaches every wait") {
  for (const UpdateSite site : {UpdateSite::host, UpdateSite::device}) {
    const HostTensor tensor(5, DType::bf16, Init::ones());
    OffloadedOptimizer optimizer(*tensor.backend, Failing{},
                                 {.threads = 1, .device_lanes = 1, .device_piece = 128});
    optimizer.wait(optimizer.submit(tensor.update(1, 0.1, site)));
    CHECK_THROWS_WITH(optimizer.wait(optimizer.submit(tensor.update(2, 0.1, site))), "from a worker");
    CHECK_THROWS_WITH(optimizer.wait(optimizer.submit(tensor.update(3, 0.1, site))), "from a worker");
  }
}

TEST_CASE("bad settings and spans are refused at once") {
  const HostTensor tensor(5, DType::bf16, Init::ones());
  CHECK_THROWS_AS(OffloadedOptimizer(*tensor.backend, AdamW{.beta1 = 1}), InvalidArgument);
  CHECK_THROWS_AS(OffloadedOptimizer(*tensor.backend, AdamW{.epsilon = 0}), InvalidArgument);
  OffloadedOptimizer optimizer(*tensor.backend, AdamW{}, {.threads = 1});
  Update update = tensor.update(1, 0.1, {});
  update.spans[0].size = 6;
  CHECK_THROWS_AS(optimizer.submit(update), InvalidArgument);
}

}  // namespace megatrain::test
