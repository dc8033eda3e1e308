// The compiler picks the backend: nvcc gives the GPU, and any other the CPU.
#pragma once

#ifdef __CUDACC__
#include <megatrain/cuda/backend.cuh>
using Device = megatrain::CudaBackend;
#else
#include <megatrain/cpu/backend.hpp>
using Device = megatrain::CpuBackend;
#endif

namespace mt = megatrain;
