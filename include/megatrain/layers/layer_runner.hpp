// Runs one layer alone, on numbers from the host, for checking it.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "megatrain/layers/layer.hpp"
#include "megatrain/memory/device_arena.hpp"
#include "megatrain/memory/tuning.hpp"

namespace megatrain::detail {

/// A layer's input and its tile of weights, or their gradients.
struct LayerValues {
  std::vector<float> input;
  std::vector<float> tile;
};

/// It holds a layer to its contract: scratch is exactly what a dry run measures, all that must be set starts
/// as NaN, and all that must be added to starts as one. Every call waits for its result.
template <Backend B, Layer L, Scalar T>
class LayerRunner {
 public:
  /// `positions` has each token's place in its sample, for rows of `length` tokens.
  LayerRunner(B& backend, L layer, Index width, Index length, const std::vector<Token>& positions,
              const Tuning& tuning = {})
      : layer_(std::move(layer)),
        layout_(tune({Layout(layer_.params())}, tuning)[0]),
        starts_(sample_starts(positions, length)),
        sequences_{.count = count(positions) / length, .length = length, .starts = view_of(starts_)},
        width_(width),
        arena_(backend, measure(backend.info().kernels)),
        buffers_(allocate(arena_)),
        stream_(backend.make_stream(StreamKind::compute)) {
    upload(buffers_.positions, positions);
    upload(buffers_.starts, starts_);
  }

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] int highest_save_level() const { return highest_level_; }

  std::vector<float> forward(const LayerValues& values, int save_level = 0) {
    level_ = save_level;
    upload(buffers_.input, values.input);
    upload(buffers_.weights, values.tile);
    spoil(buffers_.scratch);
    spoil(buffers_.saved);
    spoil(buffers_.result.template as<float>());
    run_forward(stream_, buffers_, level_);
    return download(buffers_.result.first(elements()));
  }

  /// The gradients for the latest `forward`. Call it once for each.
  LayerValues backward(const std::vector<float>& output_grad) {
    upload(buffers_.output_grad, output_grad);
    upload(buffers_.grads, std::vector<float>(static_cast<std::size_t>(layout_.size()), 1));
    spoil(buffers_.scratch);
    spoil(buffers_.result.template as<float>());
    run_backward(stream_, buffers_, level_);
    LayerValues grads{download(buffers_.result.first(elements())), download(buffers_.grads)};
    for (float& grad : grads.tile) grad -= 1;
    return grads;
  }

 private:
  struct Buffers {
    DeviceView<Token> positions, starts;
    DeviceView<T> weights, input, output_grad, result;
    DeviceView<float> grads, scratch, saved;
  };

  static std::vector<Token> sample_starts(const std::vector<Token>& positions, Index length) {
    require(length > 0 && !positions.empty() && count(positions) % length == 0, positions.size(),
            " positions do not fill rows of ", length, " tokens");
    const auto places = view_of(positions);
    std::vector<Token> starts;
    for (Token i = 0; i < places.size; ++i) {
      require(places[i] == 0 || (i % length > 0 && places[i] == places[i - 1] + 1), "token ", i,
              " has position ", places[i], ", which neither starts a sample nor continues one in its row");
      if (places[i] == 0) starts.push_back(i);
    }
    starts.push_back(static_cast<Token>(places.size));
    return starts;
  }

  [[nodiscard]] Index elements() const { return sequences_.tokens() * width_; }

  template <class Arena>
  Buffers allocate(Arena& arena) const {
    return {arena.template allocate<Token>("positions", sequences_.tokens()),
            arena.template allocate<Token>("sample starts", count(starts_)),
            arena.template allocate<T>("weights", layout_.size()),
            arena.template allocate<T>("input", elements()),
            arena.template allocate<T>("output gradient", elements()),
            arena.template allocate<T>("result", round_up(elements(), 2)),
            arena.template allocate<float>("gradients", layout_.size()),
            arena.template allocate<float>("scratch", scratch_bytes_ / 4),
            arena.template allocate<float>("saved", saved_bytes_ / 4)};
  }

  /// Runs dry at every save level, and returns the bytes that all buffers need.
  Index measure(KernelChoices choices) {
    require(width_ > 0, "a layer's input cannot have width ", width_);
    ArenaSizer<Space::device> rough;
    Buffers phantom = allocate(rough);
    phantom.scratch = phantom.saved = phantom_memory<Space::device>().as<float>();
    DryStream dry(choices);
    for (int level = 0; level <= highest_level_; ++level) {
      run_forward(dry, phantom, level);
      run_backward(dry, phantom, level);
    }
    ArenaSizer<Space::device> exact;
    allocate(exact);
    return exact.used_bytes();
  }

  [[nodiscard]] Matrix<T> by_token(DeviceView<T> view) const {
    return {view.data, sequences_.tokens(), width_};
  }

  template <class Stream>
  Pass<Stream, T> pass(Stream& stream, const Buffers& b, int level, bool filled) {
    Sequences sequences = sequences_;
    sequences.positions = b.positions;
    sequences.device_starts = b.starts;
    return {stream,
            Scratch(b.scratch.template as<std::byte>(), &scratch_bytes_),
            {Scratch(b.saved.template as<std::byte>(), &saved_bytes_), level, filled, &highest_level_},
            sequences,
            {layout_, b.weights.data},
            by_token(b.input)};
  }

  template <class Stream>
  void run_forward(Stream& stream, const Buffers& b, int level) {
    ForwardPass<Stream, T> forward{pass(stream, b, level, false), by_token(b.result)};
    std::as_const(layer_).forward(forward);
  }

  template <class Stream>
  void run_backward(Stream& stream, const Buffers& b, int level) {
    BackwardPass<Stream, T> backward{pass(stream, b, level, true),
                                     Tile<float>(layout_, b.grads.data).without_frozen(),
                                     by_token(b.output_grad), by_token(b.result)};
    std::as_const(layer_).backward(backward);
  }

  template <class To, class From>
  void upload(DeviceView<To> to, const std::vector<From>& values) {
    const std::vector<To> converted(values.begin(), values.end());
    copy(stream_, to, view_of(converted));
    stream_.synchronize();
  }

  template <class From>
  std::vector<float> download(DeviceView<From> from) {
    std::vector<From> values(static_cast<std::size_t>(from.size));
    copy(stream_, view_of(values), from);
    stream_.synchronize();
    return {values.begin(), values.end()};
  }

  /// All bits set is a NaN in both scalar types.
  void spoil(DeviceView<float> view) {
    upload(view.as<Token>(), std::vector<Token>(static_cast<std::size_t>(view.size), -1));
  }

  L layer_;
  Layout layout_;
  std::vector<Token> starts_;
  Sequences sequences_;
  Index width_;
  Index scratch_bytes_ = 0;
  Index saved_bytes_ = 0;
  int highest_level_ = 0;
  int level_ = 0;
  DeviceArena<B> arena_;
  Buffers buffers_;
  typename B::Stream stream_;  // Last, so that its work ends before the memory goes.
};

}  // namespace megatrain::detail
