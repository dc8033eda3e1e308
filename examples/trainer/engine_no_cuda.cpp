// Takes the place of engine_cuda.cu in a build without CUDA.
#include "engine.hpp"

namespace command {

std::string why_no_gpu() {
  return "this program was built without CUDA; install the CUDA Toolkit and build with -DMEGATRAIN_CUDA=ON";
}

std::unique_ptr<Device> open_gpu(megatrain::KernelChoices /*kernels*/) {
  throw megatrain::DeviceError(why_no_gpu());
}

}  // namespace command
