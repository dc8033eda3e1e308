#include "megatrain/io/checkpoints/checkpoint_writer.hpp"  // This header's first path.
