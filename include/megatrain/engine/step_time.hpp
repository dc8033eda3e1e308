#include "megatrain/engine/planning/step_time.hpp"  // This header's first path.
