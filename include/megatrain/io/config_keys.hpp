#include "megatrain/io/models/config_keys.hpp"  // This header's first path.
