// The update rules written out in double precision, a tensor at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <vector>

#include "megatrain/optim/adafactor.hpp"
#include "megatrain/optim/adamw.hpp"

namespace megatrain::test {

class PlainRule {
 public:
  using Numbers = std::vector<double>;

  void update(const AdamW& o, const Param& param, std::vector<float>& weights, const Numbers& g,
              double rate) {
    ++step_;
    Numbers& m = first_;
    Numbers& v = second_;
    m.resize(g.size());
    v.resize(g.size());
    for (std::size_t i = 0; i < g.size(); ++i) {
      m[i] = o.beta1 * m[i] + (1 - o.beta1) * g[i];
      v[i] = o.beta2 * v[i] + (1 - o.beta2) * g[i] * g[i];
      const double direction = m[i] / (1 - std::pow(o.beta1, step_)) /
                               (std::sqrt(v[i] / (1 - std::pow(o.beta2, step_))) + o.epsilon);
      const double decay = param.shape.size() > 1 ? o.weight_decay * weights[i] : 0;
      weights[i] = static_cast<float>(weights[i] - rate * (direction + decay));
    }
  }

  void update(const Adafactor& o, const Param& param, std::vector<float>& weights, const Numbers& g,
              double rate) {
    ++step_;
    const bool is_matrix = param.shape.size() > 1;
    const auto cols = static_cast<std::size_t>(param.shape.back());
    const std::size_t rows = g.size() / cols;
    const double share = std::pow(step_, o.beta2_decay);
    Numbers& r = first_;
    Numbers& c = second_;
    r.resize(rows);
    c.resize(cols);
    for (double& mean : r) mean *= 1 - share;
    for (double& mean : c) mean *= 1 - share;
    for (std::size_t i = 0; i < g.size(); ++i) {
      r[i / cols] += share * g[i] * g[i] / static_cast<double>(cols);
      c[i % cols] += share * g[i] * g[i] / static_cast<double>(rows);
    }
    const double r_mean =
        std::max(std::accumulate(r.begin(), r.end(), 0.0) / static_cast<double>(rows), o.epsilon1);
    Numbers u(g.size());
    for (std::size_t i = 0; i < g.size(); ++i) {
      const double variance = is_matrix ? r[i / cols] * c[i % cols] / r_mean : c[i];
      u[i] = g[i] / std::max(std::sqrt(variance), o.epsilon1);
    }
    const double size = std::max(o.epsilon2, rms({weights.begin(), weights.end()})) *
                        std::min(rate, 1 / std::sqrt(step_)) / std::max(1.0, rms(u) / o.threshold);
    const double shrink = is_matrix ? 1 - rate * o.weight_decay : 1;
    for (std::size_t i = 0; i < g.size(); ++i)
      weights[i] = static_cast<float>(weights[i] * shrink - size * u[i]);
  }

 private:
  static double rms(const Numbers& x) {
    return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / static_cast<double>(x.size()));
  }

  double step_ = 0;
  Numbers first_, second_;
};

}  // namespace megatrain::test
