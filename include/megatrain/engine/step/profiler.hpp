// What each tile costs, found by running its layer dry.
#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <vector>

#include "megatrain/engine/step/staged_wave.hpp"
#include "megatrain/layers/model.hpp"
#include "megatrain/memory/ledger.hpp"

namespace megatrain::detail {

/// One micro-batch through one tile, at one save level.
struct TileCost {
  Index forward_scratch = 0;
  Index scratch = 0;      // For either pass.
  Index saved_bytes = 0;  // With the input.
  Work forward{};
  Work backward{};
  bool has_stages = false;  // If so, the rest is for the second stage, and a whole wave.
  Index second_stage_saved_bytes = 0;
  Work second_stage_forward{};
  Work second_stage_backward{};

  /// What a wave of so many micro-batches saves.
  [[nodiscard]] Index wave_saved_bytes(Index parts) const {
    return parts * saved_bytes + second_stage_saved_bytes;
  }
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
  Profiler(KernelChoices kernels, Index sequences, Index length, Index width, Index wave_size = 1)
      : kernels_(kernels), wave_sequences_(sequences * wave_size) {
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
        const bool saves = i >= lowest_trained;
        for (int level = 0, highest = 0; level <= (saves ? highest : 0); ++level) {
          const Saved saved{.level = level, .highest_level = &highest};
          costs.push_back(has_stages(layer) ? staged_cost(layer, layout, saved, saves)
                                            : layer_cost(layer, layout, saved, saves, Stage::whole));
        }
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
  static TrainedRows<const T> trained_rows(const Layout& table) {
    return tile<const T>(table).trained_rows();
  }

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
          EmbedPass<DryStream, T> pass{
              stream, scratch, ids_, tile<const T>(table)[0], hidden_, ids_, trained_rows(table)};
          layer.forward(pass);
        },
        [&](DryStream& stream, Scratch scratch) {
          EmbedBackwardPass<DryStream, T> pass{
              stream, scratch, ids_, grads(table)[0], hidden_, ids_, grads(table).trained_rows()};
          if (trained) layer.backward(pass);
        });
  }

  /// `prepare(pass)` takes the memory that the engine does before it calls the layer.
  template <class L, class Prepare>
  [[nodiscard]] TileCost stage_cost(const L& layer, const Layout& layout, Saved record, bool saves,
                                    Stage stage, const Sequences& sequences, Prepare prepare) const {
    Index saved_bytes = 0;
    if (saves) record.memory = Scratch(phantom<std::byte>(), &saved_bytes);
    const Matrix<T> hidden{hidden_.data, sequences.tokens(), hidden_.cols};
    const auto common = [&](DryStream& stream, Scratch scratch, bool filled) {
      Pass<DryStream, T> pass{stream, scratch, record, sequences, tile<const T>(layout), hidden, stage};
      pass.saved.filled = filled;
      prepare(pass);
      return pass;
    };
    TileCost cost = measure(
        [&](DryStream& stream, Scratch scratch) {
          if (saves) copy(stream, hidden.flat(), hidden.flat());
          ForwardPass<DryStream, T> pass{common(stream, scratch, false), hidden, auxiliary(layer)};
          layer.forward(pass);
        },
        [&](DryStream& stream, Scratch scratch) {
          if (!saves) return;
          BackwardPass<DryStream, T> pass{common(stream, scratch, true),
                                          grads(layout),
                                          hidden,
                                          hidden,
                                          1,
                                          auxiliary(layer),
                                          auxiliary(layer)};
          layer.backward(pass);
        });
    cost.saved_bytes = saved_bytes;
    return cost;
  }

  template <class L>
  [[nodiscard]] TileCost layer_cost(const L& layer, const Layout& layout, const Saved& record, bool saves,
                                    Stage stage, const Scratch& taken = {}) const {
    return stage_cost(layer, layout, record, saves, stage, sequences_, [&](Pass<DryStream, T>& pass) {
      pass.scratch.template vector<std::byte>(taken.used_bytes());
      if (saves) pass.saved.memory.template matrix<T>(hidden_.rows, hidden_.cols);
    });
  }

  template <class L>
  [[nodiscard]] TileCost staged_cost(const L& layer, const Layout& layout, const Saved& record,
                                     bool saves) const {
    Sequences wave{.count = wave_sequences_, .length = sequences_.length};
    wave.positions = phantom<const Token>().first(wave.tokens());
    Scratch taken;
    const TileCost second =
        stage_cost(layer, layout, record, saves, Stage::second, wave, [&](Pass<DryStream, T>& pass) {
          const StagedWave<T> staged(pass.scratch, pass.saved, 0, wave.tokens(), hidden_.cols);
          taken = pass.scratch = staged.scratch;
          pass.saved = staged.second;
        });
    int highest = 0;
    const Saved own{.level = StagedWave<T>::first_level(record.level), .highest_level = &highest};
    TileCost cost = layer_cost(layer, layout, own, saves, Stage::first, taken);
    *record.highest_level = std::max(*record.highest_level, highest + 1);
    if (saves && record.level == 0) cost.backward += cost.forward;
    cost.forward_scratch = std::max(cost.forward_scratch, second.forward_scratch);
    cost.scratch = std::max(cost.scratch, second.scratch);
    cost.has_stages = true;
    cost.second_stage_saved_bytes = second.saved_bytes;
    cost.second_stage_forward = second.forward;
    cost.second_stage_backward = second.backward;
    return cost;
  }

  /// The head's "forward" is evaluation and its "backward" is training, which has no other forward pass.
  template <class L>
  [[nodiscard]] TileCost head_cost(const L& layer, const Layout& layout, const Layout& table) const {
    const auto run = [&](float grad_scale, DeviceView<const Token> target_rows) {
      return [&, grad_scale, target_rows](DryStream& stream, Scratch scratch) {
        LossPass<DryStream, T> pass{
            {stream, scratch, tile<const T>(layout), tile<const T>(table)[0], hidden_, trained_rows(table)},
            ids_,
            phantom<float>().first(ids_.size),
            grad_scale,
            grads(layout),
            grads(table)[0],
            hidden_,
            phantom<const float>().first(ids_.size),
            sequences_,
            target_rows,
            grads(table).trained_rows()};
        layer.loss(pass);
      };
    };
    TileCost cost = measure(run(0, {}), run(1, {}));
    const TileCost listed = measure(run(0, ids_), run(1, ids_));
    cost.forward_scratch = std::max(cost.forward_scratch, listed.forward_scratch);
    cost.scratch = std::max(cost.scratch, listed.scratch);
    return cost;
  }

  template <class L>
  [[nodiscard]] Index predict_scratch(const L& layer, const Layout& layout, const Layout& table) const {
    Index bytes = 0;
    DryStream stream(kernels_);
    const Matrix<const T> rows = tile<const T>(table)[0];
    PredictPass<DryStream, T> pass{stream,
                                   Scratch(phantom<std::byte>(), &bytes),
                                   tile<const T>(layout),
                                   rows,
                                   hidden_.slice_rows(0, 1),
                                   trained_rows(table)};
    layer.predict(pass, Matrix<float>(phantom<float>().data, 1, rows.rows));
    return bytes;
  }

  KernelChoices kernels_;
  Index wave_sequences_;
  std::vector<Token> starts_;
  DeviceView<const Token> ids_;
  Sequences sequences_;
  Matrix<T> hidden_;
};

}  // namespace megatrain::detail
