#include "megatrain/io/models/config_reader.hpp"  // This header's first path.
