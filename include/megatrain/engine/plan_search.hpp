#include "megatrain/engine/planning/plan_search.hpp"  // This header's first path.
