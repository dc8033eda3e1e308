#include "megatrain/layers/parts/heads.hpp"  // This header's first path.
