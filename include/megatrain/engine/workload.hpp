#include "megatrain/engine/planning/workload.hpp"  // This header's first path.
