// What the benchmark programs share: random device memory, timing, and a Markdown table on standard output.
#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <iomanip>
#include <iostream>
#include <string>
#include <vector>

#include "megatrain/core/random.hpp"
#include "megatrain/cuda/backend.cuh"
#include "megatrain/memory/device_arena.hpp"
#include "megatrain/ops/attention.hpp"

namespace bench {

using namespace megatrain;

/// Zeros would draw less power and run faster than real data.
template <class T>
struct FillRandomly {
  DeviceView<T> values;
  Random random;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const { values[i] = T(2 * random.uniform(i) - 1); }
};

class Gpu {
 public:
  explicit Gpu(Index bytes) : arena_(backend, bytes), memory_(arena_.allocate<std::byte>("bench", bytes)) {}

  /// All of the memory. What one measurement takes from it, the next may take again.
  [[nodiscard]] Scratch scratch() const { return Scratch(memory_); }

  template <class T = bf16>
  Matrix<T> random(Scratch& scratch, Index rows, Index cols) {
    const Matrix<T> m = scratch.matrix<T>(rows, cols);
    stream.for_each(rows * cols, FillRandomly<T>{m.flat(), Random(0).fork(fills_++)});
    return m;
  }

  DeviceView<Token> upload(Scratch& scratch, const std::vector<Token>& numbers) {
    const auto view = scratch.vector<Token>(std::ssize(numbers));
    copy(stream, view, view_of(numbers));
    stream.synchronize();
    return view;
  }

  /// The mean seconds of `calls` calls of `queue(call)` in a row.
  template <class Queue>
  double mean_seconds(int calls, const Queue& queue) {
    CudaEvent begin = backend.make_event();
    CudaEvent end = backend.make_event();
    stream.record(begin);
    for (int call = 0; call < calls; ++call) queue(call);
    stream.record(end);
    return end.seconds_since(begin) / calls;
  }

  /// The median of five such means, after enough calls for a product's tuning to end.
  template <class Queue>
  double seconds(const Queue& queue) {
    mean_seconds(24, queue);
    std::vector<double> means(5);
    for (double& mean : means) mean = mean_seconds(4, queue);
    std::sort(means.begin(), means.end());
    return means[2];
  }

  CudaBackend backend;

 private:
  DeviceArena<CudaBackend> arena_;
  DeviceView<std::byte> memory_;
  Index fills_ = 0;

 public:
  CudaStream stream = backend.make_stream();  // Last, so that its work ends before the memory goes.
};

inline void start_table(const std::string& title) {
  std::cout << "\n" << title << "\n\n| | ms | rate |\n|---|--:|--:|\n";
}

/// `amount` is counted in what `unit` is the rate of: 1e9 bytes for GB/s.
inline void report(const std::string& name, double seconds, double amount, const char* unit) {
  const double rate = amount / seconds;
  std::cout << "| " << name << " | " << std::fixed << std::setprecision(3) << 1e3 * seconds << " | "
            << std::setprecision(rate < 100 ? 2 : 0) << rate << ' ' << unit << " |\n"
            << std::flush;
}

/// Both passes, on `rows` rows whose samples begin at `starts`. Only the scores under the diagonal count.
inline void measure_attention(Gpu& gpu, const std::string& name, const AttentionShape& shape, Index rows,
                              const std::vector<Token>& starts) {
  Scratch scratch = gpu.scratch();
  const Index tokens = starts.back();
  const Index width = shape.query_width() + 2 * shape.kv_width();
  const Sequences sequences{.count = rows,
                            .length = tokens / rows,
                            .starts = view_of(starts),
                            .device_starts = gpu.upload(scratch, starts)};
  const auto in = split_qkv(gpu.random(scratch, tokens, width), shape);
  const auto grads = split_qkv(gpu.random(scratch, tokens, width), shape);
  const auto out_grad = gpu.random(scratch, tokens, shape.query_width());
  const Attended<bf16> result{scratch.matrix<bf16>(tokens, shape.query_width()),
                              scratch.matrix<float>(tokens, shape.heads)};
  double product = 0;
  for (std::size_t i = 1; i < starts.size(); ++i) {
    const double length = starts[i] - starts[i - 1];
    product += length * length * static_cast<double>(shape.query_width()) / 1e12;
  }

  const Index fused_before = gpu.backend.attention_counts().fused;
  const double forward =
      gpu.seconds([&](int) { attention(gpu.stream, scratch, shape, sequences, result, in); });
  const double backward = gpu.seconds(
      [&](int) { attention_backward(gpu.stream, scratch, shape, sequences, grads, out_grad, result, in); });
  const std::string kernels = gpu.backend.attention_counts().fused > fused_before ? " (cuDNN)" : " (tiled)";
  report(name + ", forward" + kernels, forward, 2 * product, "TFLOP/s");
  report(name + ", backward" + kernels, backward, 4 * product, "TFLOP/s");
}

/// A program's exit status.
template <class Body>
int run(const Body& body) {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}

}  // namespace bench
