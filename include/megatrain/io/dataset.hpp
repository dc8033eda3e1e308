#include "megatrain/io/data/dataset.hpp"  // This header's first path.
