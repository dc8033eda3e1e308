// The whole library, with the CUDA backend. Compile with nvcc, and link cuBLASLt.
#pragma once

#include "megatrain/cuda/backend.cuh"
#include "megatrain/megatrain.hpp"
