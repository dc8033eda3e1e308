#include "megatrain/io/data/token_format.hpp"  // This header's first path.
