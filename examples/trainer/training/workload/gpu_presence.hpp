// Finds out whether this machine has an NVIDIA GPU, even one that this program cannot use. It needs no CUDA.
#pragma once

namespace command {

/// Also returns false if the user has hidden all GPUs, with CUDA_VISIBLE_DEVICES set to nothing or to -1.
bool has_visible_gpu();

}  // namespace command
