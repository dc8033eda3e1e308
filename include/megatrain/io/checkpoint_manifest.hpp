#include "megatrain/io/checkpoints/checkpoint_manifest.hpp"  // This header's first path.
