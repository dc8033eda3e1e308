#include "training/model/untrained_markers.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <iterator>
#include <numeric>

namespace command {
namespace {

using megatrain::Index;

/// A tensor with one row for each token.
class TokenTable {
 public:
  /// Estimates the mean row and the usual length of a row from evenly spaced ones. With so many, the error of
  /// the mean is a third of the distance that `is_untrained` allows.
  TokenTable(const megatrain::TensorSource& weights, const megatrain::Param& tensor)
      : weights_(&weights), tensor_(&tensor), mean_(static_cast<std::size_t>(tensor.shape[1])) {
    const Index samples = std::min<Index>(tensor.shape[0], 4096);
    std::vector<double> norms;
    for (Index i = 0; i < samples; ++i) {
      const std::vector<float> sample = row(i * tensor.shape[0] / samples);
      norms.push_back(distance(sample, {}));
      for (std::size_t j = 0; j < mean_.size(); ++j) mean_[j] += sample[j] / static_cast<float>(samples);
    }
    const auto median = norms.begin() + samples / 2;
    std::ranges::nth_element(norms, median);
    usual_norm_ = *median;
  }

  /// Rows of tokens that never occur all get the same gradient, or none, so they end up alike or near zero.
  /// They lie in runs, so the neighbours tell. Rows that a resize has added start at the mean.
  [[nodiscard]] bool is_untrained(Index token) const {
    const std::vector<float> own = row(token);
    double nearest = std::min(distance(own, {}), distance(own, mean_));
    for (const Index other : {token - 1, token + 1}) {
      if (other >= 0 && other < tensor_->shape[0]) nearest = std::min(nearest, distance(own, row(other)));
    }
    return nearest < usual_norm_ / 20;
  }

 private:
  [[nodiscard]] std::vector<float> row(Index token) const {
    std::vector<float> values(static_cast<std::size_t>(tensor_->shape[1]));
    (*weights_)(*tensor_, token * tensor_->shape[1], megatrain::view_of(values));
    return values;
  }

  /// An empty `to` is the origin.
  static double distance(const std::vector<float>& from, std::vector<float> to) {
    to.resize(from.size());
    return std::sqrt(std::inner_product(from.begin(), from.end(), to.begin(), 0.0, std::plus(),
                                        [](double a, double b) { return (a - b) * (a - b); }));
  }

  const megatrain::TensorSource* weights_;
  const megatrain::Param* tensor_;
  std::vector<float> mean_;
  double usual_norm_ = 0;
};

}  // namespace

std::vector<megatrain::Token> untrained_tokens(const std::vector<megatrain::Param>& tables,
                                               const megatrain::TensorSource& weights,
                                               const std::vector<megatrain::Token>& tokens) {
  std::vector<megatrain::Token> untrained;
  if (tokens.empty()) return untrained;
  std::vector<TokenTable> sampled;
  for (const megatrain::Param& table : tables) sampled.emplace_back(weights, table);
  std::ranges::copy_if(tokens, std::back_inserter(untrained), [&](megatrain::Token token) {
    return std::ranges::any_of(sampled, [&](const TokenTable& table) { return table.is_untrained(token); });
  });
  return untrained;
}

}  // namespace command
