#include "megatrain/cuda/suitability.hpp"

#include <doctest/doctest.h>

namespace megatrain::test {

TEST_CASE("attention is fused only with a cuDNN that suits the card, and else the reason is given") {
  const DeviceInfo turing{.name = "T4", .compute_capability = 75};
  const DeviceInfo ampere{.name = "RTX 3090", .compute_capability = 86};
  const DeviceInfo blackwell{.name = "RTX 5090", .compute_capability = 120};
  CHECK(detail::why_not_fused(ampere, 90600).empty());
  CHECK(detail::why_not_fused(blackwell, 91002).empty());
  CHECK(detail::why_not_fused(ampere, 90501) == "cuDNN 9.5.1 is too old: RTX 3090 needs 9.6.0 or later");
  CHECK(detail::why_not_fused(ampere, 8907).starts_with("cuDNN 8.9.7 is too old"));
  CHECK(detail::why_not_fused(blackwell, 90600).ends_with("RTX 5090 needs 9.7.0 or later"));
  CHECK(detail::why_not_fused(ampere, 91001).starts_with("cuDNN 9.10.1 has known faults"));
  CHECK(detail::why_not_fused(ampere, 0) == "this build has no cuDNN");
  CHECK(detail::why_not_fused(turing, 91900).ends_with("T4 is older"));
}

TEST_CASE("a card without kernels is named, with the option that builds for it") {
  const std::string message =
      detail::explain_missing_kernels({.name = "RTX 3090", .compute_capability = 86}, {900, 1200});
  CHECK(message.find("kernels for sm_90, sm_120 do not load on RTX 3090 (sm_86)") != std::string::npos);
  CHECK(message.find(" -DCMAKE_CUDA_ARCHITECTURES=86,") != std::string::npos);
}

}  // namespace megatrain::test
