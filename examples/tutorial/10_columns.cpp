// Inputs and a loss of your own. A layer reads a column that says who is speaking, and an objective on tokens
// reads two more columns to reward or punish each answer. The model learns the right answer for each speaker.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <megatrain/engine/trainer.hpp>
#include <megatrain/layers/embedding.hpp>
#include <megatrain/layers/loss_head.hpp>
#include <megatrain/optim/adamw.hpp>

#include "device.hpp"

// Adds a learned vector for each token's speaker.
struct SpeakerEmbedding {
  mt::Index speakers;
  mt::Index width;

  std::vector<mt::Param> params() const { return {{"weight", {speakers, width}, mt::Init::normal(0.02F)}}; }
  std::vector<mt::Column> columns() const { return {{.name = "speaker", .type = mt::ColumnType::int32}}; }

  template <class Stream, class T>
  void forward(mt::ForwardPass<Stream, T>& pass) const {
    mt::lookup(pass.stream, pass.output, pass.weights[0], speaker_ids(pass.columns), pass.input);
  }

  template <class Stream, class T>
  void backward(mt::BackwardPass<Stream, T>& pass) const {
    mt::lookup_backward(pass.stream, pass.scratch, pass.grads[0], pass.output_grad,
                        speaker_ids(pass.columns));
    mt::copy(pass.stream, pass.input_grad.flat(), pass.output_grad.flat());
  }

  static mt::DeviceView<const mt::Token> speaker_ids(const mt::PassColumns& columns) {
    return columns.get<mt::Token>("speaker").flat();
  }
};

// PPO's loss: the mean of -min(r A, clip(r) A). A is a token's advantage, and r is the ratio of its
// probability now to the one that it had when the old log-probabilities were taken.
struct ClippedRatio {
  double limit = 0.2;

  mt::ObjectiveValue operator()(const mt::Batch& batch, const std::vector<float>& log_probabilities) const {
    const auto old = batch.column<float>("old");
    const auto advantages = batch.column<float>("advantage");
    const auto tokens = double(log_probabilities.size());
    mt::ObjectiveValue value;
    for (mt::Index i = 0; i < old.size; ++i) {
      const double ratio = std::exp(log_probabilities[i] - old[i]);
      const double gain = ratio * advantages[i];
      const double clipped_gain = std::clamp(ratio, 1 - limit, 1 + limit) * advantages[i];
      value.loss -= std::min(gain, clipped_gain) / tokens;
      value.slopes.push_back(gain <= clipped_gain ? -gain / tokens : 0);
    }
    return value;
  }

  mt::Couples couples() const { return {}; }  // No slope depends on another sample.
};

int main() {
  // Every sample has the same prompt, token 1. The right answer is 2 for speaker 0, and 3 for speaker 1.
  mt::Batch batch{.sequences = 4, .length = 1, .tokens = {1, 1, 1, 1}, .targets = {2, 3, 2, 3}};
  batch.columns["speaker"] = mt::column_of<mt::Token>({0, 0, 1, 1});
  batch.columns["advantage"] = mt::column_of<float>({1, -1, -1, 1});

  const mt::Model model(mt::TokenEmbedding{8, 32}, mt::LossHead{8, 32},
                        mt::repeat("speakers.", SpeakerEmbedding{2, 32}, 1));
  Device device;
  mt::Trainer trainer(device, model, mt::AdamW{}, {.batch_size = 4, .seq_len = 1});
  for (int round = 0; round < 20; ++round) {
    batch.columns["old"] = mt::column_of(trainer.token_log_probabilities(batch));
    for (int step = 0; step < 2; ++step) trainer.step(batch, 0.003, ClippedRatio{});
  }

  const auto answer_to = [&](mt::Token speaker) {
    const std::vector<float> logits =
        trainer.predict({1}, {{"speaker", mt::column_of<mt::Token>({speaker})}});
    return std::ranges::max_element(logits) - logits.begin();
  };
  std::cout << "speaker 0 is answered " << answer_to(0) << ", and speaker 1 is answered " << answer_to(1)
            << '\n';
  return answer_to(0) == 2 && answer_to(1) == 3 ? 0 : 1;
}
