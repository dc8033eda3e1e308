#include "megatrain/io/checkpoints/checkpoint.hpp"  // This header's first path.
