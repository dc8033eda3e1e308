// Names the kernel for each call of core/fused_delta_rule.hpp and core/fused_head_walks.hpp. A program
// compiles only those that it calls.
#pragma once

#include "megatrain/cuda/decoding_attention.cuh"
#include "megatrain/cuda/delta/chunk_grads.cuh"
#include "megatrain/cuda/delta/scan.cuh"
#include "megatrain/cuda/delta/solve.cuh"
#include "megatrain/cuda/fused_launch.cuh"
#include "megatrain/cuda/head_walks/conv.cuh"
#include "megatrain/cuda/head_walks/gated_norm.cuh"

namespace megatrain::detail {

template <>
struct FusedBlockFor<fused_delta::SolveChunks> {
  using Type = fused_delta::SolveBlock;
};

template <>
struct FusedBlockFor<fused_delta::ScanForward> {
  using Type = fused_delta::ForwardScanBlock<fused_delta::ScanForward>;
};

template <>
struct FusedBlockFor<fused_delta::ScanAgain> {
  using Type = fused_delta::ForwardScanBlock<fused_delta::ScanAgain>;
};

template <>
struct FusedBlockFor<fused_delta::ScanBackward> {
  using Type = fused_delta::BackwardScanBlock;
};

template <>
struct FusedBlockFor<fused_delta::FindChunkGrads> {
  using Type = fused_delta::ChunkGradsBlock;
};

template <>
struct FusedBlockFor<head_walks::ConvForward> {
  using Type = head_walks::ConvForwardBlock;
};

template <>
struct FusedBlockFor<head_walks::ConvBackward> {
  using Type = head_walks::ConvBackwardBlock;
};

template <>
struct FusedBlockFor<head_walks::GatedNormForward> {
  using Type = head_walks::GatedNormForwardBlock;
};

template <>
struct FusedBlockFor<head_walks::GatedNormBackward> {
  using Type = head_walks::GatedNormBackwardBlock;
};

}  // namespace megatrain::detail
