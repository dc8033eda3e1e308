// The causal convolution while a model generates. The cache has each sequence's last few inputs.
#pragma once

#include "megatrain/core/pass_cache.hpp"
#include "megatrain/ops/causal_conv.hpp"

namespace megatrain::detail {

/// A thread takes one pack of one sample. It brings the sample's cached inputs up to date, and in a decoding
/// step it also convolves the new token.
template <class T>
struct AdvanceConv {
  static constexpr int past_rows = most_conv_taps - 1;

  CachedStates<T> past;  // The newest input comes first.
  CachedSamples samples;
  ConvInputs<T> in;
  Matrix<T> y;  // It is empty in a prefill.

  MEGATRAIN_HOST_DEVICE void operator()(Index sample, Index col) const {
    const Token slot = samples.slots[sample];
    const Index end = samples.first_token(sample + 1);
    Lags lags;
    if (slot != no_slot && samples.continues(sample)) {
      for (int lag = 0; lag < past_rows; ++lag) lags.at[lag] = load(past[slot], lag, col);
    }
    MEGATRAIN_DETAIL_NO_UNROLL
    for (Index token = greater(samples.first_token(sample), end - past_rows); token < end; ++token)
      lags.push(load(in.x, token, col), false);
    if (slot != no_slot) {
      for (int lag = 0; lag < past_rows; ++lag) store(past[slot], lag, col, lags.at[lag]);
    }
    if (y.empty()) return;
    Pack<> z = added(lags.weighed(Lags::of_weights(in.weights, col)), load_or_zero(in.bias, 0, col));
    for (int i = 0; i < pack_size; ++i) z[i] = Silu::at(z[i]).value;
    store(y, sample, col, z);
  }
};

/// Leaves each sequence's last inputs in the cache. In a decoding step it also sets y, as `causal_conv` would
/// on the whole sequences. A prefill leaves y to that function.
template <class Stream, class T>
void advance_cached_conv(Stream& stream, PassCache& cache, const Sequences& sequences, Matrix<T> y,
                         ConstMatrix<T> x, ConstMatrix<T> weights, ConstMatrix<T> bias = {}) {
  check_conv(x, weights, sequences.positions);
  const AdvanceConv<T> kernel{.past = cache.states<T>(AdvanceConv<T>::past_rows, x.cols),
                              .samples = cache.samples(sequences),
                              .in = {x, weights, sequences.positions, bias},
                              .y = cache.decoding() ? y : Matrix<T>{}};
  for_each_pack(stream, kernel.samples.count(), x.cols, kernel);
}

}  // namespace megatrain::detail
