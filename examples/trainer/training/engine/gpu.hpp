// The way to this rank's GPU. A program gets these functions from engine_cuda.cu, or from engine_no_cuda.cpp.
#pragma once

#include <memory>
#include <string>

#include "megatrain/core/backend.hpp"

namespace command {

class Device;

/// Opens this rank's GPU. It throws a `DeviceError` unless `why_no_gpu` is empty.
std::unique_ptr<Device> open_gpu(megatrain::KernelChoices kernels);

/// Returns the reason why this rank can use no GPU, or an empty string if it can.
std::string why_no_gpu();

/// Returns the PCI address of this rank's GPU.
std::string gpu_address();

/// What this build has for GPUs. A library's version is that of the copy which was loaded, and is empty if
/// the build lacks the library.
struct GpuBuild {
  std::string cuda{};  ///< The version that compiled the kernels, and their architectures.
  std::string cublas{};
  std::string cudnn{};
  std::string nccl{};
  bool has_cutlass = false;
};

/// It needs neither a GPU nor a driver.
GpuBuild describe_gpu_build();

}  // namespace command
