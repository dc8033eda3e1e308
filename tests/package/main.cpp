// Uses threads and matrix products, so that it links only if the package brings all that the headers need.
#include <iostream>

#include "megatrain/megatrain.hpp"

int main() {
  megatrain::CpuBackend backend;
  const megatrain::GptBlock block{.width = 8, .heads = 2, .mlp_width = 8};
  const auto report = megatrain::check_gradients(backend, block, {.width = 8});
  std::cout << report;
  return report.passed() ? 0 : 1;
}
