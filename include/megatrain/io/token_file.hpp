#include "megatrain/io/data/token_file.hpp"  // This header's first path.
