#include <doctest/doctest.h>

#include <cstddef>
#include <vector>

#include "megatrain/core/scratch.hpp"

namespace megatrain::test {
namespace {

TEST_CASE("scratch gives aligned pieces, frees a copy's, and refuses more than it has") {
  std::vector<std::byte> memory(1024);
  Index peak = 0;
  Scratch scratch({memory.data(), 1024}, &peak);
  CHECK(scratch.vector<std::byte>(3).data == memory.data());
  CHECK(Scratch(scratch).aligned_matrix<float>(2, 3).stride == 64);
  CHECK(peak == 768);
  CHECK(scratch.vector<std::byte>(1).data == &memory[256]);
  CHECK(peak == 768);
  CHECK_THROWS_WITH_AS(scratch.vector<float>(129),
                       "scratch: 768 more bytes are needed, but 512 of 1024 are taken", OutOfMemory);
  CHECK(scratch.vector<float>(128).size == 128);
}

}  // namespace
}  // namespace megatrain::test
