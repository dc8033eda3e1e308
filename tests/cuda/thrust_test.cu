// Thrust's vectors can be passed wherever the library takes a view.
#include <doctest/doctest.h>
#include <thrust/device_vector.h>
#include <thrust/host_vector.h>

#include <concepts>
#include <cstddef>
#include <vector>

#include "megatrain/core/ranks.hpp"
#include "megatrain/core/scratch.hpp"
#include "megatrain/ops/lookup.hpp"
#include "megatrain/pipeline/ring.hpp"
#include "support/backend.hpp"

namespace megatrain::test {
namespace {

using ThrustOnDevice = thrust::device_vector<float>;
using ThrustOnHost = thrust::host_vector<float>;

static_assert(std::convertible_to<ThrustOnDevice&, DeviceView<float>>);
static_assert(std::convertible_to<const ThrustOnDevice&, DeviceView<const float>>);
static_assert(std::convertible_to<ThrustOnDevice&, View<float>>);
static_assert(std::convertible_to<ThrustOnHost&, HostView<float>>);
static_assert(std::convertible_to<const ThrustOnHost&, HostView<const float>>);
// A vector does not change its space or its type, or lose its constness; and a temporary is refused.
static_assert(!std::convertible_to<ThrustOnDevice&, HostView<float>>);
static_assert(!std::convertible_to<ThrustOnHost&, DeviceView<float>>);
static_assert(!std::convertible_to<ThrustOnDevice&, DeviceView<Token>>);
static_assert(!std::convertible_to<const ThrustOnDevice&, DeviceView<float>>);
static_assert(!std::convertible_to<ThrustOnDevice, DeviceView<const float>>);

struct SquareEach {
  DeviceView<const float> in;
  DeviceView<float> out;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const { out[i] = in[i] * in[i]; }
};

/// Thrust works on the default stream, for which the library's streams do not wait.
void wait_for_thrust() { REQUIRE(cudaDeviceSynchronize() == cudaSuccess); }

TEST_CASE("Thrust's vectors go through copies and kernels as views do") {
  const auto backend = make_test_backend();
  auto stream = backend->make_stream(StreamKind::compute);
  const ThrustOnHost values{1, 2, 3, 4};
  ThrustOnDevice in(4);
  ThrustOnDevice out(4);
  ThrustOnHost squares(4);
  std::vector<float> zeros(4, 1);
  wait_for_thrust();

  copy(stream, in, values);
  stream.for_each(4, SquareEach{in, out});
  copy(stream, squares, out);
  zero(stream, in);
  copy(stream, zeros, in);
  stream.synchronize();
  CHECK(std::vector(squares.begin(), squares.end()) == std::vector<float>{1, 4, 9, 16});
  CHECK(zeros == std::vector<float>(4, 0));
  CHECK(static_cast<float>(out[3]) == 16);
  CHECK_THROWS_AS(copy(stream, view_of(in).first(3), values), InvalidArgument);
}

TEST_CASE("Thrust's vectors are the matrices and the ids of an op") {
  const auto backend = make_test_backend();
  auto stream = backend->make_stream(StreamKind::compute);
  const ThrustOnDevice table{10, 11, 20, 21, 30, 31};
  const thrust::device_vector<Token> ids{2, 0};
  ThrustOnDevice rows(4);
  std::vector<float> found(4);
  wait_for_thrust();

  lookup(stream, Matrix(rows, 2, 2), Matrix(table, 3, 2), ids);
  copy(stream, found, rows);
  stream.synchronize();
  CHECK(found == std::vector<float>{30, 31, 10, 11});
  CHECK_THROWS_WITH_AS(static_cast<void>(Matrix(rows, 3, 2)), doctest::Contains("4 elements"),
                       InvalidArgument);
}

TEST_CASE("a Thrust vector is the memory of a ring, of scratch, and of a rank's shard") {
  const auto backend = make_test_backend();
  auto stream = backend->make_stream(StreamKind::compute);
  ThrustOnDevice memory(6);
  float* const first = thrust::raw_pointer_cast(memory.data());
  Ring ring(*backend, memory, 3);
  const DeviceView<float> slot = ring.acquire(stream);
  CHECK(slot.data == first);
  CHECK(slot.size == 2);
  CHECK(Shares{{0, 4, 6}}.of(memory, 1).data == first + 4);

  thrust::device_vector<std::byte> bytes(1024);
  Scratch scratch(bytes);
  CHECK(scratch.vector<std::byte>(1024).data == thrust::raw_pointer_cast(bytes.data()));
}

}  // namespace
}  // namespace megatrain::test
