#include "megatrain/io/checkpoints/checkpoint_chunks.hpp"  // This header's first path.
