// Checks a layer's backward pass against finite differences of its forward pass, in fp32.
//
// With r a random output gradient, backward must give the gradient g of f = sum(r output). Along a random
// direction u, f changes at the rate g u, and an error e in g shows as e u, which is about as large as e
// itself. So a few directions measure the error of a whole tensor.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include "megatrain/core/random.hpp"
#include "megatrain/layers/layer_runner.hpp"

namespace megatrain {

struct GradientCheckOptions {
  Index width = 0;  ///< The width of the layer's input and output.
  Index sequences = 2;
  Index length = 7;
  std::vector<Token> positions{};  ///< These are as in a `Batch`. Without them, each row is one sample.
  /// How far values are moved, relative to their spread. A layer with kinks, such as ReLU, needs less, and
  /// then a wider tolerance.
  double step = 0.02;
  double tolerance = 1e-3;
  std::uint64_t seed = 0;
  /// With this the layer is checked with adapters, or with frozen parameters, which are then left out.
  Tuning tuning{};
  /// The columns that the layer declares, with a row for each of the `sequences` x `length` tokens. They are
  /// data, so no gradient is checked for them.
  Columns columns{};
};

/// The error of each gradient. Print the report to see which gradient is wrong.
struct GradientReport {
  struct Entry {
    std::string name;  ///< The name of a parameter, or "input".
    double error;      ///< The relative error in norm, at the save level where it is largest.
  };

  std::vector<Entry> entries;
  double tolerance = 0;

  [[nodiscard]] bool passed() const {
    return std::all_of(entries.begin(), entries.end(), [&](const Entry& e) { return e.error <= tolerance; });
  }

  friend std::ostream& operator<<(std::ostream& out, const GradientReport& report) {
    for (const Entry& e : report.entries) {
      out << e.name << ": " << e.error << (e.error <= report.tolerance ? "\n" : " (wrong)\n");
    }
    return out;
  }
};

namespace detail {

inline std::vector<float> normal_values(Random random, Index size, Init init = Init::normal(1)) {
  std::vector<float> values(static_cast<std::size_t>(size));
  for (Index i = 0; i < size; ++i)
    view_of(values)[i] = init.mean + init.deviation * random.normal_pair(i).first;
  return values;
}

inline double dot(HostView<const float> a, HostView<const float> b) {
  double sum = 0;
  for (Index i = 0; i < a.size; ++i) sum += static_cast<double>(a[i]) * static_cast<double>(b[i]);
  return sum;
}

/// The slopes of a function along a few random directions, found by finite differences.
class Slopes {
 public:
  /// `f` must read `values`, which this constructor moves and then puts back.
  Slopes(HostView<float> values, double step, Random random, const std::function<double()>& f) {
    const std::vector<float> start(values.begin(), values.end());
    for (Index n = 0; n < 3; ++n) {
      directions_.push_back(normal_values(random.fork(n), values.size));
      const HostView<const float> direction = view_of(directions_.back());
      const auto at = [&](double distance) {
        for (Index i = 0; i < values.size; ++i)
          values[i] = static_cast<float>(view_of(start)[i] + distance * direction[i]);
        return f();
      };
      // This difference is of fourth order, so the step can be long enough to stand out from fp32's rounding.
      slopes_.push_back((8 * (at(step) - at(-step)) - (at(2 * step) - at(-2 * step))) / (12 * step));
    }
    std::copy(start.begin(), start.end(), values.begin());
  }

  /// The relative error of `grad`. A gradient smaller than `least` is measured against that instead.
  [[nodiscard]] double error(HostView<const float> grad, double least = 0) const {
    double squares = 0;
    for (std::size_t n = 0; n < slopes_.size(); ++n) {
      squares += std::pow(dot(grad, view_of(directions_[n])) - slopes_[n], 2);
    }
    const double absolute_error = std::sqrt(squares / static_cast<double>(slopes_.size()));
    return absolute_error == 0 ? 0 : absolute_error / std::max(std::sqrt(dot(grad, grad)), least);
  }

 private:
  std::vector<std::vector<float>> directions_;
  std::vector<double> slopes_;
};

/// How to draw a parameter so that its values hide no mistake. A matrix preserves the size of its input, and
/// gains and biases vary, where the usual ones and zeros would drop out of a formula.
inline Init lively_init(const Param& param) {
  const auto inputs = static_cast<float>(param.shape.back());
  return {param.init.mean, param.shape.size() > 1 ? 1 / std::sqrt(inputs) : 0.3F};
}

inline LayerValues lively_values(const Layout& layout, Index input_size, Random random) {
  LayerValues values{normal_values(random.fork("input"), input_size),
                     std::vector<float>(static_cast<std::size_t>(layout.size()))};
  for (std::size_t i = 0; i < layout.params().size(); ++i) {
    const Param& param = layout.params()[i];
    const auto drawn = normal_values(random.fork(param.name), param.size(), lively_init(param));
    std::copy(drawn.begin(), drawn.end(), values.tile.begin() + layout.offset(i));
  }
  return values;
}

/// Checks the options' sizes, and returns a position for each token.
inline std::vector<Token> positions_of(const GradientCheckOptions& options) {
  require(options.sequences > 0 && options.length > 0 && options.step > 0,
          "gradient check: ", options.sequences, " sequences, length ", options.length, " and step ",
          options.step, " must be positive");
  const Index tokens = options.sequences * options.length;
  std::vector<Token> positions = options.positions;
  if (positions.empty()) {
    for (Index i = 0; i < tokens; ++i) positions.push_back(static_cast<Token>(i % options.length));
  }
  require(count(positions) == tokens, "gradient check: ", positions.size(), " positions do not fit ",
          options.sequences, " sequences of ", options.length, " tokens");
  return positions;
}

/// A `LayerRunner`'s two passes, whatever its backend and its layer.
struct CheckedPasses {
  std::function<std::vector<float>(const LayerValues& values, int save_level)> forward;
  std::function<LayerValues(const std::vector<float>& output_grad)> backward;
};

inline GradientReport compare_with_differences(const CheckedPasses& layer, const Layout& layout,
                                               int highest_save_level, const GradientCheckOptions& options) {
  // 1. Draw the input, the weights, and the output's gradient r.
  const Random random(options.seed);
  LayerValues values = lively_values(layout, options.sequences * options.length * options.width, random);
  const std::vector<float> output_grad = normal_values(random.fork("output"), count(values.input));
  const auto f = [&] { return dot(view_of(layer.forward(values, 0)), view_of(output_grad)); };

  // 2. Ask the layer for the gradients of f, once at each save level.
  std::vector<LayerValues> grads_by_level;
  for (int level = 0; level <= highest_save_level; ++level) {
    layer.forward(values, level);
    grads_by_level.push_back(layer.backward(output_grad));
  }

  // 3. The output's rounding drowns gradients far below its own size, such as those that are truly zero. So
  //    their errors are measured against a fraction of that size.
  const std::vector<float> output = layer.forward(values, 0);
  const double output_norm = std::sqrt(dot(view_of(output), view_of(output)));

  // 4. Compare the gradient of each tensor with the slopes of f. `spread` is the deviation of its values.
  GradientReport report{.entries = {}, .tolerance = options.tolerance};
  const auto check_tensor = [&](const std::string& name, std::vector<float> LayerValues::* list, Index offset,
                                Index size, double spread) {
    const Slopes slopes(view_of(values.*list).slice(offset, size), options.step * spread,
                        random.fork("directions").fork(name), f);
    double worst = 0;
    for (const LayerValues& grads : grads_by_level) {
      const double error =
          slopes.error(view_of(grads.*list).slice(offset, size), 0.02 * output_norm / spread);
      if (std::isnan(error) || error > worst) worst = error;
    }
    report.entries.push_back({name, worst});
  };
  check_tensor("input", &LayerValues::input, 0, count(values.input), 1);
  for (std::size_t i = 0; i < layout.params().size(); ++i) {
    const Param& param = layout.params()[i];
    if (param.size() == 0 || param.group.frozen) continue;
    check_tensor(param.name, &LayerValues::tile, layout.offset(i), param.size(),
                 lively_init(param).deviation);
  }
  return report;
}

}  // namespace detail

/// Checks the gradients of the input and of every parameter, at every save level. It also catches a result
/// that is not set, a gradient that is overwritten instead of added to, and scratch that is read before it is
/// written. It costs twelve forward passes for each tensor, so give it a small layer.
///
///   const GradientReport report = check_gradients(backend, layer, {.width = 16});
///   if (!report.passed()) std::cout << report;
template <detail::CheckedBackend B, detail::CheckedLayer L>
GradientReport check_gradients(B& backend, const L& layer, const GradientCheckOptions& options) {
  detail::LayerRunner<B, L, float> runner(backend, layer, options.width, options.length,
                                          detail::positions_of(options), options.tuning, options.columns);
  const detail::CheckedPasses passes{
      .forward = [&](const detail::LayerValues& values, int level) { return runner.forward(values, level); },
      .backward = [&](const std::vector<float>& output_grad) { return runner.backward(output_grad); }};
  return detail::compare_with_differences(passes, runner.layout(), runner.highest_save_level(), options);
}

}  // namespace megatrain
