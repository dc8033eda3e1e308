// Runs an update rule of your own in each place where a rule can run, on the loss w^2 / 2.
#include <cmath>
#include <iostream>
#include <megatrain/engine/streamed_passes.hpp>
#include <vector>

#include "device.hpp"
#include "lion.hpp"

int main() {
  std::vector<mt::Layout> tiles;
  for (const char* name : {"updated by the host", "sent to the device", "kept on the device"})
    tiles.push_back(mt::Layout({{name, {1000}, mt::Init::ones()}}));
  const std::vector<mt::Placement> placements{{.tier = mt::Tier::host, .update = mt::UpdateSite::host},
                                              {.tier = mt::Tier::host, .update = mt::UpdateSite::device},
                                              {.tier = mt::Tier::device}};
  Device device;
  mt::StreamedPasses<Device, Lion, float> passes(device, tiles, Lion{},
                                                 {.clip = 0, .placements = placements});

  for (int step = 1; step <= 4; ++step) {
    passes.begin_step(/*learning_rate=*/0.35);
    passes.backward(0, 3, [&](const mt::BoundTile<float>& tile) {
      mt::copy(passes.stream(), tile.grads[0].flat(), tile.weights[0].flat());  // The gradient is w.
    });
    passes.end_step();
  }

  // Three steps take a weight from 1 to -0.05, and momentum carries it on to -0.4.
  bool right = true;
  for (const mt::Param& tensor : passes.parameters().tensors()) {
    const std::vector<float> weights = passes.parameters().read(tensor.name);
    std::cout << tensor.name << ": " << weights[0] << '\n';
    for (const float weight : weights) right = right && std::abs(weight + 0.4F) < 1e-6F;
  }
  return right ? 0 : 1;
}
