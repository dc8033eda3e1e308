// The one clock that all measurements share.
#pragma once

#include <chrono>

namespace megatrain::detail {

/// Seconds since an arbitrary moment. It never goes back.
inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace megatrain::detail
