// Two objectives on tokens, each beside a plain statement of its loss alone.
#pragma once

#include <cmath>
#include <cstddef>
#include <vector>

#include "engine/column_model.hpp"

namespace megatrain::test::with_columns {

/// The sum over the targets of -advantage exp(p - old). Each token's slope depends on that token alone.
struct RatioObjective {
  int* calls = nullptr;

  ObjectiveValue operator()(const Batch& batch, const std::vector<float>& p) const {
    if (calls != nullptr) ++*calls;
    const auto old = batch.column<float>("old");
    const auto advantage = batch.column<float>("advantage");
    ObjectiveValue value;
    for (Index t = 0; t < old.size; ++t) {
      const double term = -advantage[t] * std::exp(static_cast<double>(view_of(p)[t]) - old[t]);
      const bool has_target = view_of(batch.targets)[t] != no_target;
      if (has_target) value.loss += term;
      value.slopes.push_back(has_target ? term : std::nan(""));  // A step must ignore these.
    }
    return value;
  }

  static Couples couples() { return {}; }
};

inline double plain_ratio_loss(const Batch& batch, const std::vector<double>& p) {
  double loss = 0;
  for (Index t = 0; t < detail::count(p); ++t) {
    if (view_of(batch.targets)[t] == no_target) continue;
    loss -= batch.column<float>("advantage")[t] * std::exp(view_of(p)[t] - batch.column<float>("old")[t]);
  }
  return loss;
}

/// The root of the sum of all p squared. Each token's slope depends on the whole batch.
struct NormObjective {
  int* calls = nullptr;

  ObjectiveValue operator()(const Batch& /*batch*/, const std::vector<float>& p) const {
    if (calls != nullptr) ++*calls;
    double squares = 0;
    for (const double each : p) squares += each * each;
    ObjectiveValue value{.loss = std::sqrt(squares)};
    for (const double each : p) value.slopes.push_back(each / value.loss);
    return value;
  }
};

inline double plain_norm_loss(const Batch& /*batch*/, const std::vector<double>& p) {
  double squares = 0;
  for (const double each : p) squares += each * each;
  return std::sqrt(squares);
}

/// No layer declares the two columns that this adds.
inline Batch rewarded_batch(Index sequences, std::uint64_t seed) {
  Batch batch = column_batch(sequences, seed);
  std::vector<float> old = random_values(sequences * length, seed + 6);
  for (float& value : old) value -= 2;
  batch.columns["old"] = column_of(old);
  batch.columns["advantage"] = column_of(random_values(sequences * length, seed + 7));
  return batch;
}

}  // namespace megatrain::test::with_columns
