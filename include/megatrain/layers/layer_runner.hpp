// Runs one layer alone, on numbers from the host, so that it can be checked.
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

/// Checks the positions of rows of `length` tokens, and returns their `Sequences::starts`.
inline std::vector<Token> checked_sample_starts(const std::vector<Token>& positions, Index length) {
  require(length > 0 && !positions.empty() && count(positions) % length == 0, positions.size(),
          " positions do not fill rows of ", length, " tokens");
  const HostView<const Token> position = view_of(positions);
  std::vector<Token> starts;
  for (Token i = 0; i < position.size; ++i) {
    const bool continues = i % length > 0 && position[i] == position[i - 1] + 1;
    require(position[i] == 0 || continues, "token ", i, " has position ", position[i],
            ", which neither starts a sample nor continues one in its row");
    if (position[i] == 0) starts.push_back(i);
  }
  starts.push_back(static_cast<Token>(position.size));
  return starts;
}

/// Checks the given columns against the declared ones. Returns the bytes of each declared column, which are
/// empty for an optional one that was not given.
inline std::vector<std::vector<std::byte>> checked_column_bytes(const Columns& given, Index tokens,
                                                                const std::vector<Column>& declared) {
  check_columns(column_views(given), tokens, declared);
  std::vector<std::vector<std::byte>> bytes;
  for (const Column& column : declared) {
    const auto found = given.find(column.name);
    bytes.push_back(found != given.end() ? found->second.bytes : std::vector<std::byte>{});
  }
  return bytes;
}

/// Owns the device memory and the stream for one layer, and holds the layer to its contract. The scratch is
/// exactly what a dry run measures. All that the layer must set starts as NaN, and all that it must add to
/// starts as one. Every call waits for its result, so this is for checks, and not for training.
template <Backend B, Layer L, Scalar T>
class LayerRunner {
 public:
  /// `positions` has each token's place in its sample, for rows of `length` tokens. `columns` has those that
  /// the layer declares, with a row for each of those tokens.
  LayerRunner(B& backend, L layer, Index width, Index length, const std::vector<Token>& positions,
              const Tuning& tuning = {}, const Columns& columns = {})
      : layer_(std::move(layer)),
        layout_(tune({Layout(layer_.params())}, tuning)[0]),
        starts_(checked_sample_starts(positions, length)),
        sequences_{.count = count(positions) / length, .length = length, .starts = view_of(starts_)},
        width_(width),
        declared_columns_(columns_of(layer_)),
        column_bytes_(checked_column_bytes(columns, count(positions), declared_columns_)),
        arena_(backend, measure(backend.info().kernels)),
        buffers_(allocate(arena_)),
        stream_(backend.make_stream(StreamKind::compute)) {
    upload(buffers_.positions, positions);
    upload(buffers_.starts, starts_);
    for (std::size_t i = 0; i < column_bytes_.size(); ++i)
      upload(buffers_.column_memory[i], column_bytes_[i]);
  }

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] int highest_save_level() const { return highest_level_; }

  /// Returns the layer's output.
  std::vector<float> forward(const LayerValues& values, int save_level = 0) {
    level_ = save_level;
    upload(buffers_.input, values.input);
    upload(buffers_.weights, values.tile);
    fill_with_nan(buffers_.scratch);
    fill_with_nan(buffers_.saved);
    fill_with_nan(buffers_.result.template as<float>());
    run_forward(stream_, buffers_, level_);
    return download(buffers_.result.first(elements()));
  }

  /// Returns the gradients for the latest `forward`. Call it only once for each, because a backward pass may
  /// overwrite what was saved.
  LayerValues backward(const std::vector<float>& output_grad) {
    upload(buffers_.output_grad, output_grad);
    upload(buffers_.grads, std::vector<float>(static_cast<std::size_t>(layout_.size()), 1));
    fill_with_nan(buffers_.scratch);
    fill_with_nan(buffers_.result.template as<float>());
    run_backward(stream_, buffers_, level_);
    LayerValues grads{download(buffers_.result.first(elements())), download(buffers_.grads)};
    for (float& grad : grads.tile) grad -= 1;
    return grads;
  }

 private:
  struct Buffers {
    DeviceView<Token> positions;
    DeviceView<Token> starts;
    DeviceView<T> weights;
    DeviceView<T> input;
    DeviceView<T> output_grad;
    DeviceView<T> result;  // The output, or the input's gradient.
    DeviceView<float> grads;
    DeviceView<float> scratch;
    DeviceView<float> saved;
    std::vector<DeviceView<std::byte>> column_memory{};  // For each declared column.
    std::vector<DeviceColumn> columns{};                 // The same memory, as a pass takes it.
  };

  [[nodiscard]] Index elements() const { return sequences_.tokens() * width_; }

  template <class Arena>
  Buffers allocate(Arena& arena) const {
    // The result has an even number of elements, so that even in bf16 it can be filled as floats.
    Buffers buffers{.positions = arena.template allocate<Token>("positions", sequences_.tokens()),
                    .starts = arena.template allocate<Token>("sample starts", count(starts_)),
                    .weights = arena.template allocate<T>("weights", layout_.size()),
                    .input = arena.template allocate<T>("input", elements()),
                    .output_grad = arena.template allocate<T>("output gradient", elements()),
                    .result = arena.template allocate<T>("result", round_up(elements(), 2)),
                    .grads = arena.template allocate<float>("gradients", layout_.size()),
                    .scratch = arena.template allocate<float>("scratch", scratch_bytes_ / 4),
                    .saved = arena.template allocate<float>("saved", saved_bytes_ / 4)};
    for (std::size_t i = 0; i < column_bytes_.size(); ++i) {
      buffers.column_memory.push_back(arena.template allocate<std::byte>("columns", count(column_bytes_[i])));
      buffers.columns.push_back({declared_columns_[i], buffers.column_memory.back()});
    }
    return buffers;
  }

  /// Runs the layer dry at every save level, which sets `scratch_bytes_`, `saved_bytes_` and
  /// `highest_level_`. Returns the bytes that all buffers then need.
  Index measure(KernelChoices choices) {
    require(width_ > 0, "a layer's input cannot have width ", width_);
    ArenaSizer<Space::device> phantom_arena;
    Buffers phantom = allocate(phantom_arena);
    phantom.scratch = phantom_memory<Space::device>().as<float>();
    phantom.saved = phantom.scratch;
    DryStream dry(choices);
    for (int level = 0; level <= highest_level_; ++level) {
      run_forward(dry, phantom, level);
      run_backward(dry, phantom, level);
    }
    ArenaSizer<Space::device> sizer;
    allocate(sizer);
    return sizer.used_bytes();
  }

  [[nodiscard]] Matrix<T> by_token(DeviceView<T> view) const {
    return {view.data, sequences_.tokens(), width_};
  }

  template <class Stream>
  Pass<Stream, T> common_pass(Stream& stream, const Buffers& buffers, int level, bool filled) {
    Sequences sequences = sequences_;
    sequences.positions = buffers.positions;
    sequences.device_starts = buffers.starts;
    return {.stream = stream,
            .scratch = Scratch(buffers.scratch.template as<std::byte>(), &scratch_bytes_),
            .saved = {.memory = Scratch(buffers.saved.template as<std::byte>(), &saved_bytes_),
                      .level = level,
                      .filled = filled,
                      .highest_level = &highest_level_},
            .sequences = sequences,
            .weights = {layout_, buffers.weights.data},
            .input = by_token(buffers.input),
            .columns = PassColumns(view_of(buffers.columns), sequences_.tokens())};
  }

  template <class Stream>
  void run_forward(Stream& stream, const Buffers& buffers, int level) {
    ForwardPass<Stream, T> pass{common_pass(stream, buffers, level, /*filled=*/false),
                                by_token(buffers.result)};
    std::as_const(layer_).forward(pass);
  }

  template <class Stream>
  void run_backward(Stream& stream, const Buffers& buffers, int level) {
    BackwardPass<Stream, T> pass{common_pass(stream, buffers, level, /*filled=*/true),
                                 Tile<float>(layout_, buffers.grads.data).without_frozen(),
                                 by_token(buffers.output_grad), by_token(buffers.result)};
    std::as_const(layer_).backward(pass);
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

  /// A number with all its bits set is a NaN in both scalar types.
  void fill_with_nan(DeviceView<float> view) {
    upload(view.as<Token>(), std::vector<Token>(static_cast<std::size_t>(view.size), -1));
  }

  L layer_;
  Layout layout_;
  std::vector<Token> starts_;
  Sequences sequences_;
  Index width_;
  std::vector<Column> declared_columns_;
  std::vector<std::vector<std::byte>> column_bytes_;  // For each of them.
  Index scratch_bytes_ = 0;
  Index saved_bytes_ = 0;
  int highest_level_ = 0;
  int level_ = 0;
  DeviceArena<B> arena_;
  Buffers buffers_;
  typename B::Stream stream_;  // It comes last, so that its work ends before the memory is freed.
};

}  // namespace megatrain::detail
