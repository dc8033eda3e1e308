// The Backend concept: all that the library asks of a device.
#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <type_traits>

#include "megatrain/core/attention.hpp"
#include "megatrain/core/error.hpp"
#include "megatrain/core/gemm.hpp"
#include "megatrain/core/view.hpp"

namespace megatrain {

enum class StreamKind : std::uint8_t {
  compute,   ///< Runs everything, matrix products included.
  transfer,  ///< Runs copies and short kernels, ahead of waiting compute work.
};

struct DeviceMemory {
  Index free = 0;
  Index used = 0;  ///< By this process, the driver's context included.
};

struct DeviceInfo {
  std::string name;
  bool is_gpu = false;
  KernelChoices kernels{};
  int compute_capability = 0;  ///< 90 for Hopper; 0 for the CPU.
  int multiprocessors = 0;
};

namespace detail {

struct NoKernel {
  MEGATRAIN_HOST_DEVICE void operator()(Index /*i*/) const {}
  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& /*team*/, Index /*row*/) const {}
};

}  // namespace detail

/// What ops need of a stream. Every call queues work and returns at once; the work runs in order.
///
/// - `for_each(n, f)` runs `f(i)` for each i below n, in any order.
/// - `for_each_row(rows, cols, f)` runs `f(team, row)` on each member of a team, whose size suits `cols`.
///   A team has `rank()` and `size()`, and `sum(x)` and `max(x)`, which all members call and all get.
/// - `sort(keys, sorted, order)` sorts stably: sorted[i] = keys[order[i]].
template <class S>
concept KernelStream = requires(S stream, void* to, const void* from, Index n, const Gemm& gemm,
                                DeviceView<const Token> keys, DeviceView<Token> out) {
  stream.copy_bytes(to, from, n);
  stream.zero_bytes(to, n);
  stream.for_each(n, detail::NoKernel{});
  stream.for_each_row(n, n, detail::NoKernel{});
  stream.gemm(gemm);
  stream.sort(keys, out, out);
};

/// A point in a stream. Waiting refers to the latest `record` queued before the wait, and to nothing if there
/// was none. A failure of the work before the point is thrown by `synchronize`.
template <class E>
concept BackendEvent = std::movable<E> && requires(const E event) {
  event.synchronize();
  { event.reached() } -> std::same_as<bool>;
  { event.seconds_since(event) } -> std::same_as<double>;
};

/// A stream finishes its work before it is destroyed. `label` names the work that follows, for profilers.
template <class S, class Event>
concept BackendStream = KernelStream<S> && std::movable<S> && requires(S stream, Event event) {
  stream.record(event);
  stream.wait(event);
  stream.synchronize();
  stream.label("name", Index{});
};

/// A device. It must outlive all that is made from it. `allocate` returns zeroed memory aligned to 256 bytes;
/// `pin` prepares host memory for asynchronous copies, and returns false if the system refuses.
template <class B>
concept Backend = BackendEvent<typename B::Event> && BackendStream<typename B::Stream, typename B::Event> &&
                  requires(B backend, void* memory, Index bytes) {
                    { backend.make_stream(StreamKind::compute) } -> std::same_as<typename B::Stream>;
                    { backend.make_event() } -> std::same_as<typename B::Event>;
                    { backend.allocate(bytes) } -> std::same_as<void*>;
                    backend.deallocate(memory, bytes);
                    { backend.pin(memory, bytes) } -> std::same_as<bool>;
                    backend.unpin(memory);
                    { backend.memory() } -> std::same_as<DeviceMemory>;
                    { backend.info() } -> std::same_as<DeviceInfo>;
                  };

/// Queues a copy between any two spaces. Both views must stay valid until it has run.
template <class Stream, class T, Space To, class U, Space From>
  requires std::same_as<T, std::remove_const_t<U>>
void copy(Stream& stream, View<T, To> to, View<U, From> from) {
  detail::require(to.size == from.size, "copy: ", from.size, " elements do not fit a view of ", to.size);
  if (!to.empty()) stream.copy_bytes(to.data, from.data, to.bytes());
}

template <class Stream, class T>
void zero(Stream& stream, DeviceView<T> view) {
  if (!view.empty()) stream.zero_bytes(view.data, view.bytes());
}

}  // namespace megatrain
