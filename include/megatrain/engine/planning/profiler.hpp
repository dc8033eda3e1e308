// What each tile costs, found by running its layer dry.
#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <vector>

#include "megatrain/layers/model.hpp"
#include "megatrain/memory/ledger.hpp"

namespace megatrain::detail {

/// One micro-batch through one tile, at one save level.
struct TileCost {
  Index forward_scratch = 0;
  Index scratch = 0;  // For either pass.
  Index saved = 0;    // With the input.
  Work forward{};
  Work backward{};
};

/// For each tile, its cost at each save level that it offers.
struct Profile {
  std::vector<std::vector<TileCost>> tiles;
  std::exception_ptr cannot_predict{};  // What the head's `predict` threw. Such a head can still be trained.

  [[nodiscard]] int highest_level(Index tile) const {
    return static_cast<int>(tiles[static_cast<std::size_t>(tile)].size()) - 1;
  }
  [[nodiscard]] const TileCost& cost(Index tile, int level) const {
    return tiles[static_cast<std::size_t>(tile)]
                [static_cast<std::size_t>(std::min(level, highest_level(tile)))];
  }
};

template <Scalar T>
class Profiler {
 public:
  Profiler(KernelChoices kernels, Index sequences, Index length, Index width) : kernels_(kernels) {
    for (Index i = 0; i <= sequences; ++i) starts_.push_back(static_cast<Token>(i * length));
    ids_ = phantom<const Token>().first(sequences * length);
    sequences_ = {sequences, length, ids_, view_of(starts_), ids_.first(sequences + 1)};
    hidden_ = {phantom<T>().data, sequences * length, width};
  }

  /// Tiles below `lowest_trained` have no backward pass, and so save nothing.
  template <class Model>
  [[nodiscard]] Profile operator()(const Model& model, const std::vector<Layout>& layouts,
                                   Index lowest_trained) const {
    Profile profile{{{input_cost(model.input, layouts.front(), lowest_trained == 0)}}};
    for (Index i = 1; i + 1 < count(layouts); ++i) {
      const Layout& layout = view_of(layouts)[i];
      model.with_layer(i, [&](const auto& layer) {
        auto& costs = profile.tiles.emplace_back();
        if (i < lowest_trained) return costs.push_back(forward_cost(layer, layout));
        for (int level = 0, highest = 0; level <= highest; ++level)
          costs.push_back(layer_cost(layer, layout, {.level = level, .highest_level = &highest}));
      });
    }
    TileCost head = head_cost(model.head, layouts.back(), layouts.front());
    try {
      head.forward_scratch =
          std::max(head.forward_scratch, predict_scratch(model.head, layouts.back(), layouts.front()));
    } catch (...) {
      profile.cannot_predict = std::current_exception();
    }
    profile.tiles.push_back({head});
    return profile;
  }

 private:
  template <class U>
  static DeviceView<U> phantom() {
    return phantom_memory<Space::device>().as<U>();
  }
  template <class U>
  static Tile<U> tile(const Layout& layout) {
    return {layout, phantom<U>().data};
  }

  static Tile<float> grads(const Layout& layout) { return tile<float>(layout).without_frozen(); }

  template <class L>
  static DeviceView<float> auxiliary(const L& layer) {
    return phantom<float>().first(auxiliary_size(layer));
  }

  /// Runs `forward(stream, scratch)` and `backward(stream, scratch)`.
  template <class F, class G>
  [[nodiscard]] TileCost measure(F forward, G backward) const {
    TileCost cost;
    DryStream there(kernels_);
    DryStream back(kernels_);
    forward(there, Scratch(phantom<std::byte>(), &cost.forward_scratch));
    cost.scratch = cost.forward_scratch;
    backward(back, Scratch(phantom<std::byte>(), &cost.scratch));
    cost.forward = there.work();
    cost.backward = back.work();
    return cost;
  }

  template <class L>
  [[nodiscard]] TileCost input_cost(const L& layer, const Layout& table, bool trained) const {
    return measure(
        [&](DryStream& stream, Scratch scratch) {
          EmbedPass<DryStream, T> pass{stream, scratch, ids_, tile<const T>(table)[0], hidden_};
          layer.forward(pass);
        },
        [&](DryStream& stream, Scratch scratch) {
          EmbedBackwardPass<DryStream, T> pass{stream, scratch, ids_, grads(table)[0], hidden_, ids_};
          if (trained) layer.backward(pass);
        });
  }

  template <class L>
  [[nodiscard]] TileCost forward_cost(const L& layer, const Layout& layout) const {
    const auto forward = [&](DryStream& stream, Scratch scratch) {
      ForwardPass<DryStream, T> pass{
          {stream, scratch, {}, sequences_, tile<const T>(layout), hidden_}, hidden_, auxiliary(layer)};
      layer.forward(pass);
    };
    return measure(forward, [](DryStream&, Scratch) {});
  }

  template <class L>
  [[nodiscard]] TileCost layer_cost(const L& layer, const Layout& layout, Saved saved) const {
    Index saved_bytes = 0;
    saved.memory = Scratch(phantom<std::byte>(), &saved_bytes);
    const auto input = saved.memory.matrix<T>(hidden_.rows, hidden_.cols);
    TileCost cost = measure(
        [&](DryStream& stream, Scratch scratch) {
          copy(stream, input.flat(), hidden_.flat());
          ForwardPass<DryStream, T> pass{
              {stream, scratch, saved, sequences_, tile<const T>(layout), input}, hidden_, auxiliary(layer)};
          layer.forward(pass);
        },
        [&](DryStream& stream, Scratch scratch) {
          saved.filled = true;
          BackwardPass<DryStream, T> pass{{stream, scratch, saved, sequences_, tile<const T>(layout), input},
                                          grads(layout),
                                          hidden_,
                                          hidden_,
                                          1,
                                          auxiliary(layer),
                                          auxiliary(layer)};
          layer.backward(pass);
        });
    cost.saved = saved_bytes;
    return cost;
  }

  /// The head's "forward" is evaluation and its "backward" is training, which has no other forward pass.
  template <class L>
  [[nodiscard]] TileCost head_cost(const L& layer, const Layout& layout, const Layout& table) const {
    const auto run = [&](float grad_scale) {
      return [&, grad_scale](DryStream& stream, Scratch scratch) {
        LossPass<DryStream, T> pass{
            {stream, scratch, tile<const T>(layout), tile<const T>(table)[0], hidden_},
            ids_,
            phantom<float>().first(ids_.size),
            grad_scale,
            grads(layout),
            grads(table)[0],
            hidden_,
            phantom<const float>().first(ids_.size),
            sequences_};
        layer.loss(pass);
      };
    };
    return measure(run(0), run(1));
  }

  template <class L>
  [[nodiscard]] Index predict_scratch(const L& layer, const Layout& layout, const Layout& table) const {
    Index bytes = 0;
    DryStream stream(kernels_);
    const Matrix<const T> rows = tile<const T>(table)[0];
    PredictPass<DryStream, T> pass{stream, Scratch(phantom<std::byte>(), &bytes), tile<const T>(layout), rows,
                                   hidden_.slice_rows(0, 1)};
    layer.predict(pass, Matrix<float>(phantom<float>().data, 1, rows.rows));
    return bytes;
  }

  KernelChoices kernels_;
  std::vector<Token> starts_;
  DeviceView<const Token> ids_;
  Sequences sequences_;
  Matrix<T> hidden_;
};

}  // namespace megatrain::detail
