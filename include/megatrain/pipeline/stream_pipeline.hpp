// The three streams of a streaming computation, so that both directions of the link overlap with compute.
#pragma once

#include "megatrain/core/backend.hpp"
#include "megatrain/pipeline/ring.hpp"

namespace megatrain {

/// Declare it after the memory that it works on: it finishes its work when it is destroyed.
template <Backend B>
class StreamPipeline {
 public:
  using Stream = typename B::Stream;

  explicit StreamPipeline(B& backend)
      : upload(backend.make_stream(StreamKind::transfer)),
        compute(backend.make_stream(StreamKind::compute)),
        download(backend.make_stream(StreamKind::transfer)),
        junction_(backend.make_event()) {}

  /// Queues `count` items through all three streams, and returns without waiting for them:
  /// `load(upload, i, in)`, then `transform(compute, i, in, out)`, then `store(download, i, out)`.
  template <class In, class Out, class Load, class Transform, class Store>
  void run(Index count, Ring<B, In>& inputs, Ring<B, Out>& outputs, Load load, Transform transform,
           Store store) {
    for (Index i = 0; i < count; ++i) {
      load(upload, i, inputs.acquire(upload));
      inputs.commit(upload);
      transform(compute, i, inputs.wait(compute), outputs.acquire(compute));
      inputs.release(compute);
      outputs.commit(compute);
      store(download, i, outputs.wait(download));
      outputs.release(download);
    }
  }

  /// Later work on `follower` waits for all that is now on `leader`.
  void order(Stream& leader, Stream& follower) {
    leader.record(junction_);
    follower.wait(junction_);
  }

  /// Blocks until all three streams are idle. Throws what any of them failed with.
  void drain() {
    upload.synchronize();
    compute.synchronize();
    download.synchronize();
  }

  Stream upload;
  Stream compute;
  Stream download;

 private:
  typename B::Event junction_;
};

}  // namespace megatrain
