// The three streams of a streaming computation, so that both directions of the link overlap with compute.
#pragma once

#include "megatrain/core/backend.hpp"
#include "megatrain/pipeline/ring.hpp"

namespace megatrain {

/// Owns an upload stream, a compute stream and a download stream. `run` covers the usual case, and the
/// streams are public for all others.
///
/// A stream finishes its work when it is destroyed, so declare the pipeline after the memory that it works
/// on.
template <Backend B>
class StreamPipeline {
 public:
  using Stream = typename B::Stream;

  explicit StreamPipeline(B& backend)
      : upload(backend.make_stream(StreamKind::transfer)),
        compute(backend.make_stream(StreamKind::compute)),
        download(backend.make_stream(StreamKind::transfer)),
        junction_(backend.make_event()) {}

  /// Queues `count` items through all three streams, and returns without waiting for them. For item i, it
  /// calls `load(upload, i, in)`, then `transform(compute, i, in, out)`, then `store(download, i, out)`. Each
  /// of those queues work on its stream. `in` and `out` are slots of the two rings.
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

  /// Makes later work on `follower` wait for all work that is now on `leader`.
  void order(Stream& leader, Stream& follower) {
    leader.record(junction_);
    follower.wait(junction_);
  }

  /// Blocks until all three streams are idle. If any of them has failed, this throws its error.
  void drain() {
    upload.synchronize();
    compute.synchronize();
    download.synchronize();
  }

  Stream upload;
  Stream compute;
  Stream download;

 private:
  typename B::Event junction_;  // One event serves every `order`, since a wait refers to the latest record.
};

}  // namespace megatrain
