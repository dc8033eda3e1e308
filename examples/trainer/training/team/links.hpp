// The links between the devices of a team's ranks.
#pragma once

#include <memory>

#include "megatrain/core/collective.hpp"

namespace command {

/// Owns a collective of any type, such as NCCL's or MPI's. A default one links nothing, and serves a process
/// that is alone.
template <class Stream>
struct Links {
  std::shared_ptr<void> owner{};
  megatrain::AnyCollective<Stream> collective{};  ///< Refers to what `owner` keeps alive.

  template <class Collective>
  static Links through(const std::shared_ptr<Collective>& collective) {
    return {.owner = collective, .collective = *collective};
  }
};

}  // namespace command
