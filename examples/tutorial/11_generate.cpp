// A small GPT learns three lines, byte by byte. It then completes them all at once, and samples their starts.
#include <iostream>
#include <megatrain/megatrain.hpp>
#include <string>
#include <vector>

#include "device.hpp"

int main() {
  const std::vector<std::string> lines{">cats purr.", ">dogs bark.", ">owls hoot."};
  mt::Batch batch{.sequences = std::ssize(lines), .length = std::ssize(lines[0]) - 1};
  for (const std::string& line : lines) {
    batch.tokens.insert(batch.tokens.end(), line.begin(), line.end() - 1);
    batch.targets.insert(batch.targets.end(), line.begin() + 1, line.end());
  }

  Device device;
  const mt::GptConfig gpt{.vocabulary = 128, .positions = 16, .width = 32, .layers = 2, .heads = 2};
  mt::Trainer trainer(device, mt::make_model(gpt), mt::AdamW{},
                      {.batch_size = batch.sequences, .seq_len = batch.length});
  for (int step = 0; step < 60; ++step) trainer.step(batch, 0.005);

  // Greedy choices complete the three prompts in one batch. The results come in the prompts' order.
  const std::vector<mt::Prompt> prompts{{{'>', 'c'}}, {{'>', 'd'}}, {{'>', 'o'}}};
  std::vector<std::string> completed;
  for (const mt::Completion& completion :
       trainer.generate(prompts, {.temperature = 0, .stop_tokens = {'.'}})) {
    const std::string start = lines[completed.size()].substr(0, 2);
    completed.push_back(start + std::string(completion.tokens.begin(), completion.tokens.end()));
  }

  // A decoder stays open for any number of calls. These six samples take turns in its four places.
  mt::Decoder decoder = trainer.decoder({.sequences = 4, .prompt_tokens = 1, .new_tokens = 15});
  const mt::Sampling sampling{.temperature = 0.8, .top_p = 0.9, .seed = 1, .stop_tokens = {'.'}};
  const auto print = [](const mt::Completion& done) {
    std::cout << "sample " << done.sample << ": " << std::string(done.tokens.begin(), done.tokens.end())
              << '\n';
  };
  decoder.generate({{.tokens = {'>'}, .samples = 6}}, sampling, {.on_finish = print});
  return completed == lines ? 0 : 1;
}
