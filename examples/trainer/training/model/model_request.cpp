#include "training/model/model_request.hpp"

#include <optional>

#include "training/model/newest_weights.hpp"

namespace command {

ModelRequest request_model(const Options& options, ModelUse use) {
  const std::optional<ModelOptions> newest = newest_weights_of_run(options, use);
  const bool resumes = options.checkpoints.resume && !options.output.folder.empty();
  return {.use = use,
          .source = newest.value_or(options.model),
          .stands_for_run = newest.has_value(),
          .tuning = options.tuning,
          .seed = static_cast<std::uint64_t>(options.seed),
          .dtype = options.precision.dtype,
          .matmul = options.precision.matmul,
          .asks_for_waves = options.planner.waves > 1,
          .threads = static_cast<int>(options.machine.threads.value_or(0)),
          .resumed = resumes ? find_stored_run(options.output.folder) : nullptr,
          .only_generates = options.only_generates};
}

}  // namespace command
