// The ready trainer teaches a small GPT one sentence, byte by byte. The GPT then recites it.
#include <algorithm>
#include <iostream>
#include <megatrain/megatrain.hpp>
#include <string>
#include <vector>

#include "device.hpp"

int main() {
  const std::string text = "The host owns the model; the GPU borrows a layer.";
  const mt::Index length = std::ssize(text) - 1;
  const mt::Batch batch{.sequences = 1,
                        .length = length,
                        .tokens = {text.begin(), text.end() - 1},
                        .targets = {text.begin() + 1, text.end()}};

  Device device;
  const mt::GptConfig gpt{.vocabulary = 128, .positions = length, .width = 32, .layers = 2, .heads = 2};
  // So small a model would stay on the device. Here it streams, as a large one would.
  const mt::TrainerOptions options{.batch_size = 1, .seq_len = length, .choices = {.pure_streaming = true}};
  mt::Trainer trainer(device, mt::make_model(gpt), mt::AdamW{}, options);

  const mt::Schedule rate{.peak = 0.01, .kind = mt::ScheduleKind::cosine, .warmup = 5, .steps = 60};
  for (mt::Index step = 1; step <= rate.steps; ++step) {
    const mt::StepResult result = trainer.step(batch, rate(step));
    if (step % 10 == 0) std::cout << "step " << step << ": loss " << result.loss << '\n';
  }

  std::vector<mt::Token> tokens{text[0]};
  while (tokens.size() < text.size()) {
    const std::vector<float> logits = trainer.predict(tokens);
    tokens.push_back(mt::Token(std::max_element(logits.begin(), logits.end()) - logits.begin()));
  }
  const std::string recited(tokens.begin(), tokens.end());
  std::cout << recited << '\n';
  return recited == text ? 0 : 1;
}
