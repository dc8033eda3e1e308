#include "megatrain/io/checkpoints/crc32c.hpp"  // This header's first path.
