#include "megatrain/layers/block.hpp"  // This header's first path.
