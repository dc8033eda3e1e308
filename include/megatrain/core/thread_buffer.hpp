// Scratch memory on the host that a thread uses again from one piece of work to the next.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "megatrain/core/view.hpp"

namespace megatrain::detail {

/// Fresh memory for each piece of a tensor would spend more time in page faults than the piece takes. So a
/// buffer takes its memory from the calling thread's spares, and returns it there. Buffers may be nested,
/// and their content is unspecified at first.
template <class T>
class ThreadBuffer {
 public:
  explicit ThreadBuffer(Index size) : size_(size), depth_(stack().depth) {
    Stack& own = stack();
    if (own.buffers.size() == depth_) own.buffers.emplace_back();
    std::vector<T>& memory = own.buffers[depth_];
    if (count(memory) < size) memory = std::vector<T>(static_cast<std::size_t>(size));
    data_ = memory.data();
    ++own.depth;
  }

  ThreadBuffer(const ThreadBuffer&) = delete;
  ThreadBuffer& operator=(const ThreadBuffer&) = delete;
  ~ThreadBuffer() { stack().depth = depth_; }

  [[nodiscard]] HostView<T> view() const { return {data_, size_}; }

 private:
  struct Stack {
    std::vector<std::vector<T>> buffers;
    std::size_t depth = 0;  // The number of buffers that are in use.
  };

  static Stack& stack() {
    thread_local Stack own;
    return own;
  }

  T* data_ = nullptr;
  Index size_;
  std::size_t depth_;
};

}  // namespace megatrain::detail
