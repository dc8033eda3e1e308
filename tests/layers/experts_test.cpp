#include <algorithm>
#include <cmath>
#include <cstddef>
#include <iterator>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/layers/block.hpp"
#include "support/backend.hpp"
#include "support/layer_check.hpp"

namespace megatrain::test {
namespace {

/// The part as a layer of its own, with a residual.
struct ExpertsAlone {
  Experts experts;
  bool ample_scratch = false;

  [[nodiscard]] std::vector<Param> params() const { return experts.params(); }

  template <class Stream, class T>
  void forward(ForwardPass<Stream, T>& pass) const {
    pass.ample_scratch = ample_scratch;
    const auto state = experts.start(pass);
    // NOLINTNEXTLINE(cppcoreguidelines-slicing): a part takes a copy, as it does from a block.
    experts.finish(pass, state, pass.output, pass.input);
  }

  template <class Stream, class T>
  void backward(BackwardPass<Stream, T>& pass) const {
    pass.ample_scratch = ample_scratch;
    const auto state = experts.start(pass);
    experts.backward(pass, state);
    combine(pass.stream, pass.input_grad, 1, pass.output_grad, pass.input_grad);
  }
};

constexpr Index experts_width = 10;

Experts five_experts(bool bias) {
  return {.router = {experts_width, {{"router", 5}}, bias},
          .expert = {.up = {experts_width, {{"gate", 7}, {"up", 7}}, bias},
                     .down = {7, {{"down", experts_width}}, bias}}};
}

/// One token through the mixture, in double precision.
std::vector<double> plain_mixture(const Experts& experts, const Layout& layout,
                                  const std::vector<float>& tile, const std::vector<double>& x) {
  const auto apply = [&](const std::string& module, const std::vector<double>& in) {
    const std::size_t weight = layout.number(module);
    const std::size_t bias = layout.number(module, ".bias");
    std::vector<double> out;
    for (Index row = 0; row < layout.params()[weight].shape[0]; ++row) {
      const double start = layout.params()[bias].size() > 0 ? view_of(tile)[layout.offset(bias) + row] : 0;
      out.push_back(std::inner_product(
          in.begin(), in.end(), tile.begin() + layout.offset(weight) + row * detail::count(in), start));
    }
    return out;
  };
  std::vector<double> p = apply("router", x);
  for (double& value : p) value = std::exp(value);
  std::vector<std::size_t> order(p.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t e) { return -p[e]; });
  const double all =
      experts.renormalize ? p[order[0]] + p[order[1]] : std::accumulate(p.begin(), p.end(), 0.0);
  std::vector<double> y = x;
  for (const std::size_t e : {order[0], order[1]}) {
    const std::string prefix = "experts." + std::to_string(e) + '.';
    std::vector<double> z = apply(prefix + "up", x);
    const std::vector<double> gate = apply(prefix + "gate", x);
    for (std::size_t i = 0; i < z.size(); ++i) z[i] *= gate[i] / (1 + std::exp(-gate[i]));
    const std::vector<double> out = apply(prefix + "down", z);
    for (std::size_t i = 0; i < y.size(); ++i) y[i] += p[e] / all * out[i];
  }
  return y;
}

TEST_CASE("experts give each token the weighted sum of its two likeliest, also where their rows are padded") {
  const auto backend = make_test_backend();
  for (const Index length : {7, 333}) {
    ExpertsAlone layer{five_experts(length == 7)};
    layer.experts.renormalize = length == 7;
    layer.experts.batch_rows = 100;  // Fewer than an expert gets of the longer rows.
    LayerRun<float, ExpertsAlone> run(*backend, layer, {.width = experts_width, .length = length});
    std::vector<double> expected;
    for (auto x = run.values.input.begin(); x != run.values.input.end(); x += experts_width)
      std::ranges::copy(
          plain_mixture(layer.experts, run.runner.layout(), run.values.tile, {x, x + experts_width}),
          std::back_inserter(expected));
    CHECK(relative_error(run.runner.forward(run.values), expected) < 1e-5);
    CHECK(run.results(4) == run.results(0));
  }
}

TEST_CASE("experts have the right gradients") {
  ExpertsAlone layer{five_experts(false)};
  // Short steps, so that no token changes its choice.
  GradientCheckOptions options{
      .width = experts_width, .sequences = 1, .length = 5, .step = 0.002, .tolerance = 0.01};
  SUBCASE("renormalised") {}
  SUBCASE("not renormalised, with biases and a shared expert") {
    layer.experts = five_experts(true);
    layer.experts.renormalize = false;
    layer.experts.shared =
        Mlp{{experts_width, {{"shared.up", 6}}}, Activation::gelu, {6, {{"shared.down", experts_width}}}};
  }
  SUBCASE("with sigmoid scores, a selection bias and a scale") {
    Router& router = layer.experts.router;
    router.scoring = Scoring::sigmoid;
    router.fp32_logits = true;
    router.selection_bias = "selection_bias";
    router.scale = 2.5F;
  }
  SUBCASE("with a scale for each expert") { layer.experts.router.expert_scales = "scales"; }
  SUBCASE("with a gate on the shared expert") {
    layer.experts.shared = layer.experts.expert;
    layer.experts.shared_gate = Linear{experts_width, {{"shared_gate", 1}}};
  }
  SUBCASE("with a norm round each path, as in Gemma 4") {
    Experts& experts = layer.experts;
    experts.shared = experts.expert;
    experts.before_router.norm = {
        .name = "router_norm", .width = experts_width, .scale = 0.5F, .gain_name = "scale"};
    experts.before_routed.norm = {"before_routed", experts_width};
    experts.after_routed.norm = {"after_routed", experts_width, {NormKind::rms, 0.1F}};
    experts.before_shared.norm = {"before_shared", experts_width};
    experts.after_shared.norm = {"after_shared", experts_width, {NormKind::rms, 0.1F}};
  }
  SUBCASE("ungated and in a narrower latent, as in Nemotron 3") {
    Experts& experts = layer.experts;
    experts.shared = experts.expert;
    experts.expert = {{6, {{"up", 7}}}, Activation::squared_relu, {7, {{"down", 6}}}};
    experts.before_routed.projection = Linear{experts_width, {{"to_latent", 6}}, true};
    experts.after_routed.projection = Linear{6, {{"from_latent", experts_width}}, true};
  }
  SUBCASE("as gpt-oss has them") {
    layer.experts.expert = {{experts_width, {{"gate_up", 14}}, true, {}, true},
                            Activation::clamped_swiglu,
                            {7, {{"down", experts_width}}, true, {}, true}};
  }
  SUBCASE("with adapters whose Bs lie end to end, in several windows") {
    layer.experts.expert = {{experts_width, {{"gate", 8}, {"up", 8}}}, {}, {8, {{"down", experts_width}}}};
    layer.experts.batch_rows = 3;
    options.tuning = {.lora = Lora{16, 1, {"gate_up_proj"}}, .freeze = {"experts.[0-2]*"}};
  }
  SUBCASE("with adapters on outputs that have an A each") {
    layer.experts.expert.up.transposed = true;
    options.tuning = {.lora = Lora{2, 1, {"gate_up_proj"}}, .freeze = {"experts.[0-2]*"}};
  }
  SUBCASE("with adapters, and some frozen") {
    options.tuning = {.lora = Lora{2, 1, {"gate", "up", "down"}}, .unfreeze = {"router*", "*1.up*"}};
  }
  const auto backend = make_test_backend();
  const GradientReport report = check_gradients(*backend, layer, options);
  CHECK_MESSAGE(report.passed(), report);
}

TEST_CASE("all tokens may choose the same experts, and the others' gradients are exactly zero") {
  const auto backend = make_test_backend();
  LayerRun<float, ExpertsAlone> run(*backend, {five_experts(true)},
                                    {.width = experts_width,
                                     .length = 333,
                                     .tuning = {.lora = Lora{2, 1, {"gate_up_proj"}}, .unfreeze = {"*"}}});
  const Layout& layout = run.runner.layout();
  for (const Index favourite : {1, 4})
    view_of(run.values.tile)[layout.offset(layout.number("router", ".bias")) + favourite] = 50;
  const auto results = run.results(0);
  for (Index e = 0; e < 5; ++e) {
    const auto& grad = results[2 + layout.number("experts." + std::to_string(e) + ".down")];
    CHECK((std::ranges::count(grad, 0.0F) == detail::count(grad)) == (e != 1 && e != 4));
  }
}

/// Sixteen experts in four segments, of widths for which a GPU has grouped kernels.
Experts sixteen_experts(bool like_gpt_oss) {
  Experts experts{.router = {24, {{"router", 16}}, true},
                  .top_k = 3,
                  .expert = {.up = {24, {{"gate", 16}, {"up", 16}}}, .down = {16, {{"down", 24}}}}};
  if (like_gpt_oss) {
    experts.expert = {.up = {24, {{"gate_up", 32}}, true, {}, true},
                      .activation = Activation::clamped_swiglu,
                      .down = {16, {{"down", 24}}, true, {}, true}};
  }
  return experts;
}

/// The results of `sixteen_experts`, and which of them are gradients of frozen tensors. Each logit is one
/// input plus `router_bias`, which bf16 holds exactly or which leaves no doubt, so all types choose alike.
template <class T>
auto results_of_sixteen(const Experts& experts, const Tuning& tuning, const std::vector<float>& router_bias,
                        int save_level, bool ample_scratch = false) {
  const auto backend = make_test_backend();
  LayerRun<T, ExpertsAlone> run(*backend, {experts, ample_scratch},
                                {.width = 24, .length = 37, .tuning = tuning});
  const Layout& layout = run.runner.layout();
  const Matrix<float> router(run.values.tile.data() + layout.offset(layout.number("router")), 16, 24);
  for (Index i = 0; i < router.rows * router.cols; ++i) router.data[i] = i % 24 == i / 24 ? 1 : 0;
  std::ranges::copy(router_bias, run.values.tile.begin() + layout.offset(layout.number("router", ".bias")));
  std::vector<bool> is_frozen{false, false};
  for (const Param& param : layout.params()) is_frozen.push_back(param.group.frozen);
  return std::pair(run.results(save_level), is_frozen);
}

TEST_CASE("windows, frozen tensors and bf16 change no expert's result beyond rounding") {
  const Lora lora{.rank = 8, .targets = {"gate_up_proj", "down_proj"}};
  std::vector<float> router_bias(16);
  Experts experts = sixteen_experts(false);
  Tuning whole{.lora = lora, .unfreeze = {"*"}};
  SUBCASE("with adapters") {}
  SUBCASE("as gpt-oss has them") { experts = sixteen_experts(true); }
  SUBCASE("without adapters") { whole = {}; }
  // Nobody chooses the first expert, or any of the second segment.
  for (const std::size_t expert : {0U, 4U, 5U, 6U, 7U}) router_bias[expert] = -64;
  Tuning patchy = whole;
  patchy.unfreeze = {};
  patchy.freeze = {"experts.9.*", "experts.2.gate*"};
  if (whole.lora) patchy.unfreeze = {"experts.1[23].*up*", "experts.14.down.weight"};

  const auto expected = results_of_sixteen<float>(experts, whole, router_bias, 0).first;
  const auto check = [&](const auto& found, double tolerance) {
    const auto& [results, is_frozen] = found;
    for (std::size_t i = 0; i < expected.size(); ++i) {
      CAPTURE(i);
      const auto is_zero = [](float value) { return value == 0; };
      if (is_frozen[i] || std::ranges::all_of(expected[i], is_zero)) {
        CHECK(std::ranges::all_of(results[i], is_zero));
      } else {
        CHECK(relative_error(results[i], expected[i]) < tolerance);
      }
    }
  };
  check(results_of_sixteen<bf16>(experts, whole, router_bias, 4), 8 * rounding_error<bf16>);
  experts.batch_rows = 50;
  check(results_of_sixteen<float>(experts, patchy, router_bias, 4), 1e-5);
  check(results_of_sixteen<bf16>(experts, patchy, router_bias, 0), 8 * rounding_error<bf16>);
}

TEST_CASE("ample scratch changes no bit of the experts' results, if the windows stay the same") {
  Experts experts = sixteen_experts(false);
  const Lora lora{.rank = 8, .targets = {"gate_up_proj", "down_proj"}};
  Tuning tuning;
  SUBCASE("with all weights trained") {}
  SUBCASE("as gpt-oss has them") { experts = sixteen_experts(true); }
  SUBCASE("with adapters") { tuning = {.lora = lora}; }
  SUBCASE("with frozen experts") { tuning = {.freeze = {"experts.*"}}; }
  SUBCASE("with one trained expert") {
    tuning = {.lora = Lora{8, 8, {"router"}}, .unfreeze = {"experts.15.*"}};
  }
  const std::vector<float> router_bias(16);
  for (const Index batch_rows : {0, 50}) {
    for (const int level : {0, 4}) {
      CAPTURE(batch_rows);
      CAPTURE(level);
      experts.batch_rows = batch_rows;
      CHECK(results_of_sixteen<bf16>(experts, tuning, router_bias, level, true) ==
            results_of_sixteen<bf16>(experts, tuning, router_bias, level, false));
    }
  }
}

TEST_CASE("a dry run counts each routed row once, and no launch for each expert") {
  const auto work = [](Index expert_count, Index batch_rows) {
    ExpertsAlone layer{sixteen_experts(false)};
    layer.experts.router.outputs[0].width = expert_count;
    layer.experts.batch_rows = batch_rows;
    const Layout layout(layer.params());
    const auto memory = detail::phantom_memory<Space::device>();
    const Matrix<bf16> x(memory.as<bf16>().data, 1000, 24);
    detail::DryStream stream({.grouped_gemm = GroupedGemmPath::hopper});
    run_forward(layer, stream, Scratch(memory), Tile<const bf16>(layout, x.data), x, x);
    return stream.work();
  };
  const double multiplications = 1000 * (16 * 24 + 3 * (32 * 24 + 24 * 16));
  CHECK(work(16, 0).gemm_flops == 2 * multiplications);
  CHECK(work(16, 700).gemm_flops == 2 * multiplications);
  CHECK(work(256, 0).launches == work(16, 0).launches);
}

TEST_CASE("backward follows forward's choice of experts at every save level") {
  // Between the passes the router's weights turn round, as no rounding could make them.
  const ExpertsAlone layer{five_experts(false)};
  const Layout layout(layer.params());
  Device device;
  const auto weights = device.matrix<float>(1, layout.size(), random_values(layout.size(), 1));
  const auto x = device.matrix<float>(1, experts_width, random_values(experts_width, 2));
  const auto chosen = [&](int level, bool turns) {
    const Saved saved{device.scratch(64 * KiB), level};
    const Tile<float> grads(layout, device.zeros(1, layout.size()).data);
    ForwardPass<TestBackend::Stream, float> forward{
        {device.stream, device.scratch(MiB), saved, {}, {layout, weights.data}, x},
        device.unset(1, experts_width)};
    layer.forward(forward);
    const Matrix<float> router = Tile<float>(layout, weights.data)[0];
    if (turns) combine(device.stream, router, -1, router);
    BackwardPass<TestBackend::Stream, float> backward{
        {device.stream, device.scratch(MiB), {saved.memory, level, true}, {}, {layout, weights.data}, x},
        grads,
        x,
        device.unset(1, experts_width)};
    layer.backward(backward);
    if (turns) combine(device.stream, router, -1, router);
    std::string letters;
    for (Index e = 0; e < 5; ++e)
      letters += device.download(grads.segment(static_cast<int>(
                     1 + e / 2))[layout.number("experts." + std::to_string(e) + ".down")])[0] != 0
                     ? 'x'
                     : '.';
    return letters;
  };
  CHECK(std::ranges::count(chosen(0, false), 'x') == 2);
  for (const int level : {0, 4}) CHECK(chosen(level, true) == chosen(0, false));
}

}  // namespace
}  // namespace megatrain::test
