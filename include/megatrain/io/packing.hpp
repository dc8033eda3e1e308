#include "megatrain/io/data/packing.hpp"  // This header's first path.
