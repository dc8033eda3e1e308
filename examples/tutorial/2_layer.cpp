// Checks the backward pass of a layer of your own against finite differences of its forward pass.
#include <iostream>
#include <megatrain/layers/gradient_check.hpp>

#include "device.hpp"
#include "tanh_layer.hpp"

int main() {
  Device device;
  const mt::GradientReport report = mt::check_gradients(device, TanhLayer{.width = 16}, {.width = 16});
  std::cout << "relative errors of the gradients:\n" << report;
  return report.passed() ? 0 : 1;
}
