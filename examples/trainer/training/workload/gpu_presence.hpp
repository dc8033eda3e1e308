// Whether this machine has an NVIDIA GPU, whether or not this program can use it. It needs no CUDA.
#pragma once

namespace command {

/// False also if the user has hidden all GPUs, with CUDA_VISIBLE_DEVICES set to nothing or to -1.
bool has_visible_gpu();

}  // namespace command
