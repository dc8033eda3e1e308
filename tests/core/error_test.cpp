#include <doctest/doctest.h>

#include "megatrain/core/error.hpp"

namespace megatrain::test {
namespace {

TEST_CASE("byte counts are written for people") {
  CHECK(format_bytes(1023) == "1023 B");
  CHECK(format_bytes(KiB) == "1.00 KiB");
  CHECK(format_bytes(3 * GiB / 2) == "1.50 GiB");
  CHECK(format_bytes(115 * GiB) == "115.0 GiB");
  CHECK(format_bytes(2048 * KiB * GiB) == "2048.0 TiB");
}

}  // namespace
}  // namespace megatrain::test
