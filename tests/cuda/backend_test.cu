// What only the CUDA backend has: its errors, its accounts, its teams and its tuning.
#include <doctest/doctest.h>

#include <cstddef>
#include <future>
#include <string>
#include <vector>

#include "support/device.hpp"

namespace megatrain::test {
namespace {

template <class E, class F>
std::string message_of(const F& f) {
  try {
    f();
  } catch (const E& error) {
    return error.what();
  }
  return "nothing was thrown";
}

/// Each member checks every reduction, and that a reduction makes its neighbour's write visible.
struct TeamRounds {
  Matrix<float> notes;
  DeviceView<Token> faults;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index row) const {
    const Index n = team.size();
    for (Index round = 1; round <= 4; ++round) {
      notes(row, team.rank()) = static_cast<float>(round);
      const float sum = team.sum(static_cast<float>(team.rank() * round));
      const Index neighbour = (team.rank() + n / 2 + 1) % n;
      const float note = notes(row, neighbour);
      const float largest = team.max(static_cast<float>(-team.rank() - round - row));
      const double fine = team.sum(1 + 0x1p-40);
      if (2 * sum != static_cast<float>(round * n * (n - 1)) || note != static_cast<float>(round) ||
          largest != static_cast<float>(-round - row) || fine != static_cast<double>(n) * (1 + 0x1p-40)) {
        faults[row] = 1;
      }
    }
    if (team.rank() == 0) notes(row, 0) = -1;
  }
};

TEST_CASE("CUDA teams reduce again and again, for every member") {
  Device device;
  for (const Index cols : {1, 129, 1024, 1025, 150'000}) {
    CAPTURE(cols);
    const auto notes = device.zeros(7, 1024);
    const auto faults = device.vector(std::vector<Token>(7));
    device.stream.for_each_row(7, cols, TeamRounds{notes, faults});
    CHECK(device.download(faults) == std::vector<Token>(7));
    CHECK(device.download(notes.slice_cols(0, 1)) == std::vector<float>(7, -1));
  }
}

// compute-sanitizer counts a refused call as an error, so these have a suite that it can leave out.
TEST_SUITE("refused CUDA calls") {
  TEST_CASE("a failing CUDA call names itself and its cause") {
    const std::string message = message_of<DeviceError>([] { const CudaBackend absent({.device = 999}); });
    CAPTURE(message);
    CHECK(message.find("cudaSetDevice(999)") != std::string::npos);
    CHECK(message.find("cudaErrorInvalidDevice") != std::string::npos);
  }

  TEST_CASE("an allocation beyond the GPU gives both sizes, and harms nothing") {
    Device device;
    const std::string message = message_of<OutOfMemory>([&] { device.backend->allocate(4096 * GiB); });
    CAPTURE(message);
    CHECK(message.find("4.00 TiB") != std::string::npos);
    CHECK(message.find("are free") != std::string::npos);
    CHECK(cudaPeekAtLastError() == cudaSuccess);
  }

  TEST_CASE("refused pinning is an answer, and leaves no error behind") {
    CudaBackend backend;
    std::vector<std::byte> memory(MiB);
    REQUIRE(backend.pin(memory.data(), MiB));
    CHECK_FALSE(backend.pin(memory.data(), MiB));
    CHECK(cudaPeekAtLastError() == cudaSuccess);
    backend.unpin(memory.data());
  }
}

TEST_CASE("GPU memory in use covers the context and follows allocations") {
  CudaBackend backend;
  const DeviceMemory before = backend.memory();
  CHECK(before.used > 0);
  const DeviceArena<CudaBackend> arena(backend, 3 * GiB);
  CHECK(backend.memory().used >= before.used + 3 * GiB - 16 * MiB);
  CHECK(backend.memory().used <= before.used + 3 * GiB + 64 * MiB);
}

TEST_CASE("a CUDA stream and its events work from another thread") {
  Device device;
  CudaStream transfer = device.backend->make_stream(StreamKind::transfer);
  CudaEvent copied = device.backend->make_event();
  const auto from = device.random(100, 100, 1);
  const auto to = device.unset(100, 100);
  std::async(std::launch::async, [&] {
    transfer.label("copy", 1);
    copy(transfer, to.flat(), from.flat());
    transfer.record(copied);
  }).get();
  device.stream.wait(copied);
  CHECK(device.download(to) == device.download(from));
  CHECK(copied.reached());
  CHECK_THROWS_AS(transfer.gemm({.out = to, .a = from, .b = from}), InvalidArgument);
}

TEST_CASE("tuning ignores outliers, and keeps the first candidate against a small gain") {
  // Three rounds of candidates 0, 1 and 2.
  CHECK(detail::fastest_candidate({10, 9, 5, 10, 50, 11, 10, 9, 11}, 3) == 1);
  CHECK(detail::fastest_candidate({10, 9.9, 12, 10, 9.9, 12, 10, 9.9, 12}, 3) == 0);
}

TEST_CASE("a product gives the same sums while it is tuned and after") {
  constexpr Index n = 2048;
  constexpr int calls = 30;
  Device device(128 * MiB);
  const auto a = device.random<bf16>(n, n, 1);
  const auto expected = device.zeros(8, n);
  device.stream.for_each(8 * n, detail::PlainGemm{{.out = expected, .a = a.slice_rows(n - 8, 8), .b = a}});
  std::vector<float> total = device.download(expected);
  for (float& value : total) value *= calls;

  const auto sum = device.zeros(n, n);
  for (int i = 0; i < calls; ++i) {
    device.stream.gemm({.out = sum, .a = a, .b = a, .addend = sum});
    device.stream.synchronize();
  }
  CHECK(relative_error(device.download(sum.slice_rows(n - 8, 8)), total) < 1e-4);
}

TEST_CASE("cuBLASLt agrees with the plain product on unaligned batches with every option") {
  Device device;
  const auto unaligned = [&](Index rows, Index cols, std::uint64_t seed) {
    return device.random<bf16>(3 * rows, cols + 2, seed).slice_rows(0, rows).slice_cols(1, cols);
  };
  const auto batch = [](Matrix<bf16> m) { return batched(m, m.rows * m.stride); };
  const auto out = device.unset<bf16>(3 * 17, 29);
  const auto expected = device.unset<bf16>(3 * 17, 29);
  Gemm gemm{.out = batch(out.slice_rows(0, 17)),
            .a = transposed(batch(unaligned(13, 17, 1))),
            .b = batch(unaligned(13, 29, 2)),
            .addend = batch(unaligned(17, 29, 3)),
            .bias = unaligned(1, 29, 4),
            .batch = 3};
  device.stream.gemm(gemm);
  gemm.out = batch(expected.slice_rows(0, 17));
  device.stream.for_each(3 * 17 * 29, detail::PlainGemm{gemm});
  CHECK(relative_error(device.download(out), device.download(expected)) < rounding_error<bf16>);
}

TEST_CASE_TEMPLATE("the kernel for a few rows agrees with the plain product", Out, bf16, float) {
  constexpr Index outputs = 2048 + 13;
  constexpr double tolerance = rounding_error<Out> + 1e-5;  // Thousands of terms add up in another order.
  for (const Index rows : {1, 3, 8}) {
    for (const Index inputs : {1024, 2312}) {
      CAPTURE(rows);
      CAPTURE(inputs);
      Device device(64 * MiB);
      Gemm gemm{.out = {},
                .a = device.random<bf16>(rows, inputs + 8, 1).slice_cols(8, inputs),
                .b = transposed(device.random<bf16>(outputs, inputs, 2, 0.03F))};
      if (rows > 1) gemm.bias = device.random<Out>(1, outputs, 3);
      // The result lies inside a larger matrix, whose other elements must stay as they are.
      const auto result_of = [&](const auto& multiply) {
        const Matrix<Out> around = device.random<Out>(rows + 1, outputs + 2, 4);
        gemm.out = around.slice_rows(0, rows).slice_cols(1, outputs);
        if (inputs > 1024) gemm.addend = gemm.out;
        multiply();
        return device.download(around);
      };
      const auto plain = result_of([&] { device.stream.for_each(rows * outputs, detail::PlainGemm{gemm}); });
      REQUIRE(detail::SkinnyGemm::suits(gemm));
      CHECK(relative_error(result_of([&] { device.stream.gemm(gemm); }), plain) < tolerance);
    }
  }
}

}  // namespace
}  // namespace megatrain::test
