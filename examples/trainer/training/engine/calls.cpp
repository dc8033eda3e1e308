// The calls that are the same for all backends.
#include "training/engine/calls.hpp"

#include <algorithm>
#include <cstddef>

#include "megatrain/distillation.hpp"
#include "megatrain/io/checkpoints/checkpoint.hpp"
#include "training/team/broadcast.hpp"

namespace command::calls {

void FillWeights::run(megatrain::ParameterStore& store, int threads) const {
  store.fill(weights.values, weights.encoded, threads, {}, weights.progress);
}

void FillTeacherHead::run(megatrain::ParameterStore& store, int threads) const {
  megatrain::fill_teacher_head(store, head.values, threads);
}

void LoadCheckpoint::run(megatrain::ParameterStore& store, int threads) const {
  checkpoint->load(store, threads);
}

void ReadParameters::run(megatrain::ParameterStore& store, int /*threads*/) const {
  store.on_first_rank([&] { reader(store); });
}

Usage GetUsage::total_usage(megatrain::Ranks& ranks, const Usage& own) {
  const std::vector<Usage> by_rank = all_gather(ranks, own);
  Usage total;
  for (const Usage& usage : by_rank) total.gpu_bytes = std::max(total.gpu_bytes, usage.gpu_bytes);
  for (const int rank : ranks.neighbours())
    total.peak_host_bytes += by_rank[static_cast<std::size_t>(rank)].peak_host_bytes;
  return total;
}

}  // namespace command::calls
