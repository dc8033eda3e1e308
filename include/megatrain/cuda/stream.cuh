// CUDA's streams and events. Any thread may use them, but only one at a time may queue work on a stream.
#pragma once

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "megatrain/core/backend.hpp"
#include "megatrain/core/gemm_parts.hpp"
#include "megatrain/core/graph.hpp"
#include "megatrain/core/grouped_gemm.hpp"
#include "megatrain/core/plain_gemm.hpp"
#include "megatrain/cuda/cluster_team.cuh"
#include "megatrain/cuda/cublas.hpp"
#include "megatrain/cuda/cudnn_attention.hpp"
#include "megatrain/cuda/fused_attention.cuh"
#include "megatrain/cuda/fused_kernels.cuh"
#include "megatrain/cuda/graph.hpp"
#include "megatrain/cuda/grouped/device_kernels.hpp"
#include "megatrain/cuda/launch.cuh"
#include "megatrain/cuda/skinny_gemm.cuh"
#include "megatrain/cuda/sort.cuh"

namespace megatrain {

class CudaEvent {
 public:
  /// Made by `CudaBackend::make_event`.
  explicit CudaEvent(int device) : device_(device) {
    detail::select_device(device);
    event_ = detail::create_event();
  }

  /// Sleeps until the event is reached.
  void synchronize() const { detail::check_cuda(cudaEventSynchronize(native()), "cudaEventSynchronize"); }
  [[nodiscard]] bool reached() const { return detail::event_reached(native()); }

  /// Waits for both events, which must have been recorded.
  [[nodiscard]] double seconds_since(const CudaEvent& earlier) const {
    earlier.synchronize();
    synchronize();
    return detail::seconds_between(earlier.native(), native());
  }

  /// CUDA's own handle. Its device becomes the calling thread's current one.
  [[nodiscard]] cudaEvent_t native() const {
    detail::select_device(device_);
    return event_.get();
  }

 private:
  int device_;
  detail::OwnedEvent event_;
};

static_assert(detail::BackendEvent<CudaEvent>);

namespace detail {

struct CopyTokens {
  Token* to;
  const Token* from;

  __device__ void operator()(Index i) const { to[i] = from[i]; }
};

/// What a stream owns. Only a compute stream has the workspace and the libraries.
struct CudaStreamState {
  /// cuBLASLt asks for 32 MiB on Hopper. The last bytes of those hold the counter of the grouped kernels.
  static constexpr Index counter_bytes = 256;
  static constexpr Index workspace_bytes = 32 * MiB - counter_bytes;

  CudaStreamState(int device_number, StreamKind kind, const DeviceInfo& info,
                  [[maybe_unused]] AttentionLog& log, const DeviceGroupedKernels& grouped_kernels)
      : device(device_number), choices(info.kernels), grouped(&grouped_kernels), end(device) {
    stream = create_stream(kind == StreamKind::transfer);
    if (kind == StreamKind::transfer) {
      choices.fused_attention = false;
      return;
    }
    workspace = allocate_on_device(workspace_bytes + counter_bytes);
    tickets = reinterpret_cast<unsigned*>(workspace.get() + workspace_bytes);
    check_cuda(cudaMemsetAsync(tickets, 0, counter_bytes, stream.get()), "cudaMemsetAsync");
    cublas.emplace(stream.get(), DeviceView<std::byte>{workspace.get(), workspace_bytes},
                   choices.deterministic);
    if constexpr (has_cudnn) {
      if (!choices.fused_attention) return;
      attention.emplace(stream.get(), make_cudnn_attention(stream.get(), choices.deterministic), info, log);
    }
  }

  CudaStreamState(const CudaStreamState&) = delete;
  CudaStreamState& operator=(const CudaStreamState&) = delete;

  ~CudaStreamState() {
    if (range) nvtxRangeEnd(*range);
    if (cudaSetDevice(device) != cudaSuccess || cudaStreamSynchronize(stream.get()) != cudaSuccess) {
      forget_cuda_error();
    }
  }

  int device;
  KernelChoices choices;
  const DeviceGroupedKernels* grouped;
  CudaEvent end;
  OwnedStream stream;
  OwnedMemory workspace;
  unsigned* tickets = nullptr;
  OwnedHostMemory mailbox;  // For `read_back`.
  Index mailbox_size = 0;
  std::optional<Cublas> cublas;
  std::optional<FusedAttention> attention;
  std::optional<nvtxRangeId_t> range;
  std::function<void()> observer;
  Index event_calls = 0;
  bool warned_of_plain_gemm = false;
};

}  // namespace detail

class CudaStream {
 public:
  using Graph = detail::CudaGraph;

  /// Made by `CudaBackend::make_stream`.
  explicit CudaStream(std::unique_ptr<detail::CudaStreamState> state) : state_(std::move(state)) {}

  void copy_bytes(void* to, const void* from, Index bytes) {
    detail::check_cuda(
        cudaMemcpyAsync(to, from, static_cast<std::size_t>(bytes), cudaMemcpyDefault, native()),
        "cudaMemcpyAsync of ", bytes, " bytes");
    note_launch();
  }

  void zero_bytes(void* to, Index bytes) {
    detail::check_cuda(cudaMemsetAsync(to, 0, static_cast<std::size_t>(bytes), native()),
                       "cudaMemsetAsync of ", bytes, " bytes");
    note_launch();
  }

  template <class F>
  void for_each(Index n, const F& f) {
    detail::launch_for_each(native(), n, f);
    note_launch();
  }

  template <class F>
  void for_each_row(Index rows, Index cols, const F& f) {
    detail::launch_for_each_row(native(), rows, cols, f);
    note_launch();
  }

  /// Works as `for_each_row` does, with teams so large that they can hold a row in their registers. Returns
  /// whether this GPU has such teams, and has then queued the kernel.
  template <class F>
  bool for_each_long_row(Index rows, Index cols, const F& f) {
    return detail::launch_cluster_teams(native(), rows, cols, f);
  }

  void gemm(const Gemm& gemm) {
    detail::check_gemm(gemm);
    if (state_->choices.warp_mma && detail::SkinnyGemm::suits(gemm)) {
      run_fused(detail::SkinnyGemm{gemm});
    } else {
      multiply(gemm, 1);
    }
  }

  void grouped_gemm(const GroupedGemm& gemm) {
    detail::check_gemm(gemm);
    if (!state_->cublas) throw InvalidArgument("grouped_gemm: only a compute stream multiplies matrices");
    if (gemm.groups.count() == 0 || gemm.out.empty() || gemm.a.rows == 0) return;
    if (state_->grouped->takes(gemm)) {
      state_->grouped->launch(native(), state_->tickets, gemm);
      note_launch();
      return;
    }
    detail::for_each_group(gemm, gemm.groups.read_offsets(*this),
                           [&, this](const Gemm& one) { multiply(one, gemm.scale); });
  }

  void fp8_gemm(const detail::Fp8Gemm& gemm) {
    detail::check_gemm(gemm);
    if (gemm.out.empty()) return;
    detail::select_device(state_->device);
    detail::require(state_->cublas && state_->cublas->multiply(gemm),
                    "cuBLASLt has no fp8 kernel for a product of ", gemm.out.rows, "x", gemm.a.width(),
                    " by ", gemm.a.width(), "x", gemm.out.cols, " on this GPU");
    note_launch();
  }

  /// Takes up to 2.5 million keys. It is a template so that only callers compile CUB's kernels.
  template <class Key = Token>
  void sort(DeviceView<const Token> keys, DeviceView<Token> sorted, DeviceView<Token> order) {
    detail::require(state_->workspace != nullptr, "sort: only a compute stream sorts");
    const Scratch scratch({state_->workspace.get(), detail::CudaStreamState::workspace_bytes});
    detail::radix_sort<Key>(native(), scratch, keys, sorted, order);
    note_launch();
  }

  static constexpr bool has_fused_kernels = true;

  /// Queues the kernel for a call. core/fused_kernel.hpp says when an op may do so.
  template <class Call>
  void run_fused(const Call& call) {
    detail::launch_fused(native(), call);
    note_launch();
  }

  /// Waits for a few numbers. A kernel writes them to the host, as a copy would queue behind whatever long
  /// download another stream has begun.
  void read_back(HostView<Token> to, DeviceView<const Token> from) {
    if (state_->mailbox_size < from.size) {
      void* memory = nullptr;
      detail::select_device(state_->device);
      detail::check_cuda(cudaMallocHost(&memory, static_cast<std::size_t>(from.bytes())), "cudaMallocHost");
      state_->mailbox.reset(static_cast<std::byte*>(memory));
      state_->mailbox_size = from.size;
    }
    auto* const mailbox = reinterpret_cast<Token*>(state_->mailbox.get());
    for_each(from.size, detail::CopyTokens{mailbox, from.data});
    synchronize();
    std::copy_n(mailbox, detail::lesser(from.size, to.size), to.data);
  }

  [[nodiscard]] KernelChoices kernel_choices() const { return state_->choices; }

  bool fuses(const FusedAttentionCall& call) {
    detail::select_device(state_->device);
    return state_->attention && state_->attention->fuses(call);
  }

  void fused_attention(const FusedAttentionCall& call) {
    if (!state_->attention) throw InvalidArgument("fused_attention: this stream has no fused kernels");
    detail::select_device(state_->device);
    state_->attention->run(call);
    note_launch();
  }

  /// Whether a fused call's `log_sums` are [token, head], and not [sample, head, token].
  [[nodiscard]] bool orders_log_sums_by_token(const FusedAttentionCall& call) const {
    return state_->attention && state_->attention->is_ragged(call);
  }

  /// The caller's thread calls `observer` after each kernel or copy that it has queued.
  void observe_launches(std::function<void()> observer) { state_->observer = std::move(observer); }

  /// core/graph.hpp describes this function and the next two. The observer must record no event meanwhile.
  std::optional<Graph> record_graph(const std::function<void()>& queue_work) const {
    return detail::try_capture_graph(native(), queue_work);
  }

  void launch(const Graph& graph) {
    detail::check_cuda(cudaGraphLaunch(graph.get(), native()), "cudaGraphLaunch");
    note_launch();
  }

  [[nodiscard]] Index event_calls() const { return state_->event_calls; }

  void record(CudaEvent& event) {
    ++state_->event_calls;
    detail::check_cuda(cudaEventRecord(event.native(), native()), "cudaEventRecord");
  }

  void wait(const CudaEvent& event) {
    ++state_->event_calls;
    cudaEvent_t point = event.native();  // First, as it may select another device.
    detail::check_cuda(cudaStreamWaitEvent(native(), point), "cudaStreamWaitEvent");
  }

  /// Sleeps until all queued work has run.
  void synchronize() {
    record(state_->end);
    state_->end.synchronize();
  }

  /// Ends the stream's NVTX range and starts another.
  void label(const char* name, Index number) {
    if (state_->range) nvtxRangeEnd(*state_->range);
    state_->range = nvtxRangeStartA((std::string(name) + ' ' + std::to_string(number)).c_str());
  }

  /// CUDA's own handle, for other libraries' kernels. Its device becomes the calling thread's current one.
  [[nodiscard]] cudaStream_t native() const {
    detail::select_device(state_->device);
    return state_->stream.get();
  }

 private:
  void note_launch() const {
    if (state_->observer) state_->observer();
  }

  /// `scale` multiplies a b.
  void multiply(const Gemm& gemm, float scale) {
    if (!state_->cublas) throw InvalidArgument("gemm: only a compute stream multiplies matrices");
    if (gemm.out.empty() || gemm.batch == 0) return;
    if (const auto parts = detail::aligned_parts(gemm)) {
      for (const Gemm& part : *parts) multiply(part, scale);
      return;
    }
    detail::select_device(state_->device);
    if (state_->cublas->multiply({gemm, scale})) {
      note_launch();
      return;
    }
    if (detail::gemm_flops(gemm) > 1e9 && !std::exchange(state_->warned_of_plain_gemm, true)) {
      detail::warn(detail::concat("cuBLASLt has no kernel for a product of ", gemm.out.rows, "x",
                                  gemm.a.width(), " by ", gemm.a.width(), "x", gemm.out.cols,
                                  ", so it runs slowly; widths that are multiples of 8 avoid this"));
    }
    for_each(gemm.batch * gemm.out.rows * gemm.out.cols, detail::PlainGemm{gemm, scale});
  }

  std::unique_ptr<detail::CudaStreamState> state_;
};

static_assert(detail::BackendStream<CudaStream, CudaEvent> && FusesAttention<CudaStream> &&
              detail::RecordsGraphs<CudaStream>);

}  // namespace megatrain
