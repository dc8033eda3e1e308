#include "megatrain/engine/planning/machine.hpp"  // This header's first path.
