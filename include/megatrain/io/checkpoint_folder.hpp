#include "megatrain/io/checkpoints/checkpoint_folder.hpp"  // This header's first path.
