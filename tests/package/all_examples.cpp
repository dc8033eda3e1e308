// The tutorial as one program, because a compiler takes about as long for all examples as for one.
// Their headers come first, so that only the examples' own code lands in the namespaces.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <megatrain/io/models/model_folder.hpp>
#include <megatrain/megatrain.hpp>
#include <megatrain/ranks/cores.hpp>
#include <megatrain/ranks/mpi_collective.hpp>
#include <numeric>

#include "device.hpp"
#include "lion.hpp"
#include "tanh_layer.hpp"
#ifdef __CUDACC__
#include <megatrain/cuda/nccl_collective.cuh>
#endif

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
namespace ranked {
#include "7_ranks.cpp"
}
namespace objective {
#include "8_objective.cpp"
}
namespace lora {
#include "9_lora.cpp"
}
namespace columns {
#include "10_columns.cpp"
}
namespace generate {
#include "11_generate.cpp"
}

// The arguments are those of the program that tunes a folder. Without any, only the program for mpirun runs.
int main(int argc, char** argv) {
  if (argc == 1) return ranked::main();
  return streaming::main() | layer::main() | optimizer::main() | own_loop::main() | gpt::main() |
         block::main() | ranked::main() | objective::main() | lora::main(argc, argv) | columns::main() |
         generate::main();
}
