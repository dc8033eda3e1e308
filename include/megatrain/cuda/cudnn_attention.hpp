// cuDNN's fused attention. To use it, compile cudnn_attention.cpp with cudnn-frontend's headers, link
// cuDNN, and define MEGATRAIN_CUDNN everywhere; the CMake target megatrain::cudnn does all three.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "megatrain/cuda/attention_kernels.hpp"

namespace megatrain::detail {

/// For a stream of the current device.
std::unique_ptr<AttentionKernels> make_cudnn_attention(cudaStream_t stream, bool deterministic);

/// Of the library that was loaded, which need not be the one compiled against.
Index loaded_cudnn_version();

#ifdef MEGATRAIN_CUDNN
inline constexpr bool has_cudnn = true;
#else
inline constexpr bool has_cudnn = false;
#endif

}  // namespace megatrain::detail
