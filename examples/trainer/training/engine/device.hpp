// A backend behind one virtual function, so that only one source file for each backend compiles the trainer.
#pragma once

#include <any>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>

#include "training/engine/calls.hpp"
#include "training/engine/gpu.hpp"

namespace command {

/// Which of an engine's models a call is for.
enum class ModelRole : std::uint8_t { trained, frozen };

/// Runs the calls of calls.hpp. A device owns a backend, and the trainers of at most one `Engine`.
///
/// `BackendDevice` runs the calls in this process. In a team, rank 0 wraps its own in a device that also
/// sends each call to the followers (ranks/orders.hpp), so a caller need not know how many ranks there are.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  /// Runs a call, and returns when it is done. It throws what the call throws.
  template <class Call>
  typename Call::Result run(Call call, ModelRole role = ModelRole::trained) {
    calls::AnyCall any_call(std::move(call));
    [[maybe_unused]] std::any result = run_any(any_call, role);
    if constexpr (!std::is_void_v<typename Call::Result>)
      return std::any_cast<typename Call::Result>(std::move(result));
  }

  /// Returns the call's `Result`, or an empty value if that is `void`. It may change the call's arguments.
  virtual std::any run_any(calls::AnyCall& call, ModelRole role) = 0;
};

/// Opens the CPU backend. `device_bytes` bounds the memory that stands in for a GPU's, and 0 sets no bound.
/// In a team, all ranks must open the same kind of device at the same time.
std::unique_ptr<Device> open_cpu(int threads, megatrain::Index device_bytes);

}  // namespace command
