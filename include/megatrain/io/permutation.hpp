#include "megatrain/io/data/permutation.hpp"  // This header's first path.
