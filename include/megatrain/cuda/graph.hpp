// CUDA graphs, which are captured from a stream.
#pragma once

#include <functional>
#include <optional>

#include "megatrain/cuda/runtime.hpp"

namespace megatrain::detail {

using CudaGraph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_cuda(cudaStreamIsCapturing(stream, &status), "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

/// Throws DeviceError if the work cannot be captured. The stream works as before, whatever is thrown.
inline CudaGraph capture_graph(cudaStream_t stream, const std::function<void()>& queue_work) {
  // The stricter modes forbid calls that libraries and the optimizer's threads make, such as asking an event
  // whether it has been reached.
  check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "cudaStreamBeginCapture");
  cudaGraph_t captured = nullptr;
  try {
    queue_work();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &captured) == cudaSuccess) static_cast<void>(cudaGraphDestroy(captured));
    forget_cuda_error();
    throw;
  }
  check_cuda(cudaStreamEndCapture(stream, &captured), "cudaStreamEndCapture");
  const Owned<cudaGraph_t, cudaGraphDestroy> description(captured);

  cudaGraphExec_t executable = nullptr;
  check_cuda(cudaGraphInstantiateWithFlags(&executable, captured, 0), "cudaGraphInstantiateWithFlags");
  return CudaGraph(executable);
}

/// Does the same, but returns nothing if CUDA refuses. Launching the work directly is then merely slower.
inline std::optional<CudaGraph> try_capture_graph(cudaStream_t stream,
                                                  const std::function<void()>& queue_work) {
  try {
    return capture_graph(stream, queue_work);
  } catch (const DeviceError& error) {
    warn(concat("a step could not be recorded as a CUDA graph, so it runs more slowly: ", error.what()));
    return std::nullopt;
  }
}

}  // namespace megatrain::detail
