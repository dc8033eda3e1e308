// The tutorial as one program, because nvcc and clang-tidy take about as long for six examples as for one.
// Their headers come first, so that only the examples' own code lands in the namespaces.
#include <iostream>
#include <megatrain/megatrain.hpp>
#include <numeric>

#include "device.hpp"
#include "lion.hpp"
#include "tanh_layer.hpp"

namespace streaming {
#include "1_streaming.cpp"
}
namespace layer {
#include "2_layer.cpp"
}
namespace optimizer {
#include "3_optimizer.cpp"
}
namespace own_loop {
#include "4_own_loop.cpp"
}
namespace gpt {
#include "5_gpt.cpp"
}
namespace block {
#include "6_block.cpp"
}

int main() {
#ifdef __CUDACC__
  if (const std::string reason = mt::cuda_unavailable_reason(); !reason.empty()) {
    std::cout << "Skipped the examples on the GPU: " << reason << '\n';
    return 77;  // ways_in.sh knows this as a skip.
  }
#endif
  return streaming::main() | layer::main() | optimizer::main() | own_loop::main() | gpt::main() |
         block::main();
}
