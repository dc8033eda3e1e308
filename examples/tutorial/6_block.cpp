// A new block from the public parts: attention beside a squared-ReLU MLP. It trains with its attention
// frozen.
#include <iostream>
#include <megatrain/megatrain.hpp>

#include "device.hpp"

// z = relu(x)^2. Given dz in z's place, it also turns x into dx.
template <class T>
struct ReluSquared {
  mt::DeviceView<T> x, z;
  bool backward;

  MEGATRAIN_HOST_DEVICE void operator()(mt::Index i) const {
    const float relu = fmaxf(float(x[i]), 0);
    if (backward) x[i] = T(2 * relu * float(z[i]));
    z[i] = T(relu * relu);
  }
};

struct SquaredMlp {
  mt::Linear up, down;

  std::vector<mt::Param> params() const { return mt::params_of(up, down); }

  template <class Stream, class T>
  mt::Matrix<T> start(mt::Pass<Stream, T>& pass) const {
    const auto [x, missing] = pass.keep(4, up.width());
    if (missing) up.forward(pass, x, pass.input);
    return x;
  }

  template <class Stream, class T>
  void finish(mt::Pass<Stream, T> pass, mt::Matrix<T> x, mt::Matrix<T> y, mt::ConstMatrix<T> residual) const {
    const auto z = pass.temporary(x.cols);
    pass.stream.for_each(x.rows * x.cols, ReluSquared<T>{x.flat(), z.flat(), false});
    down.forward(pass, y, z, residual);
  }

  template <class Stream, class T>
  void backward(mt::BackwardPass<Stream, T> pass, mt::Matrix<T> x) const {
    const auto z = pass.temporary(x.cols);
    const auto through_down = down.backward(pass, pass.output_grad);
    through_down.to_input(z);
    pass.stream.for_each(x.rows * x.cols, ReluSquared<T>{x.flat(), z.flat(), true});
    through_down.to_weights(z);
    up.backward(pass, pass.input_grad, x, pass.input);
  }
};

int main() {
  const mt::Block<mt::Attention, SquaredMlp> block{
      .before_mixer = {"norm1", 32},
      .mixer = {.shape = {2, 2, 16},
                .qkv = {32, {{"attention.qkv", 96}}},
                .rope = mt::Rope{},
                .out = {32, {{"attention.out", 32}}}},
      .before_feed_forward = {"norm2", 32},
      .feed_forward = {.up = {32, {{"up", 64}}}, .down = {64, {{"down", 32}}}}};
  mt::Model model(mt::TokenEmbedding{8, 32}, mt::LossHead{8, 32}, mt::repeat("{}.", block, 2));
  model.tuning.freeze = {"*.attention.*"};

  Device device;
  mt::Trainer trainer(device, model, mt::AdamW{}, {.batch_size = 1, .seq_len = 6});
  const std::vector<float> frozen = trainer.parameters().read("0.attention.out.weight");
  double loss = 0;
  for (int step = 0; step < 40; ++step)
    loss = trainer.step({1, 6, {1, 2, 3, 4, 5, 6}, {2, 3, 4, 5, 6, 7}}, 0.02).loss;
  std::cout << "loss " << loss << '\n';
  return loss < 0.05 && trainer.parameters().read("0.attention.out.weight") == frozen ? 0 : 1;
}
