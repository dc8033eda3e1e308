// A backend that fails its n-th call, and counts what has not been given back.
#pragma once

#include <atomic>
#include <concepts>
#include <optional>
#include <utility>
#include <vector>

#include "megatrain/core/backend.hpp"
#include "megatrain/cpu/stream.hpp"

namespace megatrain::test {

enum class DeviceCall {
  allocate,  ///< Throws `OutOfMemory`.
  pin,       ///< Is refused. All others throw `DeviceError`.
  make_stream,
  make_event,
  order,  ///< record and wait
  copy,
  kernel,  ///< zero_bytes, for_each, for_each_row, gemm and sort
};

struct DeviceFaultOptions {
  /// The kinds that are counted. Empty means all.
  std::vector<DeviceCall> calls{};
  /// The one that fails, counted from 1 over all threads. With 0 none does.
  Index nth = 1;
  /// A copy or kernel is accepted, and fails when its turn comes on the stream's own thread. A GPU would not
  /// survive that, so there it still fails at the call.
  bool late = false;
};

inline constexpr const char* injected_fault = "an injected fault";

/// It uses no lock, which would order the threads and so hide their races from ThreadSanitizer.
class DeviceFault {
 public:
  /// Starts counting anew. No other thread may be using the backend.
  void set(const DeviceFaultOptions& options) {
    kinds_ = options.calls.empty() ? ~0U : 0;
    for (const DeviceCall call : options.calls) kinds_ |= 1U << static_cast<unsigned>(call);
    nth_ = options.nth;
    late_ = options.late;
    calls_ = 0;
    failed_ = -1;
  }

  [[nodiscard]] bool late() const { return late_; }
  [[nodiscard]] Index calls() const { return calls_; }

  /// The kind of the n-th call, once it has been made.
  [[nodiscard]] std::optional<DeviceCall> failed() const {
    return failed_ < 0 ? std::nullopt : std::optional(static_cast<DeviceCall>(failed_.load()));
  }

  /// Counts a call.
  bool fails(DeviceCall call) {
    if ((kinds_ >> static_cast<unsigned>(call) & 1U) == 0) return false;
    if (calls_.fetch_add(1, std::memory_order_relaxed) + 1 != nth_) return false;
    failed_.store(static_cast<int>(call), std::memory_order_relaxed);
    return true;
  }

  template <class E = DeviceError>
  void check(DeviceCall call) {
    if (fails(call)) throw E(injected_fault);
  }

 private:
  unsigned kinds_ = 0;
  Index nth_ = 0;
  bool late_ = false;
  std::atomic<Index> calls_ = 0;
  std::atomic<int> failed_ = -1;
};

template <class Inner>
class FaultyStream : public Inner {
 public:
  FaultyStream(Inner inner, DeviceFault& fault) : Inner(std::move(inner)), fault_(&fault) {}

  void copy_bytes(void* to, const void* from, Index bytes) {
    if (runs(DeviceCall::copy)) Inner::copy_bytes(to, from, bytes);
  }
  void zero_bytes(void* to, Index bytes) {
    if (runs(DeviceCall::kernel)) Inner::zero_bytes(to, bytes);
  }
  template <class F>
  void for_each(Index n, const F& f) {
    if (runs(DeviceCall::kernel)) Inner::for_each(n, f);
  }
  template <class F>
  void for_each_row(Index rows, Index cols, const F& f) {
    if (runs(DeviceCall::kernel)) Inner::for_each_row(rows, cols, f);
  }
  void gemm(const Gemm& gemm) {
    if (runs(DeviceCall::kernel)) Inner::gemm(gemm);
  }
  void sort(DeviceView<const Token> keys, DeviceView<Token> sorted, DeviceView<Token> order) {
    if (runs(DeviceCall::kernel)) Inner::sort(keys, sorted, order);
  }

  void record(auto& event) {
    fault_->check(DeviceCall::order);
    Inner::record(event);
  }
  void wait(const auto& event) {
    fault_->check(DeviceCall::order);
    Inner::wait(event);
  }

 private:
  bool runs(DeviceCall call) {
    if (!fault_->fails(call)) return true;
    if constexpr (std::derived_from<Inner, CpuStream>) {
      if (fault_->late()) {
        Inner::for_each(1, [](Index /*i*/) { throw DeviceError(injected_fault); });
        return false;
      }
    }
    throw DeviceError(injected_fault);
  }

  DeviceFault* fault_;
};

/// Takes the arguments of `B`, and works as it does until `fault` is set.
template <Backend B>
class FaultyBackend : public B {
 public:
  using Stream = FaultyStream<typename B::Stream>;
  using B::B;

  DeviceFault fault;

  [[nodiscard]] Index held_bytes() const { return bytes_; }
  [[nodiscard]] Index held_pins() const { return pins_; }

  Stream make_stream(StreamKind kind) {
    fault.check(DeviceCall::make_stream);
    return {B::make_stream(kind), fault};
  }

  typename B::Event make_event() {
    fault.check(DeviceCall::make_event);
    return B::make_event();
  }

  void* allocate(Index bytes) {
    fault.check<OutOfMemory>(DeviceCall::allocate);
    void* block = B::allocate(bytes);
    bytes_ += bytes;
    return block;
  }

  void deallocate(void* block, Index bytes) noexcept {
    B::deallocate(block, bytes);
    bytes_ -= bytes;
  }

  bool pin(void* memory, Index bytes) {
    if (fault.fails(DeviceCall::pin) || !B::pin(memory, bytes)) return false;
    ++pins_;
    return true;
  }

  void unpin(void* memory) noexcept {
    B::unpin(memory);
    --pins_;
  }

 private:
  std::atomic<Index> bytes_ = 0;
  std::atomic<Index> pins_ = 0;
};

}  // namespace megatrain::test
