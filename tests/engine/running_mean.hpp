// A mixer as a user would write it, which joins in generation with a state of its own.
#pragma once

#include <vector>

#include "megatrain/megatrain.hpp"

namespace megatrain::test {

/// It is launched for each column. Without a cache, `samples` has no slots.
template <class T>
struct TakeRunningMean {
  Matrix<T> means;
  Matrix<const T> x;
  CachedSamples samples;
  CachedStates<float> sums{};

  MEGATRAIN_HOST_DEVICE void operator()(Index col) const {
    float sum = 0;
    for (Index token = 0; token < x.rows; ++token) {
      const Token position = samples.positions[token];
      const Token slot = samples.count() > 0 ? samples.slots[samples.sample_of(token)] : no_slot;
      if (position == 0) sum = 0;
      if (position > 0 && slot != no_slot) sum = sums[slot](0, col);
      sum += static_cast<float>(x(token, col));
      if (slot != no_slot) sums[slot](0, col) = sum;
      means(token, col) = static_cast<T>(sum / static_cast<float>(position + 1));
    }
  }
};

/// Gives each token the mean of its sample's tokens so far. It may lie only below all trained layers.
struct RunningMean {
  static std::vector<Param> params() { return {}; }
  static bool decodes() { return true; }

  template <class Stream, class T>
  Matrix<T> start(Pass<Stream, T>& pass, MixerInput<T>& /*input*/) const {
    const Index width = pass.input.cols;
    TakeRunningMean<T> kernel{pass.temporary(width), pass.input, {.positions = pass.sequences.positions}};
    if (pass.cache.active()) {
      kernel.samples = pass.cache.samples(pass.sequences);
      kernel.sums = pass.cache.template states<float>(1, width);
    }
    pass.stream.for_each(width, kernel);
    return kernel.means;
  }

  template <class Stream, class T>
  void finish(const Pass<Stream, T>& pass, Matrix<T> means, const TokenRun& run, Matrix<T> y,
              ConstMatrix<T> residual) const {
    combine(pass.stream, y, 1, run(means), residual);
  }

  template <class Stream, class T>
  void backward(BackwardPass<Stream, T>& /*pass*/, Matrix<T> /*means*/,
                const MixerInput<T>& /*input*/) const {
    detail::require(false, "a running mean has no backward pass");
  }
};

}  // namespace megatrain::test
