// Takes the place of engine_cuda.cu in a build without CUDA.
#include "training/engine/gpu.hpp"

namespace command {

std::string why_no_gpu() {
  return "this program was built without CUDA (MEGATRAIN_CUDA=ON asks pip or CMake for it)";
}

GpuBuild describe_gpu_build() { return {}; }

std::string gpu_address() { return ""; }

std::unique_ptr<Device> open_gpu(megatrain::KernelChoices /*kernels*/) {
  throw megatrain::DeviceError(why_no_gpu());
}

}  // namespace command
