#include "training/model/untrained_markers.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <iterator>
#include <numeric>
#include <vector>

#include "megatrain/io/models/architecture.hpp"
#include "training/model/model_tuning.hpp"

namespace command {
namespace {

using megatrain::Token;

/// Reads single rows of a tensor that has one row for each token, and judges whether they were trained.
class TokenTable {
 public:
  /// Estimates the mean row, and the median length of a row, from evenly spaced rows. With 4096 of them, the
  /// error of the mean is a third of the distance that `is_untrained` allows.
  TokenTable(const megatrain::TensorSource& weights, const megatrain::Param& tensor)
      : weights_(&weights), tensor_(&tensor), mean_(static_cast<std::size_t>(tensor.shape[1])) {
    const Index samples = std::min<Index>(tensor.shape[0], 4096);
    std::vector<double> norms;
    for (Index i = 0; i < samples; ++i) {
      const std::vector<float> sample = row(i * tensor.shape[0] / samples);
      norms.push_back(norm(sample));
      for (std::size_t j = 0; j < mean_.size(); ++j) mean_[j] += sample[j] / static_cast<float>(samples);
    }
    const auto median = norms.begin() + samples / 2;
    std::ranges::nth_element(norms, median);
    median_norm_ = *median;
  }

  /// The rows of tokens that never occur all get the same gradient, or none, so they end up alike or near
  /// zero. Such tokens have consecutive ids, so the neighbours tell. Rows that a resize adds start at the
  /// mean.
  [[nodiscard]] bool is_untrained(Index token) const {
    const std::vector<float> own = row(token);
    double nearest = std::min(norm(own), distance(own, mean_));
    for (const Index other : {token - 1, token + 1}) {
      if (other >= 0 && other < tensor_->shape[0]) nearest = std::min(nearest, distance(own, row(other)));
    }
    return nearest < median_norm_ / 20;
  }

 private:
  [[nodiscard]] std::vector<float> row(Index token) const {
    std::vector<float> values(static_cast<std::size_t>(tensor_->shape[1]));
    (*weights_)(*tensor_, token * tensor_->shape[1], megatrain::view_of(values));
    return values;
  }

  static double distance(const std::vector<float>& from, const std::vector<float>& to) {
    const auto squared_difference = [](double a, double b) { return (a - b) * (a - b); };
    return std::sqrt(
        std::inner_product(from.begin(), from.end(), to.begin(), 0.0, std::plus(), squared_difference));
  }

  static double norm(const std::vector<float>& values) {
    return distance(values, std::vector<float>(values.size()));
  }

  const megatrain::TensorSource* weights_;
  const megatrain::Param* tensor_;
  std::vector<float> mean_;
  double median_norm_ = 0;
};

/// Returns the embedding, and the head unless it is tied.
std::vector<megatrain::Param> token_tables(const std::vector<megatrain::Layout>& layouts,
                                           const std::string& head) {
  std::vector<megatrain::Param> tables{layouts.front().params().front()};
  for (const megatrain::Param& tensor : layouts.back().params()) {
    if (tensor.name == head && tensor.size() > 0) tables.push_back(tensor);
  }
  return tables;
}

/// Returns the ids of the markers that the model has rows for. A token file may not say which markers it
/// holds, and then any token with an added row may occur.
std::vector<Token> marker_ids(const std::map<Index, std::string>& markers, const ModelShape& shape) {
  std::vector<Token> ids;
  for (const auto& [id, marker] : markers) {
    if (id >= 0 && id < shape.vocabulary) ids.push_back(static_cast<Token>(id));
  }
  if (!markers.empty()) return ids;
  for (Index id = shape.vocabulary - shape.added_rows; id < shape.vocabulary; ++id)
    ids.push_back(static_cast<Token>(id));
  return ids;
}

/// Returns those among `tokens` whose row is untrained in any of the `tables`.
std::vector<Token> untrained_tokens(const std::vector<megatrain::Param>& tables,
                                    const megatrain::TensorSource& weights,
                                    const std::vector<Token>& tokens) {
  std::vector<Token> untrained;
  if (tokens.empty()) return untrained;
  std::vector<TokenTable> sampled;
  for (const megatrain::Param& table : tables) sampled.emplace_back(weights, table);
  std::ranges::copy_if(tokens, std::back_inserter(untrained), [&](Token token) {
    return std::ranges::any_of(sampled, [&](const TokenTable& table) { return table.is_untrained(token); });
  });
  return untrained;
}

/// Names the first few of `ids`, and counts the rest.
std::string list_markers(const std::vector<Token>& ids, const std::map<Index, std::string>& markers) {
  constexpr std::size_t most = 8;
  Words names;
  for (const Token id : ids) {
    if (names.size() < most) names.push_back(markers.contains(id) ? markers.at(id) : text("token ", id));
  }
  return join(names, ", ") + (ids.size() > most ? text(" and ", ids.size() - most, " more") : "");
}

}  // namespace

MarkerRows rows_for_untrained_markers(const ModelSource& model, const std::map<Index, std::string>& markers,
                                      Listener& listener) {
  const megatrain::Tuning& tuning = model.origin().tuning;
  const std::string& head = model.architecture().model().head.name;
  const std::vector<megatrain::Param> tables = token_tables(model.layouts(), head);
  const std::vector<Token> untrained =
      untrained_tokens(tables, model.weights(), marker_ids(markers, model.shape()));
  MarkerRows needed{.rows = tuning.token_rows, .names = list_markers(untrained, markers)};
  if (untrained.empty()) return needed;

  Words frozen_by_user;
  for (const megatrain::Param& table : tables) {
    const bool has_adapter = table.projection && table.projection->adapter;
    if (!table.group.frozen || has_adapter) continue;  // The run trains all rows of this table anyway.
    if (!model.has_adapters() || matches_any(tuning.freeze, table.name)) {
      frozen_by_user.push_back(table.name);
      continue;
    }
    // Where an adapter has untied the head, PEFT would still give the head the embedding's rows.
    if (model.origin().extras.untied) continue;
    std::vector<Token>& rows = table.name == head ? needed.rows.head : needed.rows.embedding;
    for (const Token id : untrained) {
      if (std::ranges::count(rows, id) == 0) rows.push_back(id);
    }
  }
  if (!frozen_by_user.empty()) {
    listener.on_warning(
        text("--freeze keeps ", join(frozen_by_user, " and "), " frozen, where ", model.name(),
             " has no trained rows for ", needed.names,
             ". So the model may never learn to stop. Narrow --freeze, or start from the instruct model"));
  }
  return needed;
}

}  // namespace command
