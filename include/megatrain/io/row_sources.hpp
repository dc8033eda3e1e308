#include "megatrain/io/data/row_sources.hpp"  // This header's first path.
