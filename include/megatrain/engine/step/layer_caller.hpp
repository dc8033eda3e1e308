// Puts together the pass that each kind of layer is given in a step, and calls the layer with it. The weights
// come from a bound tile, the inputs from a micro-batch, and all other memory from the step's buffers.
#pragma once

#include "megatrain/engine/step/micro_batch.hpp"
#include "megatrain/engine/step/step_buffers.hpp"
#include "megatrain/engine/streaming/bound_tile.hpp"

namespace megatrain::detail {

/// What a call of a layer between the input layer and the head is given, besides its tile and its matrices.
struct LayerCall {
  Stage stage = Stage::whole;
  Scratch scratch{};
  Saved saved{};
  Sequences sequences{};
  PassColumns columns{};
  const StagedImages* images = nullptr;  // Only the layers of a tower have them.
};

/// Every member only queues work on the stream. All arguments of the constructor must outlive it.
template <class Stream, Scalar T>
class LayerCaller {
 public:
  LayerCaller(Stream& stream, const ModelCalls<Stream, T>& model, const Workload& workload,
              const StepBuffers& buffers, Fp8Keeper& fp8)
      : stream_(&stream), model_(&model), workload_(&workload), buffers_(&buffers), fp8_(&fp8) {}

  /// All of the scratch. Calls run one after another on the stream, so each can have it.
  [[nodiscard]] Scratch scratch() const { return Scratch(buffers_->scratch); }

  void embed(const BoundTile<T>& table, const MicroBatch& micro, Matrix<T> output) const {
    EmbedPass<Stream, T> pass{.stream = *stream_,
                              .scratch = scratch(),
                              .rows = micro.weight_rows,
                              .table = table.weights[0],
                              .output = output,
                              .tokens = micro.tokens,
                              .trained_rows = table.weights.trained_rows(),
                              .columns = micro.columns};
    model_->embed(pass);
  }

  void embed_backward(const BoundTile<T>& table, const MicroBatch& micro, Matrix<const T> output_grad) const {
    EmbedBackwardPass<Stream, T> pass{.stream = *stream_,
                                      .scratch = scratch(),
                                      .rows = micro.gradient_rows,
                                      .table_grad = table.grads[0],
                                      .output_grad = output_grad,
                                      .tokens = micro.tokens,
                                      .trained_rows_grad = table.grads.trained_rows(),
                                      .columns = micro.columns};
    model_->embed_backward(pass);
  }

  /// The layer adds to its auxiliary sums if `reports_sums` is set. Each token must count in them only once,
  /// so neither an evaluation nor a forward pass that is repeated for the backward pass reports them.
  void forward(const BoundTile<T>& tile, const LayerCall& call, Matrix<const T> input, Matrix<T> output,
               bool reports_sums) const {
    ForwardPass<Stream, T> pass{layer_pass(tile, call, input), output};
    if (reports_sums) pass.auxiliary = auxiliary_sums(tile.index);
    model_->forward(tile.index, pass);
  }

  void backward(const BoundTile<T>& tile, const LayerCall& call, Matrix<const T> input,
                Matrix<const T> output_grad, Matrix<T> input_grad, float grad_scale) const {
    BackwardPass<Stream, T> pass{layer_pass(tile, call, input), tile.grads, output_grad, input_grad,
                                 grad_scale};
    pass.auxiliary = auxiliary_sums(tile.index);
    pass.step_auxiliary = buffers_->auxiliary.device;
    model_->backward(tile.index, pass);
  }

  /// Leaves each token's loss in the results. Unless `grad_scale` is 0, it computes the gradients too.
  /// `correct_marks` is empty, or has `LossPass::correct` for the whole shard.
  void loss(const BoundTile<T>& head, const MicroBatch& micro, Matrix<const T> input, Matrix<T> input_grad,
            float grad_scale, DeviceView<Token> correct_marks) const {
    const DeviceView<float> losses = buffers_->results.device.slice(micro.first_token, input.rows);
    LossPass<Stream, T> pass{head_pass(head, input, micro.columns), micro.targets, losses, grad_scale};
    pass.grads = head.grads;
    pass.table_grad = head.table_grad;
    pass.input_grad = input_grad;
    pass.loss_weights = micro.loss_weights;
    pass.sequences = micro.sequences;
    pass.target_rows = micro.target_rows;
    pass.tied_rows_grad = head.tied_rows_grad;
    if (!correct_marks.empty()) pass.correct = correct_marks.slice(micro.first_token, input.rows);
    model_->loss(pass);
  }

  /// Leaves the logits of one token of the micro-batch in the results.
  void predict(const BoundTile<T>& head, const MicroBatch& micro, Matrix<const T> input, Index token) const {
    PredictPass<Stream, T> pass =
        head_pass(head, input.slice_rows(token, 1), micro.columns.slice_rows(token, 1));
    model_->predict(pass, Matrix<float>(buffers_->results.device.data, 1, workload_->vocabulary()));
  }

 private:
  [[nodiscard]] Pass<Stream, T> layer_pass(const BoundTile<T>& tile, const LayerCall& call,
                                           Matrix<const T> input) const {
    return {.stream = *stream_,
            .scratch = call.scratch,
            .saved = call.saved,
            .sequences = call.sequences,
            .weights = tile.weights,
            .input = input,
            .stage = call.stage,
            .columns = call.columns,
            .fp8 = fp8_->memory(tile.index, call.stage),
            .images = call.images != nullptr ? call.images->for_pass<T>() : PassImages<T>{},
            .ample_scratch = buffers_->scratch_is_ample};
  }

  [[nodiscard]] PredictPass<Stream, T> head_pass(const BoundTile<T>& head, Matrix<const T> input,
                                                 const PassColumns& columns) const {
    return {.stream = *stream_,
            .scratch = scratch(),
            .weights = head.weights,
            .table = head.table,
            .input = input,
            .tied_rows = head.tied_rows,
            .columns = columns};
  }

  [[nodiscard]] DeviceView<float> auxiliary_sums(Index tile) const {
    const HostView<const Index> starts = view_of(workload_->auxiliary_starts);
    return buffers_->auxiliary.device.slice(starts[tile], starts[tile + 1] - starts[tile]);
  }

  Stream* stream_;
  const ModelCalls<Stream, T>* model_;
  const Workload* workload_;
  const StepBuffers* buffers_;
  Fp8Keeper* fp8_;
};

}  // namespace megatrain::detail
