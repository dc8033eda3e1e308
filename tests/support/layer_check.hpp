// What every block must pass.
#pragma once

#include <cstddef>
#include <vector>

#include "megatrain/layers/gradient_check.hpp"
#include "support/op_check.hpp"

namespace megatrain::test {

template <class T, class L>
struct LayerRun {
  detail::LayerRunner<TestBackend, L, T> runner;
  detail::LayerValues values;

  LayerRun(TestBackend& backend, const L& layer, const GradientCheckOptions& options)
      : runner(backend, layer, options.width, options.length, detail::positions_of(options), options.tuning),
        values(detail::lively_values(runner.layout(), options.sequences * options.length * options.width,
                                     Random(1))) {
    for (float& value : values.input) value = static_cast<float>(bf16(value));
    for (float& value : values.tile) value = static_cast<float>(bf16(value));
  }

  /// The output, the input's gradient and each parameter's.
  std::vector<std::vector<float>> results(int save_level) {
    std::vector<std::vector<float>> all{runner.forward(values, save_level)};
    const auto grads = runner.backward(exact_values(detail::count(values.input), 2));
    all.push_back(grads.input);
    for (std::size_t i = 0; i < runner.layout().params().size(); ++i) {
      const auto first = grads.tile.begin() + runner.layout().offset(i);
      all.emplace_back(first, first + runner.layout().params()[i].size());
    }
    return all;
  }
};

/// Finite differences in fp32; bf16 close to fp32; and in both, the same results at every save level.
template <class L>
void check_layer(const L& layer, const GradientCheckOptions& options, int save_levels) {
  const auto backend = make_test_backend();
  const GradientReport report = check_gradients(*backend, layer, options);
  CHECK_MESSAGE(report.passed(), report);

  LayerRun<float, L> fp32(*backend, layer, options);
  LayerRun<bf16, L> half(*backend, layer, options);
  CHECK(fp32.runner.highest_save_level() == save_levels);
  const auto exact = fp32.results(0);
  const auto rounded = half.results(0);
  // Fused attention adds in no fixed order, which may tip a rounding to bf16.
  const double unrepeatable = backend->info().kernels.fused_attention ? rounding_error<bf16> : 0;
  for (int level = 0; level <= save_levels; ++level) {
    CAPTURE(level);
    CHECK(fp32.results(level) == exact);
    const auto again = half.results(level);
    for (std::size_t result = 0; result < exact.size(); ++result) {
      CAPTURE(result);
      CHECK(relative_error(again[result], rounded[result]) <= unrepeatable);
      CHECK(relative_error(again[result], exact[result]) < 8 * rounding_error<bf16>);
    }
  }
}

/// A row of two packed samples gives what each gives alone, and gradients that are their sum.
template <class L>
void check_packing(const L& layer, Index width) {
  const auto backend = make_test_backend();
  LayerRun<float, L> packed(
      *backend, layer, {.width = width, .sequences = 1, .length = 13, .positions = positions_for({5, 8})});
  const auto output_grad = random_values(13 * width, 3);
  const auto output = packed.runner.forward(packed.values);
  const auto grads = packed.runner.backward(output_grad);

  std::vector<float> sum(grads.tile.size());
  for (const auto& sample : {std::pair{0, 5}, std::pair{5, 13}}) {
    const auto part = [&](const std::vector<float>& all) {
      return std::vector<float>(all.begin() + sample.first * width, all.begin() + sample.second * width);
    };
    LayerRun<float, L> alone(*backend, layer,
                             {.width = width, .sequences = 1, .length = sample.second - sample.first});
    CHECK(relative_error(alone.runner.forward({part(packed.values.input), packed.values.tile}),
                         part(output)) < 1e-5);
    const auto own = alone.runner.backward(part(output_grad));
    CHECK(relative_error(own.input, part(grads.input)) < 1e-5);
    for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += own.tile[i];
  }
  CHECK(relative_error(grads.tile, sum) < 1e-5);
}

}  // namespace megatrain::test
