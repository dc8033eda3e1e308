// Brings several ranks to one plan. They first agree on one machine, which has the least memory that any of
// them has. Rank 0 then makes the plan, and the others check that it fits them too.
//
// All ranks call each function of this file together, and wait for each other in it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <vector>

#include "megatrain/core/clock.hpp"
#include "megatrain/core/collective.hpp"
#include "megatrain/engine/planning/plan_workload.hpp"
#include "megatrain/memory/device_arena.hpp"

namespace megatrain {
namespace detail {

/// Returns the bytes a second that a rank receives while all gather an array of about `bytes`.
template <Backend B>
double measure_peers(B& backend, const AnyCollective<typename B::Stream>& collective, Index bytes) {
  DeviceArena<B> arena(backend, bytes);
  const auto memory = arena.template allocate<std::byte>("probe", bytes);
  constexpr Index alignment = Ledger<Space::device>::alignment;
  const Index shard_bytes = bytes / collective.size() / alignment * alignment;
  const Shares shards = Shares::even(shard_bytes * collective.size(), collective.size());

  auto stream = backend.make_stream(StreamKind::transfer);
  const auto gather = [&] {
    collective.all_gather(stream, memory.first(shards.whole()), shards, 1);
    stream.synchronize();
  };
  gather();  // The first one sets up the links, so it is not timed.
  const double begin = now();
  gather();
  return static_cast<double>(shards.whole() - shard_bytes) / (now() - begin);
}

/// Returns the plan of rank 0, on all ranks.
inline Plan broadcast_plan(Ranks& ranks, const Plan& own) {
  const std::vector<Index> own_numbers{own.micro_batch, own.waves,         own.ring_depth,
                                       own.holds,       own.segment_slots, own.ample_scratch};
  const std::vector<Index> numbers = ranks.exchange(own_numbers).front();
  return {.micro_batch = numbers[0],
          .waves = numbers[1],
          .ring_depth = static_cast<int>(numbers[2]),
          .tiles = ranks.exchange(own.tiles).front(),
          .holds = numbers[3] != 0,
          .segment_slots = static_cast<int>(numbers[4]),
          .ample_scratch = numbers[5] != 0};
}

/// Returns the choices that leave no plan for generating but that of rank 0, on all ranks.
inline GenerationChoices broadcast_generation_plan(Ranks& ranks, const GenerationPlan& own) {
  const std::vector<Index> own_numbers{own.shape.sequences, own.shape.pass_tokens, own.shape.cache_tokens,
                                       own.ring_depth,      own.segment_slots,     own.graphs};
  const std::vector<Index> numbers = ranks.exchange(own_numbers).front();
  return {.sequences = numbers[0],
          .pass_tokens = numbers[1],
          .cache_tokens = numbers[2],
          .segments = ranks.exchange(own.segments).front(),
          .ring_depth = static_cast<int>(numbers[3]),
          .segment_slots = static_cast<int>(numbers[4]),
          .graphs = numbers[5] != 0};
}

/// Returns this rank's forecast of the common plan. Throws OutOfMemory on all ranks unless it fits each.
inline Forecast agree_on_plan(Ranks& ranks, const Workload& workload, const Machine& machine) {
  Forecast forecast;
  const auto plan_or_throw = [&](const Workload& planned) {
    forecast = plan_workload(planned, machine);
    require<OutOfMemory>(forecast.fits, forecast.problem);
  };

  // 1. Rank 0 searches.
  ranks.together([&] {
    if (ranks.rank() == 0) plan_or_throw(workload);
  });

  // 2. The others size its plan for themselves, since another card may need more scratch memory for it.
  Workload with_plan = workload;
  with_plan.options.plan = broadcast_plan(ranks, forecast.plan);
  if (std::optional<GenerationOptions>& generation = with_plan.options.generation) {
    const GenerationPlan own = forecast.generation.value_or(GenerationForecast{}).plan;
    generation->choices = broadcast_generation_plan(ranks, own);
  }
  ranks.together([&] {
    if (ranks.rank() > 0) plan_or_throw(with_plan);
  });
  return forecast;
}

/// Makes `machine` one of several, with the least memory that any rank has. Returns whether all ranks have
/// measured their rates.
inline bool agree_on_machine(Ranks& ranks, Machine& machine) {
  struct Report {
    Index gpu_bytes = 0;
    Index host_bytes = 0;
    Index disk_bytes = 0;
    Index ranks_on_host = 0;
    Index measured = 0;
  };
  const Report own{.gpu_bytes = machine.gpu_bytes,
                   .host_bytes = machine.host_bytes,
                   .disk_bytes = machine.disk_bytes,
                   .ranks_on_host = count(ranks.neighbours()),
                   .measured = machine.measured ? 1 : 0};
  machine.gpus = ranks.size();
  bool all_measured = true;
  for (const std::vector<Report>& message : ranks.exchange(std::vector<Report>{own})) {
    const Report& other = message.front();
    machine.gpu_bytes = std::min(machine.gpu_bytes, other.gpu_bytes);
    machine.host_bytes = std::min(machine.host_bytes, other.host_bytes);
    machine.disk_bytes = std::min(machine.disk_bytes, other.disk_bytes);
    machine.gpus_per_host = std::max(machine.gpus_per_host, static_cast<int>(other.ranks_on_host));
    all_measured = all_measured && other.measured != 0;
  }
  return all_measured;
}

}  // namespace detail

/// Returns `machine` as one of several ranks, with the least memory that any of them has. All ranks call this
/// before they allocate, each with its own machine. If all have measured their rates, they also measure the
/// links between them, unless `peer_bandwidth` is set.
template <Backend B>
Machine join_machines(B& backend, const AnyCollective<typename B::Stream>& collective, Machine machine) {
  Ranks* const ranks = collective.others();
  if (ranks == nullptr) return machine;
  constexpr Index gathered_bytes = 128 * MiB;
  const bool all_measured = detail::agree_on_machine(*ranks, machine);
  if (all_measured && machine.peer_bandwidth == 0)
    machine.peer_bandwidth = detail::measure_peers(backend, collective, gathered_bytes);
  return machine;
}

}  // namespace megatrain
