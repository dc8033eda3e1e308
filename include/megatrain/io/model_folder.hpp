#include "megatrain/io/models/model_folder.hpp"  // This header's first path.
