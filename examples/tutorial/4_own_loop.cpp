// A loop of your own over the streamed passes: a deep residual network learns y = sin(3x) by least squares.
#include <cmath>
#include <iostream>
#include <megatrain/engine/streamed_passes.hpp>
#include <numeric>
#include <string>
#include <vector>

#include "device.hpp"
#include "lion.hpp"
#include "tanh_layer.hpp"

// x and y are the first column. The loss is half the sum of the squared errors, so its gradient is the error.
struct Error {
  mt::Matrix<float> error, y, x;

  MEGATRAIN_HOST_DEVICE void operator()(mt::Index row) const {
    error(row, 0) = y(row, 0) - sinf(3 * x(row, 0));
  }
};

int main() {
  constexpr mt::Index layers = 6, rows = 32, width = 8, steps = 300;
  const TanhLayer layer{width};
  std::vector<mt::Layout> tiles;
  for (mt::Index i = 0; i < layers; ++i) tiles.emplace_back(layer.params(), std::to_string(i) + ".");

  // The activations are yours: h[i] is the input of layer i, and dh[i] its gradient. The rest is scratch.
  Device device;
  mt::DeviceArena arena(device, mt::MiB);
  mt::Scratch scratch(arena.allocate<std::byte>("activations", mt::MiB));
  std::vector<mt::Matrix<float>> h(layers + 1), dh(layers + 1);
  for (auto& matrix : h) matrix = scratch.matrix<float>(rows, width);
  for (auto& matrix : dh) matrix = scratch.matrix<float>(rows, width);
  std::vector<float> x(rows * width), errors(rows * width);

  mt::StreamedPasses<Device, Lion, float> passes(device, tiles, Lion{});
  Device::Stream& stream = passes.stream();

  double mean_square = 0;
  for (mt::Index step = 0; step < steps; ++step) {
    for (mt::Index row = 0; row < rows; ++row) x[row * width] = 2 * mt::Random(step).uniform(row) - 1;
    passes.begin_step(/*learning_rate=*/0.02 * double(steps - step) / steps);
    mt::copy(stream, h[0].flat(), mt::view_of(x));
    passes.forward(0, layers, [&](const mt::BoundTile<float>& tile) {
      const mt::Index i = tile.index;
      mt::run_forward(layer, stream, scratch, tile.weights, h[i], h[i + 1]);
    });
    stream.for_each(rows, Error{dh[layers], h[layers], h[0]});
    mt::copy(stream, mt::view_of(errors), dh[layers].flat());
    passes.backward(0, layers, [&](const mt::BoundTile<float>& tile) {
      const mt::Index i = tile.index;
      mt::run_backward(layer, stream, scratch, tile.weights, tile.grads, h[i], dh[i + 1], dh[i]);
    });
    passes.end_step();  // The stream is now idle, and the updates go on in the background.

    mean_square = std::inner_product(errors.begin(), errors.end(), errors.begin(), 0.0) / rows;
    if (step % 50 == 49) std::cout << "step " << step + 1 << ": mean squared error " << mean_square << '\n';
  }
  return mean_square < 0.01 ? 0 : 1;  // The best straight line has 0.17.
}
