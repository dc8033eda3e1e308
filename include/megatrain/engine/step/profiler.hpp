// Measures a model by running it dry: every layer is called as a step would call it, but on a stream that
// only counts work, and on phantom memory that is never touched. So no layer declares its needs, and the
// plan cannot disagree with the code.
#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <functional>
#include <vector>

#include "megatrain/engine/step/dry_images.hpp"
#include "megatrain/engine/step/model_calls.hpp"
#include "megatrain/engine/step/profile.hpp"
#include "megatrain/engine/step/saved_input.hpp"
#include "megatrain/engine/step/staged_wave.hpp"
#include "megatrain/engine/streaming/groups.hpp"
#include "megatrain/memory/ledger.hpp"

namespace megatrain::detail {

/// All that a profile depends on, besides the model and the scalar type.
struct ProfileSetup {
  KernelChoices kernels{};
  Index seq_len = 0;
  Index micro_batch = 1;     // Sequences.
  Index wave_size = 1;       // Micro-batches. Only a layer with stages depends on it.
  BackwardTiles backward{};  // The other tiles save nothing.
  ImageLimits images{};
  bool ample_scratch = false;
};

/// Makes one `Profile`. The model's calls and its outline must outlive it.
template <Scalar T>
class Profiler {
 public:
  Profiler(const ModelCalls<DryStream, T>& model, const ModelOutline& outline, const ProfileSetup& setup)
      : model_(&model),
        outline_(&outline),
        setup_(setup),
        tokens_(setup.micro_batch * setup.seq_len),
        width_(table().params()[0].shape[1]),
        images_(outline.tower, setup.images.within(setup.seq_len), setup.micro_batch, setup.seq_len, width_) {
    // The micro-batch has one sample in each row, and every column that a layer declares.
    for (Index row = 0; row <= setup.micro_batch; ++row)
      sample_starts_.push_back(static_cast<Token>(row * setup.seq_len));
    for (const LayerTraits& traits : outline.traits) {
      std::vector<DeviceColumn>& own = columns_.emplace_back();
      for (const Column& column : traits.columns) own.push_back({column, phantom<const std::byte>()});
    }
  }

  [[nodiscard]] Profile run() const {
    Profile profile;
    profile.tiles.push_back({input_cost()});
    for (Index tile = 1; tile < head(); ++tile) profile.tiles.push_back(costs_by_level(tile));
    TileCost at_head = head_cost();
    try {
      at_head.forward_scratch_bytes = std::max(at_head.forward_scratch_bytes, predict_scratch_bytes());
    } catch (...) {
      profile.predict_failure = std::current_exception();
    }
    profile.tiles.push_back({at_head});
    return profile;
  }

 private:
  using DryCall = std::function<void(DryStream&, Scratch)>;
  /// Takes from a pass the memory that a step takes before it calls the layer.
  using Prepare = std::function<void(Pass<DryStream, T>&)>;

  template <class U>
  static DeviceView<U> phantom() {
    return phantom_memory<Space::device>().as<U>();
  }

  static Tile<const T> weights(const Layout& layout) { return {layout, phantom<const T>().data}; }
  static Tile<float> grads(const Layout& layout) {
    return Tile<float>(layout, phantom<float>().data).without_frozen();
  }

  [[nodiscard]] Index head() const { return count(outline_->layouts) - 1; }
  [[nodiscard]] const Layout& layout(Index tile) const { return view_of(outline_->layouts)[tile]; }
  [[nodiscard]] const Layout& table() const { return outline_->layouts.front(); }
  [[nodiscard]] const LayerTraits& traits(Index tile) const { return view_of(outline_->traits)[tile]; }
  [[nodiscard]] bool has_backward(Index tile) const { return setup_.backward.contains(tile); }

  /// These stand for any list with an index for each token, and for any hidden states or their gradient.
  [[nodiscard]] DeviceView<const Token> indices() const { return phantom<const Token>().first(tokens_); }
  [[nodiscard]] Matrix<T> hidden(Index tokens) const { return {phantom<T>().data, tokens, width_}; }
  [[nodiscard]] bool is_in_tower(Index tile) const { return outline_->tower.contains(tile); }

  /// A layer gets only its own columns here, so one that reads another is refused before anything runs.
  [[nodiscard]] PassColumns columns(Index tile, Index tokens) const {
    return {view_of(view_of(columns_)[tile]), tokens};
  }

  [[nodiscard]] Sequences micro_batch() const {
    return images_.in_text({.count = setup_.micro_batch,
                            .length = setup_.seq_len,
                            .positions = indices(),
                            .starts = view_of(sample_starts_),
                            .device_starts = indices().first(setup_.micro_batch + 1)});
  }

  /// Makes both calls, and returns their work and the most scratch that they took.
  [[nodiscard]] TileCost measure(const DryCall& forward, const DryCall& backward) const {
    TileCost cost;
    DryStream forward_stream(setup_.kernels);
    forward(forward_stream, Scratch(phantom<std::byte>(), &cost.forward_scratch_bytes));
    cost.forward = forward_stream.work();

    cost.scratch_bytes = cost.forward_scratch_bytes;
    DryStream backward_stream(setup_.kernels);
    backward(backward_stream, Scratch(phantom<std::byte>(), &cost.scratch_bytes));
    cost.backward = backward_stream.work();
    return cost;
  }

  [[nodiscard]] TileCost input_cost() const {
    const auto forward = [&, this](DryStream& stream, Scratch scratch) {
      EmbedPass<DryStream, T> pass{.stream = stream,
                                   .scratch = scratch,
                                   .rows = indices(),
                                   .table = weights(table())[0],
                                   .output = hidden(tokens_),
                                   .tokens = indices(),
                                   .trained_rows = weights(table()).trained_rows(),
                                   .columns = columns(0, tokens_)};
      model_->embed(pass);
    };
    const auto backward = [&, this](DryStream& stream, Scratch scratch) {
      if (!has_backward(0)) return;
      EmbedBackwardPass<DryStream, T> pass{.stream = stream,
                                           .scratch = scratch,
                                           .rows = indices(),
                                           .table_grad = grads(table())[0],
                                           .output_grad = hidden(tokens_),
                                           .tokens = indices(),
                                           .trained_rows_grad = grads(table()).trained_rows(),
                                           .columns = columns(0, tokens_)};
      model_->embed_backward(pass);
    };
    return measure(forward, backward);
  }

  /// A layer shows its save levels by offering them, so the run at level 0 finds how many more follow.
  [[nodiscard]] std::vector<TileCost> costs_by_level(Index tile) const {
    std::vector<TileCost> costs;
    int highest_level = 0;
    for (int level = 0; level <= (has_backward(tile) ? highest_level : 0); ++level) {
      const Saved saved{.level = level, .highest_level = &highest_level};
      costs.push_back(traits(tile).has_stages ? staged_cost(tile, saved)
                                              : micro_batch_cost(tile, Stage::whole, saved, 0));
    }
    return costs;
  }

  /// Makes a call twice more, with memory for rounded weights, which it finds through `rounded_weights`. The
  /// second time it has none left to round. Its `work` becomes that, and the difference is returned.
  RoundingCost take_out_rounding(Work& work, const DryCall& call, RoundedWeights*& rounded_weights) const {
    RoundingCost rounding;
    RoundedWeights kept(Scratch(phantom<std::byte>(), &rounding.bytes));
    rounded_weights = &kept;
    DryStream first(setup_.kernels);
    DryStream second(setup_.kernels);
    call(first, Scratch(phantom<std::byte>()));
    call(second, Scratch(phantom<std::byte>()));
    rounded_weights = nullptr;
    rounding.work.bytes = work.bytes - second.work().bytes;
    rounding.work.launches = work.launches - second.work().launches;
    work = second.work();
    return rounding;
  }

  /// Measures both passes of one stage of a layer. `saved` brings the level, and gets its memory here.
  [[nodiscard]] TileCost stage_cost(Index tile, Stage stage, Saved saved, const Sequences& sequences,
                                    const Prepare& prepare) const {
    Index saved_bytes = 0;
    if (has_backward(tile)) saved.memory = Scratch(phantom<std::byte>(), &saved_bytes);
    const Matrix<T> states(phantom<T>().data, sequences.tokens(),
                           is_in_tower(tile) ? outline_->tower.shape.width : width_);
    const DeviceView<float> auxiliary = phantom<float>().first(traits(tile).auxiliary_size);

    RoundedWeights* rounded_weights = nullptr;
    const auto prepared_pass = [&, this](DryStream& stream, Scratch scratch, bool filled) {
      Pass<DryStream, T> pass{.stream = stream,
                              .scratch = scratch,
                              .saved = saved,
                              .sequences = sequences,
                              .weights = weights(layout(tile)),
                              .input = states,
                              .stage = stage,
                              .columns = columns(tile, states.rows),
                              .fp8 = {.weights = rounded_weights},
                              .ample_scratch = setup_.ample_scratch};
      if (is_in_tower(tile)) pass.images = images_.staged().template for_pass<T>();
      pass.saved.filled = filled;
      prepare(pass);
      return pass;
    };
    const auto forward = [&, this](DryStream& stream, Scratch scratch) {
      if (has_backward(tile)) copy(stream, states.flat(), states.flat());  // A step saves the input.
      ForwardPass<DryStream, T> pass{prepared_pass(stream, scratch, false), states, auxiliary};
      model_->forward(tile, pass);
    };
    const auto backward = [&, this](DryStream& stream, Scratch scratch) {
      if (!has_backward(tile)) return;
      BackwardPass<DryStream, T> pass{prepared_pass(stream, scratch, true), grads(layout(tile)), states,
                                      states};
      pass.auxiliary = auxiliary;
      pass.step_auxiliary = auxiliary;
      model_->backward(tile, pass);
    };
    TileCost cost = measure(forward, backward);
    cost.saved_bytes = saved_bytes;
    if (stage != Stage::second && cost.forward.fp8_flops > 0) {
      cost.forward_rounding = take_out_rounding(cost.forward, forward, rounded_weights);
      cost.backward_rounding = take_out_rounding(cost.backward, backward, rounded_weights);
    }
    return cost;
  }

  /// Measures a whole layer or its first stage. The step itself has taken `taken_scratch_bytes` already.
  [[nodiscard]] TileCost micro_batch_cost(Index tile, Stage stage, const Saved& saved,
                                          Index taken_scratch_bytes) const {
    const Sequences rows = is_in_tower(tile) ? images_.staged().patches : micro_batch();
    return stage_cost(tile, stage, saved, rows, [&, this](Pass<DryStream, T>& pass) {
      pass.scratch.template vector<std::byte>(taken_scratch_bytes);
      if (has_backward(tile)) take_saved_input(pass.saved, pass.input);
    });
  }

  [[nodiscard]] TileCost staged_cost(Index tile, const Saved& saved) const {
    // 1. Measure the second stage, on a whole wave. The wave's matrices come out of the scratch.
    Sequences wave{.count = setup_.micro_batch * setup_.wave_size, .length = setup_.seq_len};
    wave.positions = phantom<const Token>().first(wave.tokens());
    Index wave_scratch_bytes = 0;
    const TileCost second = stage_cost(tile, Stage::second, saved, wave, [&](Pass<DryStream, T>& pass) {
      const StagedWave<T> staged(pass.scratch, pass.saved, 0, wave.tokens(), width_);
      pass.scratch = staged.scratch;
      pass.saved = staged.second_stage_saved;
      wave_scratch_bytes = staged.scratch.used_bytes();
    });

    // 2. Measure the first stage, on one micro-batch. Its own levels lie one above the layer's level 1.
    int highest_first_level = 0;
    const Saved first_saved{.level = first_stage_level(saved.level), .highest_level = &highest_first_level};
    TileCost cost = micro_batch_cost(tile, Stage::first, first_saved, wave_scratch_bytes);
    *saved.highest_level = std::max(*saved.highest_level, highest_first_level + 1);
    // At level 0 the state between the stages is not saved, so the backward pass repeats the first stage.
    if (has_backward(tile) && saved.level == 0) {
      cost.backward += cost.forward;
      cost.backward_rounding.bytes += cost.forward_rounding.bytes;
      cost.backward_rounding.work += cost.forward_rounding.work;
    }

    // 3. Join the two. They use the same scratch, one after the other.
    cost.forward_scratch_bytes = std::max(cost.forward_scratch_bytes, second.forward_scratch_bytes);
    cost.scratch_bytes = std::max(cost.scratch_bytes, second.scratch_bytes);
    cost.has_stages = true;
    cost.second_stage_saved_bytes = second.saved_bytes;
    cost.second_stage_forward = second.forward;
    cost.second_stage_backward = second.backward;
    return cost;
  }

  [[nodiscard]] PredictPass<DryStream, T> head_pass(DryStream& stream, Scratch scratch, Index tokens) const {
    return {.stream = stream,
            .scratch = scratch,
            .weights = weights(layout(head())),
            .table = weights(table())[0],
            .input = hidden(tokens),
            .tied_rows = weights(table()).trained_rows(),
            .columns = columns(head(), tokens)};
  }

  [[nodiscard]] DryCall loss_call(float grad_scale, DeviceView<const Token> target_rows) const {
    return [this, grad_scale, target_rows](DryStream& stream, Scratch scratch) {
      LossPass<DryStream, T> pass{head_pass(stream, scratch, tokens_), indices(),
                                  phantom<float>().first(tokens_), grad_scale};
      pass.grads = grads(layout(head()));
      pass.table_grad = grads(table())[0];
      pass.input_grad = hidden(tokens_);
      pass.loss_weights = phantom<const float>().first(tokens_);
      pass.sequences = micro_batch();
      pass.target_rows = target_rows;
      pass.tied_rows_grad = grads(table()).trained_rows();
      model_->loss(pass);
    };
  }

  /// A head works either on all tokens or on a list of those with targets. The work that counts is that for
  /// all tokens, and the scratch must suffice for both ways.
  [[nodiscard]] TileCost head_cost() const {
    TileCost cost = measure(loss_call(0, {}), loss_call(1, {}));
    const TileCost listed = measure(loss_call(0, indices()), loss_call(1, indices()));
    cost.forward_scratch_bytes = std::max(cost.forward_scratch_bytes, listed.forward_scratch_bytes);
    cost.scratch_bytes = std::max(cost.scratch_bytes, listed.scratch_bytes);
    return cost;
  }

  [[nodiscard]] Index predict_scratch_bytes() const {
    Index bytes = 0;
    DryStream stream(setup_.kernels);
    PredictPass<DryStream, T> pass = head_pass(stream, Scratch(phantom<std::byte>(), &bytes), 1);
    const Index vocabulary = table().params()[0].shape[0];
    model_->predict(pass, Matrix<float>(phantom<float>().data, 1, vocabulary));
    return bytes;
  }

  const ModelCalls<DryStream, T>* model_;
  const ModelOutline* outline_;
  ProfileSetup setup_;
  Index tokens_;  // In one micro-batch.
  Index width_;
  DryImages images_;
  std::vector<Token> sample_starts_;
  std::vector<std::vector<DeviceColumn>> columns_;  // For each tile.
};

template <Scalar T, class M>
Profile profile_model(const M& model, const ModelOutline& outline, const ProfileSetup& setup) {
  const ModelCallsFor<M, DryStream, T> calls(model);
  return Profiler<T>(calls, outline, setup).run();
}

}  // namespace megatrain::detail
