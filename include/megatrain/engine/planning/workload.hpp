// A model and a batch as the planner sees them: sizes and costs, found by running each layer dry.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <vector>

#include "megatrain/engine/pass_buffers.hpp"
#include "megatrain/engine/plan.hpp"
#include "megatrain/layers/model.hpp"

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

  template <class Model>
  [[nodiscard]] Profile operator()(const Model& model, const std::vector<Layout>& layouts) const {
    Profile profile{{{input_cost(model.input, layouts.front())}}};
    for (std::size_t i = 1; i + 1 < layouts.size(); ++i) {
      model.with_layer(static_cast<Index>(i), [&](const auto& layer) {
        auto& costs = profile.tiles.emplace_back();
        for (int level = 0, highest = 0; level <= highest; ++level) {
          costs.push_back(layer_cost(layer, layouts[i], {.level = level, .highest_level = &highest}));
        }
      });
    }
    profile.tiles.push_back({head_cost(model.head, layouts.back(), layouts.front())});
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
  [[nodiscard]] TileCost input_cost(const L& layer, const Layout& table) const {
    return measure(
        [&](DryStream& stream, Scratch scratch) {
          EmbedPass<DryStream, T> pass{stream, scratch, ids_, tile<const T>(table)[0], hidden_};
          layer.forward(pass);
        },
        [&](DryStream& stream, Scratch scratch) {
          EmbedBackwardPass<DryStream, T> pass{stream, scratch, ids_, tile<float>(table)[0], hidden_, ids_};
          layer.backward(pass);
        });
  }

  template <class L>
  [[nodiscard]] TileCost layer_cost(const L& layer, const Layout& layout, Saved saved) const {
    Index saved_bytes = 0;
    saved.memory = Scratch(phantom<std::byte>(), &saved_bytes);
    const auto input = saved.memory.matrix<T>(hidden_.rows, hidden_.cols);
    TileCost cost = measure(
        [&](DryStream& stream, Scratch scratch) {
          copy(stream, input.flat(), hidden_.flat());
          ForwardPass<DryStream, T> pass{{stream, scratch, saved, sequences_, tile<const T>(layout), input},
                                         hidden_};
          layer.forward(pass);
        },
        [&](DryStream& stream, Scratch scratch) {
          saved.filled = true;
          BackwardPass<DryStream, T> pass{{stream, scratch, saved, sequences_, tile<const T>(layout), input},
                                          tile<float>(layout),
                                          hidden_,
                                          hidden_};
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
            tile<float>(layout),
            tile<float>(table)[0],
            hidden_};
        layer.loss(pass);
      };
    };
    return measure(run(0), run(1));
  }

  KernelChoices kernels_;
  std::vector<Token> starts_;
  DeviceView<const Token> ids_;
  Sequences sequences_;
  Matrix<T> hidden_;
};

struct Workload {
  std::vector<Layout> layouts;
  bool tied = false;
  StateFormat format;
  TrainerOptions options;
  double flops_per_token = 0;
  std::function<Profile(Index micro_batch)> profile;

  [[nodiscard]] Index tiles() const { return count(layouts); }
  [[nodiscard]] Index vocabulary() const { return layouts[0].params()[0].shape[0]; }
  [[nodiscard]] Index width() const { return layouts[0].params()[0].shape[1]; }
  [[nodiscard]] Index tokens() const { return options.batch_size * options.seq_len; }
  [[nodiscard]] Index micro_batches(const Plan& plan) const {
    return ceil_div(options.batch_size, plan.micro_batch);
  }
  [[nodiscard]] Index wave_size(const Plan& plan) const { return ceil_div(micro_batches(plan), plan.waves); }

  [[nodiscard]] StreamingOptions streaming(const Plan& plan) const {
    StreamingOptions streaming{.clip = options.clip,
                               .ring_depth = plan.ring_depth,
                               .waves = plan.waves,
                               .table = TableOptions{std::min(vocabulary(), tokens())},
                               .threads = options.threads,
                               .overlap_updates = options.overlap_updates,
                               .trace = options.trace,
                               .seed = options.seed,
                               .initialize = options.initialize,
                               .disk = options.disk,
                               .progress = options.progress};
    if (tied) streaming.table->tied_to = tiles() - 1;
    for (const TilePlan& tile : plan.tiles) streaming.placements.push_back({tile.tier, tile.update});
    return streaming;
  }
};

template <Scalar T, class Model>
Workload make_workload(const Model& model, const StateFormat& format, const TrainerOptions& options,
                       KernelChoices kernels) {
  require(options.batch_size >= 1 && options.seq_len >= 1,
          "a batch needs at least one sequence of one token, not ", options.batch_size, " of ",
          options.seq_len);
  require(options.batch_size < (Index{1} << 31) / options.seq_len,
          "a step can have fewer than 2^31 tokens, not ", options.batch_size, " x ", options.seq_len);
  Workload w{model.layouts(), model.head.tied, format, options, 0, {}};
  w.profile = [model, layouts = w.layouts, kernels, length = options.seq_len](Index micro_batch) {
    return Profiler<T>(kernels, micro_batch, length, model.width())(model, layouts);
  };
  // A backward pass is worth two forward passes. Fused attention counts no masked scores.
  const Profile model_only =
      Profiler<bf16>({.fused_attention = true}, 1, options.seq_len, w.width())(model, w.layouts);
  for (Index i = 0; i < w.tiles(); ++i) {
    const Work& work = model_only.cost(i, 0).forward;
    w.flops_per_token +=
        3 * (work.gemm_flops + work.attention_forward_flops) / static_cast<double>(options.seq_len);
  }
  return w;
}

}  // namespace megatrain::detail
