// Fused attention on cuDNN. This is the library's one compiled file: cudnn-frontend takes half a minute to
// compile, and needs no nvcc.
#include "megatrain/cuda/cudnn_attention.hpp"

#ifndef CUDNN_FRONTEND_SKIP_JSON_LIB
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#endif
#include <cudnn_frontend.h>

#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <unordered_map>

#include "megatrain/core/attention.hpp"
#include "megatrain/cuda/runtime.hpp"

namespace megatrain::detail {
namespace {

namespace fe = cudnn_frontend;
using Graph = fe::graph::Graph;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

/// The numbers by which a graph's tensors meet their memory.
// clang-format off
enum Id : std::uint8_t {
  q = 1, k, v, out, log_sums, q_grad, k_grad, v_grad, out_grad,
  q_lengths, kv_lengths, q_starts, k_starts, v_starts, out_starts, log_sums_starts,
};
// clang-format on

void check_cudnn(cudnnStatus_t status, const char* call) {
  require<DeviceError>(status == CUDNN_STATUS_SUCCESS, call, " failed: ", cudnnGetErrorString(status));
}

/// Describes a problem to cuDNN, whose dimensions are always (sample, head, token, element).
class GraphWriter {
 public:
  GraphWriter(Graph& graph, const AttentionProblem& problem) : graph_(&graph), p_(problem) {
    graph.set_io_data_type(fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    if (!p_.has_lengths()) return;
    for (const Id id : {q_lengths, kv_lengths}) tables_[id] = table(id, p_.samples, fe::DataType_t::INT32);
    if (!p_.ragged()) return;
    for (const Id id : {q_starts, k_starts, v_starts, out_starts, log_sums_starts}) {
      tables_[id] = table(id, p_.samples + 1, fe::DataType_t::INT64);
    }
  }

  void write_forward() {
    auto options = masked<fe::graph::SDPA_attributes>();
    options.set_generate_stats(true);
    const auto [result, statistics] = graph_->sdpa(input(q), input(k), input(v), options);
    describe(result, out)->set_output(true);
    describe(statistics, log_sums)->set_output(true);
  }

  void write_backward(bool deterministic) {
    auto options = masked<fe::graph::SDPA_backward_attributes>();
    options.set_deterministic_algorithm(deterministic);
    if (p_.ragged()) {
      // Without these, the workspace is that of samples which all have the greatest length.
      options.set_max_total_seq_len_q(p_.ragged_tokens).set_max_total_seq_len_kv(p_.ragged_tokens);
    }
    const auto [dq, dk, dv] = graph_->sdpa_backward(input(q), input(k), input(v), input(out), input(out_grad),
                                                    input(log_sums), options);
    describe(dq, q_grad)->set_output(true);
    describe(dk, k_grad)->set_output(true);
    describe(dv, v_grad)->set_output(true);
  }

 private:
  template <class Options>
  Options masked() {
    Options options;
    options.set_name("attention").set_attn_scale(p_.scale);
    if (p_.causal)
      options.set_diagonal_alignment(fe::DiagonalAlignment_t::TOP_LEFT).set_diagonal_band_right_bound(0);
    // cuDNN's left bound counts the token itself, as our window does.
    if (p_.window > 0) options.set_diagonal_band_left_bound(static_cast<int>(p_.window));
    if (p_.has_lengths()) {
      options.set_padding_mask(true).set_seq_len_q(tables_[q_lengths]).set_seq_len_kv(tables_[kv_lengths]);
    }
    return options;
  }

  Tensor new_tensor(Id id) {
    return graph_->tensor(fe::graph::Tensor_attributes().set_name(concat("t", +id)));
  }
  Tensor input(Id id) { return describe(new_tensor(id), id); }

  Tensor table(Id id, Index size, fe::DataType_t type) {
    const Tensor tensor = new_tensor(id);
    tensor->set_uid(id).set_dim({size, 1, 1, 1}).set_stride({1, 1, 1, 1}).set_data_type(type);
    return tensor;
  }

  Tensor describe(const Tensor& tensor, Id id) {
    const auto by_token = [&](Index heads, Index size, Index stride, Id starts) {
      tensor->set_dim({p_.samples, heads, p_.length, size}).set_stride({p_.length * stride, size, stride, 1});
      if (p_.ragged()) tensor->set_ragged_offset(tables_[starts]);
    };
    tensor->set_uid(id).set_data_type(id == log_sums ? fe::DataType_t::FLOAT : fe::DataType_t::BFLOAT16);
    if (id == q || id == q_grad) by_token(p_.heads, p_.head_size, p_.q_stride, q_starts);
    if (id == k || id == k_grad) by_token(p_.kv_heads, p_.head_size, p_.k_stride, k_starts);
    if (id == v || id == v_grad) by_token(p_.kv_heads, p_.value_size, p_.v_stride, v_starts);
    if (id == out || id == out_grad) by_token(p_.heads, p_.value_size, p_.out_stride, out_starts);
    if (id == log_sums) {
      by_token(p_.heads, 1, p_.heads, log_sums_starts);
      if (!p_.ragged()) tensor->set_stride({p_.heads * p_.length, p_.length, 1, 1});
    }
    return tensor;
  }

  Graph* graph_;
  AttentionProblem p_;
  std::map<Id, Tensor> tables_;
};

class CudnnAttention final : public AttentionKernels {
 public:
  CudnnAttention(cudaStream_t stream, bool deterministic) : deterministic_(deterministic) {
    cudnnHandle_t handle = nullptr;
    check_cudnn(cudnnCreate(&handle), "cudnnCreate");
    handle_.reset(handle);
    check_cudnn(cudnnSetStream(handle, stream), "cudnnSetStream");
  }

  AttentionSupport prepare(const AttentionProblem& problem) override { return kernel(problem).support; }

  void run(const AttentionProblem& problem, const AttentionBuffers& b) override {
    std::unordered_map<std::int64_t, void*> memory;
    const auto bind = [&memory](std::initializer_list<std::pair<Id, const void*>> tensors) {
      for (const auto& [id, data] : tensors) memory[id] = const_cast<void*>(data);
    };
    bind({{q, b.q}, {k, b.k}, {v, b.v}, {out, b.out}, {log_sums, b.log_sums}});
    if (problem.backward) {
      bind({{q_grad, b.q_grad}, {k_grad, b.k_grad}, {v_grad, b.v_grad}, {out_grad, b.out_grad}});
    }
    if (problem.has_lengths()) bind({{q_lengths, b.lengths}, {kv_lengths, b.lengths}});
    if (problem.ragged()) {
      const RaggedTables& t = b.tables;
      bind({{log_sums_starts, t.log_sums}});
      bind({{q_starts, t.q}, {k_starts, t.k}, {v_starts, t.v}, {out_starts, t.out}});
    }
    auto status = kernel(problem).graph->execute(handle_.get(), memory, b.workspace);
    require<DeviceError>(status.is_good(), "cuDNN's attention failed: ", status.get_message());
  }

 private:
  struct Kernel {
    std::shared_ptr<Graph> graph = std::make_shared<Graph>();
    AttentionSupport support;
  };

  const Kernel& kernel(const AttentionProblem& problem) {
    const auto known = kernels_.find(problem);
    return known != kernels_.end() ? known->second : kernels_.emplace(problem, build(problem)).first->second;
  }

  [[nodiscard]] Kernel build(const AttentionProblem& problem) const {
    Kernel built;
    const auto refuse = [&built](const std::string& reason) {
      built.support.refusal = concat("cuDNN ", cudnnGetVersion(), " says: ", reason);
      forget_cuda_error();
    };
    try {
      GraphWriter writer(*built.graph, problem);
      if (problem.backward) {
        writer.write_backward(deterministic_);
      } else {
        writer.write_forward();
      }
      auto status = built.graph->build(handle_.get(), {fe::HeurMode_t::A});
      if (status.is_good()) status = built.graph->get_workspace_size(built.support.workspace_bytes);
      if (status.is_bad()) refuse(status.get_message());
    } catch (const std::exception& error) {  // The frontend reports some refusals this way.
      refuse(error.what());
    }
    return built;
  }

  bool deterministic_;
  Owned<cudnnHandle_t, cudnnDestroy> handle_;
  std::map<AttentionProblem, Kernel> kernels_;
};

}  // namespace

std::unique_ptr<AttentionKernels> make_cudnn_attention(cudaStream_t stream, bool deterministic) {
  return std::make_unique<CudnnAttention>(stream, deterministic);
}

Index loaded_cudnn_version() { return static_cast<Index>(cudnnGetVersion()); }

}  // namespace megatrain::detail
