#include "megatrain/io/models/config_writer.hpp"  // This header's first path.
