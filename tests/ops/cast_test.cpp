#include "megatrain/ops/cast.hpp"
#include "support/backend.hpp"
#include "support/device.hpp"

namespace megatrain::test {
namespace {

TEST_CASE("cast rounds to nearest, and writes nothing outside its matrix") {
  Device d;
  for (const Index cols : {1, 7, 8, 21, 32}) {
    CAPTURE(cols);
    const auto from = d.random(5, cols, 1);
    const auto whole = d.zeros<bf16>(5, cols + 3);
    cast(d.stream, whole.slice_cols(1, cols), from);
    CHECK(d.download(whole.slice_cols(1, cols)) == d.download(d.matrix<bf16>(5, cols, d.download(from))));
    CHECK(d.download(whole.slice_cols(0, 1)) == std::vector<float>(5));
    CHECK(d.download(whole.slice_cols(cols + 1, 2)) == std::vector<float>(10));
  }
}

}  // namespace
}  // namespace megatrain::test
