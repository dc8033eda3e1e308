// How a test binary learns that it cannot run, without its main function depending on CUDA.
#pragma once

#include <string>

namespace megatrain::test {

/// Set before main by "support/backend.hpp". It returns an empty reason if the tests can run.
inline std::string (*why_skip)() = nullptr;

}  // namespace megatrain::test
