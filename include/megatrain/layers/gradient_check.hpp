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
  Index width = 0;  ///< Of the layer's input and output.
  Index sequences = 2;
  Index length = 7;
  std::vector<Token> positions{};  ///< As in a `Batch`. Empty means one sample a row.
  /// How far values are moved, relative to their spread. A layer with kinks, such as ReLU, needs less, and
  /// then a wider tolerance.
  double step = 0.02;
  double tolerance = 1e-3;
  std::uint64_t seed = 0;
  Tuning tuning{};  ///< To check the layer with frozen parameters, which are then left out, or with adapters.
};

/// Print it to see which gradient is wrong.
struct GradientReport {
  struct Entry {
    std::string name;  ///< A parameter's, or "input".
    double error;      ///< Relative and in norm; the largest of all save levels.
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

/// The slopes of `f` along a few random directions in `values`, which it moves and puts back.
class Slopes {
 public:
  Slopes(HostView<float> values, double step, Random random, const std::function<double()>& f) {
    const std::vector<float> start(values.begin(), values.end());
    for (Index n = 0; n < 3; ++n) {
      const auto u = view_of(directions_.emplace_back(normal_values(random.fork(n), values.size)));
      const auto at = [&](double distance) {
        for (Index i = 0; i < u.size; ++i)
          values[i] = static_cast<float>(view_of(start)[i] + distance * u[i]);
        return f();
      };
      // Of fourth order, so that the step can be long enough for fp32.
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
    const double off = std::sqrt(squares / static_cast<double>(slopes_.size()));
    return off == 0 ? 0 : off / std::max(std::sqrt(dot(grad, grad)), least);
  }

 private:
  std::vector<std::vector<float>> directions_;
  std::vector<double> slopes_;
};

/// Values that hide no mistake: matrices keep the size of their input, and gains and biases vary.
inline Init lively(const Param& param) {
  const auto inputs = static_cast<float>(param.shape.back());
  return {param.init.mean, param.shape.size() > 1 ? 1 / std::sqrt(inputs) : 0.3F};
}

inline LayerValues lively_values(const Layout& layout, Index input_size, Random random) {
  LayerValues values{normal_values(random.fork("input"), input_size),
                     std::vector<float>(static_cast<std::size_t>(layout.size()))};
  for (std::size_t i = 0; i < layout.params().size(); ++i) {
    const Param& param = layout.params()[i];
    const auto drawn = normal_values(random.fork(param.name), param.size(), lively(param));
    std::copy(drawn.begin(), drawn.end(), values.tile.begin() + layout.offset(i));
  }
  return values;
}

inline std::vector<Token> positions_of(const GradientCheckOptions& o) {
  require(o.sequences > 0 && o.length > 0 && o.step > 0, "gradient check: ", o.sequences,
          " sequences, length ", o.length, " and step ", o.step, " must be positive");
  std::vector<Token> positions = o.positions;
  for (Index i = 0; o.positions.empty() && i < o.sequences * o.length; ++i) {
    positions.push_back(static_cast<Token>(i % o.length));
  }
  require(count(positions) == o.sequences * o.length, "gradient check: ", positions.size(),
          " positions do not fit ", o.sequences, " sequences of ", o.length, " tokens");
  return positions;
}

}  // namespace detail

/// Checks the gradients of the input and of every parameter, at every save level. It also catches a result
/// that is not set, a gradient that is overwritten instead of added to, and scratch that is read before it is
/// written.
template <detail::CheckedBackend B, detail::CheckedLayer L>
GradientReport check_gradients(B& backend, const L& layer, const GradientCheckOptions& options) {
  detail::LayerRunner<B, L, float> runner(backend, layer, options.width, options.length,
                                          detail::positions_of(options), options.tuning);
  const Layout& layout = runner.layout();
  const Random random(options.seed);
  auto values = detail::lively_values(layout, options.sequences * options.length * options.width, random);
  const auto output_grad = detail::normal_values(random.fork("output"), detail::count(values.input));
  const auto f = [&] { return detail::dot(view_of(runner.forward(values)), view_of(output_grad)); };

  std::vector<detail::LayerValues> grads;
  for (int level = 0; level <= runner.highest_save_level(); ++level) {
    runner.forward(values, level);
    grads.push_back(runner.backward(output_grad));
  }
  // The output's rounding drowns gradients far below its own size, such as those that are truly zero.
  const auto output = runner.forward(values);
  const double output_size = std::sqrt(detail::dot(view_of(output), view_of(output)));

  GradientReport report{.entries = {}, .tolerance = options.tolerance};
  const auto check = [&](const std::string& name, auto part, Index offset, Index size, double spread) {
    const detail::Slopes slopes(view_of(values.*part).slice(offset, size), options.step * spread,
                                random.fork("directions").fork(name), f);
    double worst = 0;
    for (const detail::LayerValues& grad : grads) {
      const double error = slopes.error(view_of(grad.*part).slice(offset, size), 0.02 * output_size / spread);
      if (std::isnan(error) || error > worst) worst = error;
    }
    report.entries.push_back({name, worst});
  };
  check("input", &detail::LayerValues::input, 0, detail::count(values.input), 1);
  for (std::size_t i = 0; i < layout.params().size(); ++i) {
    const Param& param = layout.params()[i];
    if (param.size() == 0 || param.group.frozen) continue;
    check(param.name, &detail::LayerValues::tile, layout.offset(i), param.size(),
          detail::lively(param).deviation);
  }
  return report;
}

}  // namespace megatrain
