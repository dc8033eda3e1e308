#include "megatrain/io/models/hub_cache.hpp"  // This header's first path.
