// The error of a picture that cannot be decoded when its turn comes.
#pragma once

#include "megatrain/core/error.hpp"

namespace command {

/// The picture is gone or has changed, or the process that was to decode it has died. No weight has changed.
struct ImageFailure : megatrain::IoError {
  using IoError::IoError;
};

}  // namespace command
