#include "megatrain/io/models/model_export.hpp"  // This header's first path.
