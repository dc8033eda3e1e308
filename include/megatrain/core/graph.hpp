// Graphs, which a backend may offer: work that is recorded once, and then queued with a single call.
#pragma once

#include <concepts>
#include <functional>
#include <optional>

#include "megatrain/core/types.hpp"

namespace megatrain::detail {

// clang-format off

/// A stream that records graphs. Launching a small kernel costs the host more than it costs the device to run
/// it, and a graph's kernels cost the host nothing.
///
/// - `record_graph(queue_work)` calls that function, and returns what it has queued as a graph. None of the
///   work runs. The result is empty if the device cannot make a graph of it.
/// - `launch(graph)` queues that work, with the same arguments and addresses. The graph may then be destroyed.
/// - `event_calls()` counts the calls of `record`, `wait` and `synchronize`. A graph can have none of these,
///   so work may be recorded only if queueing it leaves the count as it is.
template <class S>
concept RecordsGraphs =
    requires(S stream, const std::function<void()> queue_work) {
      { stream.record_graph(queue_work) } -> std::same_as<std::optional<typename S::Graph>>; } &&
    requires(S stream, const typename S::Graph graph) { stream.launch(graph); } &&
    requires(const S stream) { { stream.event_calls() } -> std::same_as<Index>; };
// clang-format on

}  // namespace megatrain::detail
