// How long a rank may be silent before all ranks end.
#pragma once

#include <cmath>
#include <cstdlib>

#include "megatrain/core/error.hpp"

namespace megatrain {

/// The seconds that the variable MEGATRAIN_RANK_TIMEOUT gives, or else 30. With 0 there is no limit, as a
/// rank in a debugger needs.
inline double rank_timeout() {
  const char* given = std::getenv("MEGATRAIN_RANK_TIMEOUT");  // NOLINT(concurrency-mt-unsafe)
  if (given == nullptr || *given == '\0') return 30;
  char* end = nullptr;
  const double seconds = std::strtod(given, &end);
  detail::require(*end == '\0' && std::isfinite(seconds) && seconds >= 0,
                  "MEGATRAIN_RANK_TIMEOUT must be a number of seconds, or 0 for no limit, but it is ", given);
  return seconds;
}

}  // namespace megatrain
