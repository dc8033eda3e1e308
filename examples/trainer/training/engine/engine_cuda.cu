// Compiles the trainers for the CUDA backend.
#include "megatrain/cuda.cuh"
#include "megatrain/cuda/own_gpu.hpp"
#include "training/engine/backend_device.hpp"
#include "training/support/text.hpp"
#include "training/team/team.hpp"

#ifdef MEGATRAIN_NCCL
#include "megatrain/cuda/nccl_collective.cuh"
#endif

#ifdef MEGATRAIN_CUDNN
// `megatrain::cudnn` links cuDNN, but keeps its headers to itself.
extern "C" std::size_t cudnnGetVersion();  // NOLINT: the name is cuDNN's, which declares it too.
#endif

// Every member is compiled here, so that the library's tests can share these two trainers.
template class megatrain::Trainer<megatrain::CudaBackend, megatrain::LanguageModel,
                                  std::vector<command::Optimizer>, float>;
template class megatrain::Trainer<megatrain::CudaBackend, megatrain::LanguageModel,
                                  std::vector<command::Optimizer>, megatrain::bf16>;

namespace command {
namespace {

/// Each rank of a team takes another GPU of its machine.
int chosen_gpu() { return team() != nullptr ? megatrain::own_gpu(*team()) : 0; }

Links<megatrain::CudaStream> link_gpus([[maybe_unused]] megatrain::CudaBackend& backend) {
  if (team() == nullptr) return {};
#ifdef MEGATRAIN_NCCL
  return Links<megatrain::CudaStream>::through(std::make_shared<megatrain::NcclCollective>(*team(), backend));
#else
  throw megatrain::DeviceError(
      "several GPUs need NCCL, and this program was built without it; install it (NVIDIA's package is "
      "libnccl-dev), and build again");
#endif
}

/// NVIDIA's libraries give their versions as one number, in which 91900 stands for 9.19.0.
std::string dotted_version(Index number) {
  return text(number / 10000, '.', number / 100 % 100, '.', number % 100);
}

}  // namespace

GpuBuild describe_gpu_build() {
  Words architectures;
  for (const int architecture : {__CUDA_ARCH_LIST__}) architectures.push_back(text("sm_", architecture / 10));
  GpuBuild build{.cuda = text(CUDART_VERSION / 1000, '.', CUDART_VERSION % 1000 / 10, ", for ",
                              join(architectures, ", ")),
                 .cublas = dotted_version(static_cast<Index>(cublasLtGetVersion()))};
#ifdef MEGATRAIN_CUDNN
  build.cudnn = dotted_version(static_cast<Index>(cudnnGetVersion()));
#endif
#ifdef MEGATRAIN_NCCL
  int nccl_version = 0;
  ncclGetVersion(&nccl_version);
  build.nccl = dotted_version(nccl_version);
#endif
#ifdef MEGATRAIN_CUTLASS
  build.has_cutlass = true;
#endif
  return build;
}

std::string why_no_gpu() {
  const std::string reason = megatrain::cuda_unavailable_reason();
  return reason.empty() ? megatrain::cuda_unsuitable_reason(chosen_gpu()) : reason;
}

std::string gpu_address() { return megatrain::pci_address(chosen_gpu()); }

std::unique_ptr<Device> open_gpu(megatrain::KernelChoices kernels) {
  return std::make_unique<BackendDevice<megatrain::CudaBackend>>(
      megatrain::CudaOptions{.device = chosen_gpu(),
                             .deterministic = kernels.deterministic,
                             .fused_attention = kernels.fused_attention,
                             .padded_attention = kernels.padded_attention,
                             .grouped_gemm = kernels.grouped_gemm},
      link_gpus);
}

}  // namespace command
