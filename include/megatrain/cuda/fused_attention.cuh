// Turns an attention call into launches of a library's fused kernels.
//
// The library compiles a kernel for each number of samples, and packing gives every micro-batch another. So
// packed samples run in groups of one size, the last filled up with empty samples, and a run meets no new
// shape after its first step. A tower's row also varies in length, and so has a few shapes: two for each
// doubling of its length.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "megatrain/core/backend.hpp"
#include "megatrain/core/pack.hpp"
#include "megatrain/core/scratch.hpp"
#include "megatrain/cuda/attention_kernels.hpp"
#include "megatrain/cuda/launch.cuh"

namespace megatrain::detail {

/// What the streams of one backend did with their attention calls.
struct AttentionLog {
  std::atomic<Index> fused = 0;
  std::atomic<Index> declined = 0;
  std::atomic<bool> warned = false;
  mutable std::mutex mutex;
  std::string first_refusal;
};

/// Entry `i` of the tables for the group of samples that begins with `first`.
struct FillRaggedTables {
  AttentionProblem problem;
  RaggedTables tables;
  Sequences sequences;
  Index first;

  /// Samples beyond the last start at its end. Rows that are not packed need no table of starts.
  [[nodiscard]] __device__ Index start_of(Index sample) const {
    const Index samples = sequences.starts.size - 1;
    return samples > sequences.count ? sequences.device_starts[lesser(sample, samples)]
                                     : lesser(sample, sequences.count) * sequences.length;
  }

  __device__ void operator()(Index i) const {
    const Index start = start_of(first + i);
    if (i < problem.samples) tables.lengths[i] = static_cast<Token>(start_of(first + i + 1) - start);
    tables.q[i] = start * problem.q_stride;
    tables.k[i] = start * problem.k_stride;
    tables.v[i] = start * problem.v_stride;
    tables.out[i] = start * problem.out_stride;
    tables.log_sums[i] = start * problem.heads;
  }
};

struct CopyPacks {
  Matrix<bf16> to;
  Matrix<bf16> from;

  MEGATRAIN_HOST_DEVICE void operator()(Index row, Index col) const {
    write_pack(&to(row, col), pack_size, read_pack<pack_size>(&from(row, col), pack_size));
  }
};

/// Whether keys, values and their gradients pass through copies without gaps between the rows. For ragged
/// samples cuDNN keeps a gradient for each query head that shares a key, gaps included: five times the memory
/// in Qwen2.5-7B, where the keys lie beside the queries.
inline bool stages_keys(const AttentionProblem& p) {
  return p.ragged() && p.backward && p.kv_heads < p.heads;
}

/// A group of ragged samples has so many for each sample of the greatest length that the rows could have.
inline Index samples_per_length(const AttentionProblem& p, KernelChoices choices) {
  if (!p.backward) return 8;
  // The deterministic backward pass keeps length x length scores for each sample of a group.
  if (choices.deterministic) return 1;
  // For other heads than these, such as a tower's of 72, cudnn-frontend ignores the bound on all tokens. Its
  // fp32 gradients then have the greatest length for each sample.
  return p.head_size % 16 == 0 && p.value_size % 16 == 0 ? 8 : 2;
}

inline AttentionProblem attention_problem(const FusedAttentionCall& call, bool backward,
                                          const DeviceInfo& device) {
  const AttentionShape& shape = call.shape;
  const Sequences& sequences = call.sequences;
  AttentionProblem p{.backward = backward,
                     .causal = shape.mask != AttentionMask::none,
                     .padded = !call.row_lengths.empty(),
                     .heads = shape.heads,
                     .kv_heads = shape.kv_heads,
                     .head_size = shape.head_size,
                     .value_size = shape.value_head_size(),
                     .window = shape.window < sequences.length ? shape.window : 0,
                     .samples = sequences.count,
                     .length = sequences.length,
                     .q_stride = call.q.stride,
                     .k_stride = call.k.stride,
                     .v_stride = call.v.stride,
                     .out_stride = call.out.stride,
                     .scale = shape.scale()};
  if (p.padded) return p;

  // A single image takes the kernel of packed ones, which serves all lengths.
  const bool as_packed = sequences.packed() || !p.causal;
  // Rows of an uneven length count as ragged where the chip allows: one kernel then serves 128 lengths.
  const Index row_length = fused_row_length(shape, sequences);
  if (!as_packed && (row_length == sequences.length || avoids_ragged_kernels(shape, device.kernels)))
    return p;
  p.length = row_length;
  p.ragged_tokens = sequences.count * row_length;
  if (stages_keys(p)) {
    p.k_stride = shape.kv_width();
    p.v_stride = shape.value_width();
  }
  if (!as_packed) return p;

  // Every sample gets thread blocks for the bound on the length, so long rows have a few bounds to choose
  // from.
  Index bound = 2048;
  for (Index i = 0; i < sequences.samples(); ++i) {
    while (bound < sequences.starts[i + 1] - sequences.starts[i]) bound *= 4;
  }
  p.length = lesser(bound, fused_sample_length(shape, sequences));
  if (p.window >= p.length) p.window = 0;
  p.samples = lesser<Index>(samples_per_length(p, device.kernels) * (p.ragged_tokens / p.length), 1024);
  return p;
}

class FusedAttention {
 public:
  FusedAttention(cudaStream_t stream, std::unique_ptr<AttentionKernels> kernels, DeviceInfo device,
                 AttentionLog& log)
      : stream_(stream), kernels_(std::move(kernels)), device_(std::move(device)), log_(&log) {}

  /// Asks for both passes, since the backward one reads what only a fused forward pass writes.
  bool fuses(const FusedAttentionCall& call) {
    const bool fused = well_formed(call) && supported(call, false) && supported(call, true);
    if (!fused) ++log_->declined;
    return fused;
  }

  [[nodiscard]] bool is_ragged(const FusedAttentionCall& call) const {
    return attention_problem(call, false, device_).ragged();
  }

  void run(const FusedAttentionCall& call) {
    const AttentionProblem problem = attention_problem(call, !call.out_grad.empty(), device_);
    require(well_formed(call) && supported(call, problem.backward),
            "fused_attention: no kernel takes this call; ask `fuses` first");
    AttentionBuffers buffers{call.q.data,      call.k.data,      call.v.data,
                             call.out.data,    call.log_sums,    call.q_grad.data,
                             call.k_grad.data, call.v_grad.data, call.out_grad.data};
    Scratch scratch(call.workspace);
    const Extras extras = take_extras(scratch, call, problem);
    buffers.tables = extras.tables;
    buffers.lengths = problem.padded ? call.row_lengths.data : extras.tables.lengths;
    buffers.workspace = call.workspace.data + scratch.used_bytes();
    if (stages_keys(problem)) {
      copy_rows(extras.k, matrix_of<bf16>(call.k));
      copy_rows(extras.v, matrix_of<bf16>(call.v));
      buffers.k = extras.k.data;
      buffers.v = extras.v.data;
      buffers.k_grad = extras.k_grad.data;
      buffers.v_grad = extras.v_grad.data;
    }
    run_groups(problem, buffers, call.sequences);
    if (stages_keys(problem)) {
      copy_rows(matrix_of<bf16>(call.k_grad), extras.k_grad);
      copy_rows(matrix_of<bf16>(call.v_grad), extras.v_grad);
    }
    ++log_->fused;
  }

 private:
  /// What lies in the workspace ahead of the library's share.
  struct Extras {
    RaggedTables tables;
    Matrix<bf16> k;
    Matrix<bf16> v;
    Matrix<bf16> k_grad;
    Matrix<bf16> v_grad;
  };

  static Extras take_extras(Scratch& scratch, const FusedAttentionCall& call, const AttentionProblem& p) {
    Extras extras{};
    if (!p.ragged()) return extras;
    RaggedTables& t = extras.tables;
    t.lengths = scratch.vector<std::int32_t>(p.samples).data;
    for (Index** table : {&t.q, &t.k, &t.v, &t.out, &t.log_sums}) {
      *table = scratch.vector<Index>(p.samples + 1).data;
    }
    if (!stages_keys(p)) return extras;
    const Index tokens = call.sequences.tokens();
    extras.k = scratch.matrix<bf16>(tokens, call.shape.kv_width());
    extras.v = scratch.matrix<bf16>(tokens, call.shape.value_width());
    extras.k_grad = scratch.matrix<bf16>(tokens, call.shape.kv_width());
    extras.v_grad = scratch.matrix<bf16>(tokens, call.shape.value_width());
    return extras;
  }

  /// What any library asks for. A call that fails this is a toy, and needs no warning.
  static bool well_formed(const FusedAttentionCall& call) {
    const auto aligned = [](const void* data) { return reinterpret_cast<std::uintptr_t>(data) % 16 == 0; };
    for (const Operand& m : {call.q, call.k, call.v, call.out}) {
      if (m.type != DType::bf16 || !aligned(m.data) || m.stride % pack_size != 0) return false;
    }
    const AttentionShape& shape = call.shape;
    return aligned(call.log_sums) && shape.head_size % pack_size == 0 && shape.value_size % pack_size == 0 &&
           shape.widest_size() <= AttentionShape::widest_fused_head && call.sequences.tokens() > 0;
  }

  bool supported(const FusedAttentionCall& call, bool backward) {
    const AttentionProblem problem = attention_problem(call, backward, device_);
    AttentionSupport support = kernels_->prepare(problem);
    Scratch measure({call.workspace.data, Index{1} << 48U});
    take_extras(measure, call, problem);
    const Index bytes = measure.used_bytes() + support.workspace_bytes;
    if (support.refusal.empty() && bytes <= call.workspace.size) return true;
    if (support.refusal.empty()) {
      support.refusal = concat("it needs ", format_bytes(bytes), " of workspace, and ",
                               format_bytes(call.workspace.size), " are set aside");
    }
    if (!log_->warned.exchange(true)) {
      const std::scoped_lock lock(log_->mutex);
      log_->first_refusal = concat("there is no fused ", backward ? "backward" : "forward", " pass for ",
                                   problem.ragged() ? "packed " : "", "rows of ", call.sequences.length,
                                   " tokens with ", problem.heads, " heads of ", problem.head_size,
                                   " and values of ", problem.value_size, ": ", support.refusal);
      warn("attention runs tiled, which is slower: " + log_->first_refusal);
    }
    return false;
  }

  void run_groups(const AttentionProblem& p, const AttentionBuffers& buffers, const Sequences& sequences) {
    if (!p.ragged()) {
      kernels_->run(p, buffers);
      return;
    }
    require(!sequences.packed() || sequences.device_starts.size == sequences.starts.size,
            "attention: packed samples need their starts on the device too");
    for (Index first = 0; first < greater(sequences.samples(), sequences.count); first += p.samples) {
      launch_for_each(stream_, p.samples + 1, FillRaggedTables{p, buffers.tables, sequences, first});
      kernels_->run(p, buffers);
    }
  }

  void copy_rows(Matrix<bf16> to, Matrix<bf16> from) {
    const Index packs = to.cols / pack_size;
    launch_for_each(stream_, to.rows * packs, PackAt<CopyPacks>{{to, from}, packs});
  }

  cudaStream_t stream_;
  std::unique_ptr<AttentionKernels> kernels_;
  DeviceInfo device_;
  AttentionLog* log_;
};

}  // namespace megatrain::detail
