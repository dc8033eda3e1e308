// Work that is recorded as a graph, and the replay of decoding steps.
#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <vector>

#include "megatrain/engine/generation/step_replay.hpp"
#include "support/backend.hpp"
#include "support/device.hpp"

namespace megatrain::test {
namespace {

struct CountRuns {
  DeviceView<Token> runs;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const { ++runs[i]; }
};

/// One of each kind of call that a decoding step makes. Its inputs and its groups' sizes lie on the device.
struct EveryKindOfCall {
  static constexpr Index rows = 48;
  static constexpr Index width = 64;
  static constexpr Index groups = 3;

  Device& device;
  Matrix<bf16> input = device.zeros<bf16>(rows, width);
  Matrix<bf16> weights = device.random<bf16>(groups * width, width, 1);
  Matrix<bf16> middle = device.unset<bf16>(rows, width);
  Matrix<bf16> output = device.unset<bf16>(rows, width);
  DeviceView<Token> offsets = device.vector(std::vector<Token>(groups + 1));
  DeviceView<Token> keys = device.vector(std::vector<Token>(rows));
  DeviceView<Token> sorted = device.vector(std::vector<Token>(rows));
  DeviceView<Token> order = device.vector(std::vector<Token>(rows));

  void set_inputs(std::uint64_t seed) const {
    device.upload(input, random_values(rows * width, seed));
    const auto first_rows = static_cast<Token>(seed % 16);
    const std::vector<Token> bounds{0, first_rows, 20 + first_rows, rows};
    const std::vector<Token> tokens = random_tokens(rows, 1000, seed);
    copy(device.stream, offsets, view_of(bounds));
    copy(device.stream, keys, view_of(tokens));
    device.stream.synchronize();
  }

  void queue() const {
    auto& stream = device.stream;
    const Matrix<bf16> first_weight = weights.slice_rows(0, width);
    zero(stream, output.flat());
    stream.gemm({.out = middle, .a = input, .b = transposed(first_weight)});
    grouped_gemm(stream, {.groups = RowGroups(offsets, rows),
                          .out = output,
                          .a = middle,
                          .b = transposed(batched(first_weight, width * width))});
    stream.sort(keys, sorted, order);
    copy(stream, sorted, order);
  }
};

TEST_CASE("a replayed step gives the bits of a direct one, for new inputs each time") {
  Device device;
  const EveryKindOfCall step{device};
  detail::StepReplay<TestBackend::Stream> replay(device.stream);
  Index calls = 0;
  bool waits = false;
  std::vector<float> last;
  for (std::uint64_t seed = 1; seed <= 5; ++seed) {
    step.set_inputs(seed);
    replay.run(0, [&] {
      ++calls;
      step.queue();
    });
    const std::vector<float> output = device.download(step.output);
    const std::vector<Token> order = device.download(step.sorted);
    const Index event_calls = device.stream.event_calls();
    step.queue();
    waits = device.stream.event_calls() != event_calls;
    CHECK(output == device.download(step.output));
    CHECK(order == device.download(step.sorted));
    CHECK(output != last);
    last = output;
  }
  // A GPU without grouped kernels reads the groups' sizes back, and so cannot replay this step.
  CHECK(calls == (waits ? 5 : 2));
  CHECK(replay.replays() == (waits ? 0 : 4));
}

TEST_CASE("every step runs once, whether it is direct, recorded or replayed") {
  Device device;
  const DeviceView<Token> runs = device.vector(std::vector<Token>(3));
  detail::StepReplay<TestBackend::Stream> replay(device.stream);
  for (int round = 0; round < 4; ++round) {
    for (Index key = 0; key < 3; ++key) {
      replay.run(key, [&] {
        device.stream.for_each(key + 1, CountRuns{runs});
        if (key == 2) device.stream.synchronize();  // No graph can have this.
      });
    }
  }
  CHECK(device.download(runs) == std::vector<Token>{12, 8, 4});
  CHECK(replay.replays() == 6);
}

TEST_CASE("a stream works as before after a failure while it recorded") {
  Device device;
  const DeviceView<Token> runs = device.vector(std::vector<Token>(1));
  const std::function<void()> fail = [&] {
    device.stream.for_each(1, CountRuns{runs});
    throw std::runtime_error("a layer has failed");
  };
  CHECK_THROWS_WITH(device.stream.record_graph(fail), "a layer has failed");
  device.stream.for_each(1, CountRuns{runs});
  CHECK(device.download(runs) == std::vector<Token>{1});
}

TEST_CASE("a few graphs serve all batches") {
  std::vector<Index> batches;
  for (Index sequences = 1; sequences <= 300; ++sequences) {
    const Index batch = detail::graph_batch(sequences, 300);
    CHECK(batch >= sequences);
    if (batches.empty() || batches.back() != batch) batches.push_back(batch);
  }
  CHECK(batches == std::vector<Index>{1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 300});
}

}  // namespace
}  // namespace megatrain::test
