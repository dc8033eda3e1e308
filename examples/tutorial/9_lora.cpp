// Loads a pretrained folder, tunes it with LoRA, and exports the merged model. This needs nlohmann/json.
#include <cmath>
#include <iostream>
#include <megatrain/io/models/model_folder.hpp>
#include <megatrain/megatrain.hpp>

#include "device.hpp"

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "Give a model's folder or its name on the hub, and then a folder for the export.\n";
    return 2;
  }
  // 1. The folder's config.json gives the model. LoRA freezes it, and adds adapters.
  const mt::ModelFolder folder(mt::find_model(argv[1]));
  const mt::Tuning tuning{.lora = mt::Lora{.rank = 4}};
  const mt::LanguageModel model = folder.model<Device>(tuning);

  // 2. An export that could not be written is refused now, and not after the training.
  const mt::ModelExport merged(folder.architecture(), folder.export_options(model));
  merged.check(argv[2]);

  // 3. The trainer draws the adapters, and the folder gives all other weights.
  Device device;
  const mt::TrainerOptions options{.batch_size = 1, .seq_len = 6};
  mt::Trainer trainer(device, model, mt::AdamW{}, options);
  folder.load(trainer.parameters());

  // 4. One batch stands in for real data, which `mt::Dataset` reads from the files of megatrain-prepare.
  const mt::Batch batch{
      .sequences = 1, .length = 6, .tokens = {1, 2, 3, 4, 5, 6}, .targets = {2, 3, 4, 5, 6, 7}};
  const double before = trainer.evaluate(batch).loss_sum;
  for (int step = 0; step < 20; ++step) trainer.step(batch, 0.003);
  const double after = trainer.evaluate(batch).loss_sum;
  merged.write(trainer.parameters(), argv[2]);

  // 5. The export loads again, and has what was learnt. New adapters change nothing until they are trained.
  const mt::ModelFolder exported(argv[2]);
  mt::Trainer next(device, exported.model<Device>(tuning), mt::AdamW{}, options);
  exported.load(next.parameters());
  const double reloaded = next.evaluate(batch).loss_sum;
  std::cout << "the loss fell from " << before << " to " << after << ", and the export has " << reloaded
            << '\n';
  return std::abs(reloaded - after) < 0.1 * (before - after) ? 0 : 1;
}
