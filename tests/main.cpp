// Runs a test binary, unless its backend cannot be used here. With MEGATRAIN_REQUIRE_GPU set, that is a
// failure.
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdlib>
#include <iostream>
#include <string>

#include "support/skip.hpp"

int main(int argc, char** argv) {
  using megatrain::test::why_skip;
  if (const std::string reason = why_skip != nullptr ? why_skip() : ""; !reason.empty()) {
    const bool required = std::getenv("MEGATRAIN_REQUIRE_GPU") != nullptr;
    std::cout << (required ? "Cannot run" : "Skipped") << " the GPU tests: " << reason << '\n';
    return required ? 1 : 0;
  }
  return doctest::Context(argc, argv).run();
}
