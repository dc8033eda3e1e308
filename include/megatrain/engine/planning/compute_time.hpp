// Turns the work that a dry run of a layer has counted into seconds on a given machine.
//
// Each kind of work has a rate of its own, and the kinds are taken not to overlap. One call of a layer takes
//
//   (C1)  kernels  = FLOPs of matrix multiplications / their rate in bf16, fp32 or fp8
//                  + a * FLOPs of attention / its rate, forward or backward
//                  + (bytes of all other kernels + e * bytes of matrix multiplications) / memory bandwidth
//   (C2)  launches = number of launches * seconds a launch
//
// The dry run attends over whole sequences. Packed samples are shorter, which the factor `a` corrects for:
//
//   (C3)  a = (tokens in the sample of an average token + the cost of padding, in tokens) / sequence length
//
// The factor `e` is `exposed_matmul_bytes`, or 0 for a layer's second stage.
#pragma once

#include <algorithm>

#include "megatrain/engine/planning/machine.hpp"
#include "megatrain/engine/step/workload.hpp"

namespace megatrain::detail {

/// How often a wave calls a layer.
struct CallsInWave {
  double count = 1;  ///< Each call launches all of the layer's kernels, however few tokens it has.
  double full = 1;   ///< The calls' tokens, in units of a full call. The last call may be partly empty.
};

/// Predicts the seconds that layers compute. The machine must outlive this object.
class ComputeTime {
 public:
  ComputeTime(const Workload& workload, const Machine& machine, const BatchMakeup& makeup)
      : machine_(&machine),
        matmul_flops_(workload.groups.type() == DType::bf16 ? machine.bf16_flops : machine.fp32_flops),
        attention_factor_(attention_factor(machine, makeup, static_cast<double>(workload.options.seq_len))) {}

  /// Returns the seconds of a whole layer, or of the first stage of a layer that has two.
  [[nodiscard]] double layer_seconds(const Work& work, CallsInWave calls) const {
    return calls.full * kernel_seconds(work, exposed_matmul_bytes) + launch_seconds(work, calls);
  }

  /// Returns the seconds of a layer's second stage, which runs its experts. The bytes of their matrix
  /// multiplications are left out here, because tile_times.hpp charges them segment by segment.
  [[nodiscard]] double second_stage_seconds(const Work& work, CallsInWave calls) const {
    return calls.full * kernel_seconds(work, 0) + launch_seconds(work, calls);
  }

 private:
  /// A matrix multiplication hides most of its memory traffic behind its arithmetic, but not the traffic at
  /// its start and its end. This share of its bytes adds to its time. The value is an empirical estimate.
  static constexpr double exposed_matmul_bytes = 0.4;

  /// Padded attention copies samples into rows and back. This is the bytes that those copies move for a
  /// token, divided by the FLOPs that one more token of context costs it. The value is an estimate.
  static constexpr double padding_bytes_per_context_flop = 13;

  /// An average token lies in a sample of about this many times the mean length. Long samples hold more of
  /// the tokens, and samples of uneven length fill the kernels' blocks less well. The value is an estimate.
  static constexpr double context_per_mean_length = 2;

  /// Computes formula (C3).
  static double attention_factor(const Machine& machine, const BatchMakeup& makeup, double sequence_length) {
    const bool is_packed = makeup.sample_length > 0 && makeup.sample_length < sequence_length;
    if (!is_packed) return 1;
    const double context_tokens = std::min(context_per_mean_length * makeup.sample_length, sequence_length);
    const double padding_tokens =
        machine.kernels.padded_attention
            ? padding_bytes_per_context_flop * machine.attention_forward_flops / machine.memory_bandwidth
            : 0;
    return (context_tokens + padding_tokens) / sequence_length;
  }

  /// Computes formula (C1), with `exposed` as its `e`.
  [[nodiscard]] double kernel_seconds(const Work& work, double exposed) const {
    const double matmuls = work.gemm_flops / matmul_flops_;
    // A card without fp8 has a rate of 0 for it.
    const double fp8_matmuls = work.fp8_flops > 0 ? work.fp8_flops / machine_->fp8_flops : 0;
    const double attention = work.attention_forward_flops / machine_->attention_forward_flops +
                             work.attention_backward_flops / machine_->attention_backward_flops;
    const double memory = (work.bytes + exposed * work.gemm_bytes) / machine_->memory_bandwidth;
    return matmuls + fp8_matmuls + attention_factor_ * attention + memory;
  }

  /// Computes formula (C2), for all calls of a wave.
  [[nodiscard]] double launch_seconds(const Work& work, CallsInWave calls) const {
    return calls.count * work.launches * machine_->launch_seconds;
  }

  const Machine* machine_;
  double matmul_flops_;
  double attention_factor_;
};

}  // namespace megatrain::detail
