// What the machine can do at best: matrix products, the link, the host's AdamW, and attention.
#include <algorithm>
#include <chrono>
#include <cstddef>
#include <string>
#include <vector>

#include "bench.cuh"
#include "megatrain/memory/host_arena.hpp"
#include "megatrain/optim/adamw.hpp"
#include "megatrain/optim/offloaded_optimizer.hpp"

namespace bench {
namespace {

/// The median seconds of three calls, after one more.
template <class Work>
double wall_seconds(const Work& work) {
  work();
  std::vector<double> seconds(3);
  for (double& taken : seconds) {
    const auto begin = std::chrono::steady_clock::now();
    work();
    taken = std::chrono::duration<double>(std::chrono::steady_clock::now() - begin).count();
  }
  std::sort(seconds.begin(), seconds.end());
  return seconds[1];
}

/// The chip lowers its clock within a second of full load, and training lives with the lower one.
void measure_products(Gpu& gpu) {
  constexpr Index n = 8192;
  constexpr double teraflops = 2e-12 * n * n * n;
  Scratch scratch = gpu.scratch();
  const Gemm gemm{.out = scratch.matrix<bf16>(n, n),
                  .a = gpu.random(scratch, n, n),
                  .b = transposed(gpu.random(scratch, n, n))};
  const auto multiply = [&](int) { gpu.stream.gemm(gemm); };
  const double burst = gpu.seconds(multiply);
  report("bf16 GEMM, a burst", burst, teraflops, "TFLOP/s");
  const int calls_a_second = 1 + static_cast<int>(1 / burst);
  gpu.mean_seconds(calls_a_second, multiply);
  report("bf16 GEMM, held", gpu.mean_seconds(calls_a_second, multiply), teraflops, "TFLOP/s");
}

void measure_link(Gpu& gpu) {
  constexpr Index bytes = GiB;
  HostArena<CudaBackend> host(gpu.backend, 2 * bytes);
  Scratch scratch = gpu.scratch();
  const auto source = host.allocate<std::byte>("source", bytes);
  const auto sink = host.allocate<std::byte>("sink", bytes);
  const auto first = gpu.random(scratch, 1, bytes / 2).flat().as<std::byte>();
  const auto second = gpu.random(scratch, 1, bytes / 2).flat().as<std::byte>();
  copy(gpu.stream, source, first);
  report("GPU memory, read and written", gpu.seconds([&](int) { copy(gpu.stream, first, second); }),
         2e-9 * bytes, "GB/s");

  CudaStream up = gpu.backend.make_stream(StreamKind::transfer);
  CudaStream down = gpu.backend.make_stream(StreamKind::transfer);
  const auto measure = [&](const char* name, bool upload, bool download) {
    const double seconds = wall_seconds([&] {
      if (upload) copy(up, first, source);
      if (download) copy(down, sink, second);
      up.synchronize();
      down.synchronize();
    });
    report(name, seconds, 1e-9 * bytes, "GB/s");
  };
  measure("upload", true, false);
  measure("download", false, true);
  measure("each, both at once", true, true);
}

void measure_adamw(Gpu& gpu) {
  constexpr Index size = Index{1} << 27;
  HostArena<CudaBackend> host(gpu.backend, 14 * size);
  const TileStorage tile = TileStorage::allocate(host, size, DType::bf16, AdamW::moments);
  const auto gradient = host.allocate<std::byte>("gradient", 2 * size);
  Scratch scratch = gpu.scratch();
  copy(gpu.stream, tile.weights, gpu.random(scratch, 1, size).flat().as<std::byte>());
  copy(gpu.stream, gradient, gpu.random(scratch, 1, size).flat().as<std::byte>());
  gpu.stream.synchronize();

  const Update update{
      .tile = tile, .spans = {{.size = size, .decay = true}}, .gradient = gradient, .learning_rate = 1e-4};
  for (const int threads : {std::max(1, available_threads() / 2), available_threads()}) {
    OffloadedOptimizer<CudaBackend, AdamW> optimizer(gpu.backend, {}, {.threads = threads});
    const double seconds = wall_seconds([&] { optimizer.wait(optimizer.submit(update)); });
    report("host AdamW, " + std::to_string(threads) + " threads", seconds, 1e-9 * size, "G parameters/s");
  }
}

void measure_ceilings() {
  Gpu gpu(2 * GiB);
  start_table("Ceilings of " + gpu.backend.info().name);
  measure_products(gpu);
  measure_link(gpu);
  measure_adamw(gpu);
  measure_attention(gpu, "attention, 28/4 heads of 128, sequence 2048", {28, 4, 128}, 4,
                    {0, 2048, 4096, 6144, 8192});
}

}  // namespace
}  // namespace bench

int main() { return bench::run(bench::measure_ceilings); }
