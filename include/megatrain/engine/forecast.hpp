#include "megatrain/engine/planning/forecast.hpp"  // This header's first path.
