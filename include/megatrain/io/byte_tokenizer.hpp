#include "megatrain/io/models/byte_tokenizer.hpp"  // This header's first path.
