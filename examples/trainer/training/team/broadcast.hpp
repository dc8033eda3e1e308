// Sends any value that team/message.hpp can write from rank to rank. All ranks must call these functions in
// the same order, and each call waits for all ranks.
#pragma once

#include <string>
#include <vector>

#include "megatrain/core/ranks.hpp"
#include "training/team/message.hpp"

namespace command {

/// Replaces the other ranks' `value` by rank 0's.
template <class T>
void broadcast(megatrain::Ranks& ranks, T& value) {
  MessageWriter message;
  if (ranks.rank() == 0) message.write(value);
  const std::vector<std::string> messages = ranks.exchange(message.bytes());
  if (ranks.rank() > 0) MessageReader(messages.front()).read(value);
}

/// Returns the value of every rank, in the order of the ranks.
template <class T>
std::vector<T> all_gather(megatrain::Ranks& ranks, const T& own) {
  MessageWriter message;
  message.write(own);
  std::vector<T> values;
  for (const std::string& bytes : ranks.exchange(message.bytes()))
    values.push_back(MessageReader(bytes).next<T>());
  return values;
}

}  // namespace command
