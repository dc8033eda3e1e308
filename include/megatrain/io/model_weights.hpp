#include "megatrain/io/models/model_weights.hpp"  // This header's first path.
