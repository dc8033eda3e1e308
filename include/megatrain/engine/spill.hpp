#include "megatrain/engine/planning/spill.hpp"  // This header's first path.
