// The type of the backend under test.
#pragma once

#ifdef MEGATRAIN_TEST_CUDA
#include "megatrain/cuda.cuh"
#else
#include "support/guarded_backend.hpp"
#endif

namespace megatrain::test {

#if defined(MEGATRAIN_TEST_CUDA)
using TestBackend = CudaBackend;
#elif defined(MEGATRAIN_TEST_COMMAND_TRAINERS)
using TestBackend = CpuBackend;  // The command has compiled its trainers for this one.
#else
using TestBackend = GuardedBackend;
#endif

}  // namespace megatrain::test
