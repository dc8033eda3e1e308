#include "app/options/version.hpp"

#include <iomanip>
#include <string>

#include "training/engine/gpu.hpp"
#include "training/support/text.hpp"
#include "training/team/team.hpp"

namespace command {
namespace {

#ifdef MEGATRAIN_OPENBLAS
constexpr const char* openblas_in_build = "yes";
#else
constexpr const char* openblas_in_build = "";
#endif

/// `found` is empty if the build lacks the component, and the line then gives the `consequence`.
std::string component_line(const char* name, const std::string& found, const std::string& consequence) {
  return text('\n', std::left, std::setw(10), name, found.empty() ? "no: " + consequence : found);
}

}  // namespace

std::string describe_version() {
  const GpuBuild gpu = describe_gpu_build();
  std::string lines = "megatrain " MEGATRAIN_COMMAND_VERSION;
  lines += component_line("CUDA", gpu.cuda, "this build runs only on the CPU");
  if (!gpu.cuda.empty()) {
    lines += component_line("cuBLASLt", gpu.cublas, "");
    lines += component_line("cuDNN", gpu.cudnn, "attention runs tiled, which is slower");
    lines += component_line("CUTLASS", gpu.has_cutlass ? "yes" : "",
                            "experts are multiplied one by one, which is slower");
    lines += component_line("NCCL", gpu.nccl, "a run takes only one GPU");
  }
  lines += component_line("MPI", describe_mpi(), "several ranks need it, but " + why_no_ranks());
  lines += component_line("OpenBLAS", openblas_in_build, "the CPU multiplies with megatrain's own kernel");
  return lines;
}

}  // namespace command
